"""One suite over every check, on made-up readings: a faulty dataset and its correct twin for each."""

import itertools
import random
from dataclasses import replace

import pytest
from helpers import workload_with

from loadertune import checks
from loadertune.checks.changing_state.report import Change, Effect, Scratch, StateReport
from loadertune.checks.judging import data
from loadertune.checks.worker_affinity.judge import AllowedCpus
from loadertune.findings import table
from loadertune.options import parse_options
from loadertune.protocol.reading import EpochRead, Evidence, Reading, Sample
from loadertune.protocol.split import Limit, Split
from loadertune.results import Settings
from loadertune.search.constraints import Constraints
from loadertune.search.log import TrialLog
from loadertune.search.space import SearchSpace

IN_PROCESS = Settings()
FORKED = Settings(2, "fork")
PERSISTENT = Settings(2, "fork", persistent_workers=True)
SPAWNED = Settings(2, "spawn")
ROWS = range(200)
VERIFIED_SPLIT = Split()


def stream(rows_of, settings=FORKED, complete=True, shown=VERIFIED_SPLIT, **about):
    """Returns the evidence and the workload of a made-up stream, read with `settings` and without workers.

    `rows_of(worker, workers, epoch)` gives what `__iter__` yields. Without workers, `workers` is 0. `shown`
    is the outcome of the test of the split, and `about` has further fields of each reading.
    """

    def read(settings, epochs):
        workers = settings.num_workers
        passes = []
        for epoch in epochs:
            samples = []
            for worker in range(max(1, workers)):
                samples += [Sample(worker, {"x": row}) for row in rows_of(worker, workers, epoch)]
            passes.append(EpochRead(epoch, samples, complete, seconds=1.0))
        return Reading(settings, passes, **about)

    reference_epochs = (0, 0, 1) if about.get("sets_epoch") else (0, 1)
    reference = read(IN_PROCESS, reference_epochs)
    reading = read(settings, (0, 1))
    return Evidence([reading], [reference], split=shown), workload_with(stream=True)


def indexed(value_of, settings=FORKED, **about):
    """Returns the evidence and the workload of a made-up map-style dataset, with and without workers.

    `value_of(index, worker, epoch, draw)` gives a sample's hash. `worker` is None without workers. `draw`
    numbers the reads of one index, and is 0 for those with reseeded generators.
    """

    def epoch_read(workers, epoch):
        samples = []
        for worker, index, draw in itertools.product(workers, range(12), (0, 0, 1, 2, 3, 4)):
            values = {"x": value_of(index, worker, epoch, draw)}
            samples.append(Sample(worker or 0, values, key=(index, 0), reseeded=draw == 0))
        return EpochRead(epoch, samples, complete=True, seconds=1.0)

    reading = Reading(settings, [epoch_read((0, 1), epoch) for epoch in (0, 1)], **about)
    reference = Reading(IN_PROCESS, [epoch_read((None,), epoch) for epoch in (0, 1)], **about)
    return Evidence([reading], [reference]), workload_with()


def on_ranks(rows_of, settings=FORKED):
    """Returns the evidence and the workload of a made-up stream on two ranks.

    `rows_of(rank, workers)` gives a rank's rows, which its workers split properly.
    """

    def evidence_of(rank):
        def rows_of_a_worker(worker, workers, epoch):
            return share(rows_of(rank, workers), worker, workers)

        evidence, _ = stream(rows_of_a_worker, settings)
        return evidence

    first = evidence_of(0)
    other = evidence_of(1)
    readings = [replace(first.readings[0], peers=other.readings)]
    references = [replace(first.references[0], peers=other.references)]
    return Evidence(readings, references), workload_with(stream=True, ranks=2, batch_size=10)


def on_cores(*cores):
    """Returns the evidence and the workload of workers that may each use the given CPUs, out of eight."""
    return indexed(plain, measurements={"WorkerAffinity": AllowedCpus(list(cores), 8)})


def share(rows, worker, workers):
    """Returns the rows that one worker gets if they are dealt out in turn. Without workers, that is all."""
    return list(rows)[worker :: workers or 1]


def shuffled(seed):
    """Returns `ROWS` in the order that this seed gives."""
    return random.Random(seed).sample(ROWS, len(ROWS))


def plain(index, worker, epoch, draw):
    """A correct map-style dataset, whose sample depends only on its index."""
    return index


def split(worker, workers, epoch):
    """A correct stream, which deals its rows out to the workers."""
    return share(ROWS, worker, workers)


def shuffled_each_epoch(worker, workers, epoch):
    """A correct stream, which shuffles anew in each epoch and alike in all workers."""
    return share(shuffled(epoch), worker, workers)


def stuck_in_workers(worker, workers, epoch):
    """A faulty stream, which shuffles anew in each epoch only if it has no workers."""
    seed = 0 if workers else epoch
    return share(shuffled(seed), worker, workers)


def dealt(rank, workers):
    """A correct split between two ranks."""
    return ROWS[rank::2]


def dealt_only_in_process(rank, workers):
    """A faulty split between two ranks, of which both take rank 0's rows once they have workers."""
    first_row = 0 if workers else rank
    return ROWS[first_row::2]


def noise(*seed_parts):
    """Returns a map-style dataset whose values are random, except in reads with reseeded generators.

    Each of `seed_parts` is a function of the worker and the epoch, and goes into the generator's seed.
    """

    def value_of(index, worker, epoch, draw):
        if draw == 0:
            return hash((index, 0))
        seed = [part(worker, epoch) for part in seed_parts]
        random_part = hash((draw, *seed))
        return hash((index, random_part))

    return value_of


def of_worker(worker, epoch):
    """A part of a seed for `noise` that differs between workers."""
    return worker or 0


def of_epoch(worker, epoch):
    """A part of a seed for `noise` that differs between epochs."""
    return epoch


def differs_in_workers(index, worker, epoch, draw):
    """A faulty map-style dataset, which gives other values in any worker."""
    if worker is None:
        return index
    return index + 99


def changes_each_epoch(index, worker, epoch, draw):
    """A correct map-style dataset, whose values follow `set_epoch`."""
    return index + 99 * epoch


def changes_each_epoch_only_in_process(index, worker, epoch, draw):
    """A faulty map-style dataset, whose workers stay in the first epoch."""
    if worker is None:
        return index + 99 * epoch
    return index


def unsplit(worker, workers, epoch):
    """A faulty stream, of which every worker gives all the rows."""
    return ROWS


def shuffled_by_worker(worker, workers, epoch):
    """A faulty stream, of which each worker takes its share of an order of its own."""
    return share(shuffled(worker), worker, workers)


def shuffled_alike(worker, workers, epoch):
    """A correct stream, of which all workers take their shares of one order."""
    return share(shuffled(0), worker, workers)


def whole_length_each(worker, workers, epoch):
    """A faulty stream, of which each worker gives other rows, but a whole epoch's length of them."""
    return range(200 * worker, 200 * worker + 200)


def split_in_three(worker, workers, epoch):
    """A faulty stream, which assumes three workers and so loses rows with two."""
    if workers == 0:
        return ROWS
    return share(ROWS, worker, 3)


def other_rows_in_workers(worker, workers, epoch):
    """A faulty stream, whose values depend on the number of workers."""
    return [row + 999 * workers for row in split(worker, workers, epoch)]


def split_again_later(worker, workers, epoch):
    """A faulty stream, which stores a worker's share and splits that again in the second epoch."""
    rows = split(worker, workers, epoch)
    if epoch == 0:
        return rows
    return share(rows, worker, workers)


def same_on_every_rank(rank, workers):
    """A faulty split between ranks, which gives each of them all the rows."""
    return ROWS


def dealt_unequally(rank, workers):
    """A faulty split between two ranks, of which the first gets three times as many rows."""
    return ROWS[:150] if rank == 0 else ROWS[150:]


def reported(*changes, own=None, epochs=3, **facts):
    """Returns the evidence and the workload of a dataset in which the probe found these changes of state."""
    evidence, _ = indexed(plain, measurements={"ChangingState": StateReport(changes, **facts)})
    return evidence, workload_with(epochs, own_settings=own)


def labels(shuffles_before):
    """Returns the evidence and the workload of a stream of labels that is stored by class.

    Each worker takes one range and shuffles it. That mixes well only if the whole stream was shuffled before.
    """

    def rows_of(worker, workers, epoch):
        order = shuffled(0) if shuffles_before else list(ROWS)
        each = len(ROWS) // (workers or 1)
        own_range = order[worker * each : (worker + 1) * each]
        shuffled_range = random.Random(1).sample(own_range, each)
        return [row // 25 for row in shuffled_range]

    return stream(rows_of)


SETS_EPOCH = {"sets_epoch": [""]}
# Each example has faulty evidence, a twin that is correct, and whether the fault rules the settings out.
EXAMPLES = {
    "SharedHandle": [(indexed(plain, measurements={"SharedHandle": ["file"]}), indexed(plain), True)],
    "ChangingState": [(reported(Change("calls", Effect.FEEDS_SAMPLES)), reported(), True)],
    "PoorlyMixed": [(labels(shuffles_before=False), labels(shuffles_before=True), True)],
    "StreamSplit": [],  # This check and the next two mostly leave a doubt. Their examples are further down.
    "HashSeed": [],
    "NotCompared": [],
    "ReusedBuffer": [(stream(split, measurements={"ReusedBuffer": ["batch"]}), stream(split), True)],
    "DuplicatedSamples": [
        (stream(unsplit), stream(split), True),
        (stream(shuffled_by_worker), stream(shuffled_alike), True),
        (stream(unsplit, complete=False), stream(split, complete=False), True),
    ],
    "EpochLength": [
        (stream(whole_length_each), stream(split), True),
        (stream(split_in_three), stream(split), True),
    ],
    "RepeatedRandomness": [
        (indexed(noise(of_epoch)), indexed(noise(of_worker, of_epoch)), True),
        (indexed(noise(of_worker)), indexed(noise(of_worker, of_epoch)), True),
        (stream(stuck_in_workers, PERSISTENT), stream(shuffled_each_epoch, PERSISTENT), True),
    ],
    "SamplesDiffer": [
        (indexed(differs_in_workers, SPAWNED), indexed(plain, SPAWNED), True),
        (stream(other_rows_in_workers), stream(split), True),
    ],
    "StaleEpoch": [
        (
            indexed(changes_each_epoch_only_in_process, PERSISTENT, **SETS_EPOCH),
            indexed(changes_each_epoch, PERSISTENT, **SETS_EPOCH),
            True,
        ),
        (
            stream(stuck_in_workers, PERSISTENT, **SETS_EPOCH),
            stream(shuffled_each_epoch, PERSISTENT, **SETS_EPOCH),
            True,
        ),
    ],
    "Setters": [],  # It judges no reading. Its examples are in test_setters.py.
    "PicklingAfterARead": [],  # It needs a script. Its examples are in test_harms.py.
    "RepeatedEpoch": [(stream(stuck_in_workers), stream(shuffled_each_epoch), True)],
    "StoredShare": [
        (stream(split_again_later, PERSISTENT), stream(split, PERSISTENT), True),
    ],
    "UnsplitBetweenRanks": [
        (on_ranks(same_on_every_rank), on_ranks(dealt), False),
        (on_ranks(dealt_only_in_process), on_ranks(dealt), True),
    ],
    "WorkerLostRank": [(on_ranks(dealt_only_in_process, SPAWNED), on_ranks(dealt, SPAWNED), True)],
    "WorkerLeak": [
        (
            indexed(plain, PERSISTENT, measurements={"WorkerLeak": 1 << 30}),
            indexed(plain, PERSISTENT, measurements={"WorkerLeak": 0.0}),
            True,
        )
    ],
    "WorkersOnTheGpu": [],  # Its finding is only a note. Its examples are in tests/trial/test_accelerator.py.
    "WorkerAffinity": [(on_cores((0,), (0,)), on_cores((0,), (1,)), False)],
    "UnequalBatches": [(on_ranks(dealt_unequally), on_ranks(dealt), False)],
}


def all_examples():
    """Returns a pytest parameter for each example. A check that `EXAMPLES` lacks raises a KeyError."""
    parameters = []
    for check in checks.CHECKS:
        for number, example in enumerate(EXAMPLES[check.name]):
            parameters.append(pytest.param(check, *example, id=f"{check.name}-{number}"))
    return parameters


every_example = pytest.mark.parametrize(("check", "faulty", "correct", "rules_out"), all_examples())


@every_example
def test_the_fault_gets_this_finding_and_no_other(check, faulty, correct, rules_out):
    evidence, workload = faulty
    (finding,) = data.findings_of(evidence, workload)
    assert finding.code == check.kind.code
    assert finding.level == "problem"
    assert finding.rules_out(evidence.readings[0].settings) == rules_out
    assert not finding.rules_out(IN_PROCESS)


@every_example
def test_each_check_finds_its_fault_without_the_other_checks(check, faulty, correct, rules_out, monkeypatch):
    monkeypatch.setattr(data, "CHECKS", [check])
    assert [finding.code for finding in data.findings_of(*faulty)] == [check.kind.code]


@every_example
def test_the_correct_twin_passes(check, faulty, correct, rules_out):
    assert data.findings_of(*correct) == []


def test_a_remedy_is_blamed_for_changed_samples_and_the_workers_are_kept():
    settings = FORKED.adding("by-value")
    (finding,) = data.findings_of(*indexed(differs_in_workers, settings))
    assert finding.level == "note"
    assert finding.rules_out(settings)
    assert not finding.rules_out(FORKED)


def allowed_by(findings, candidates):
    """Returns the names of the candidate settings that none of the findings rules out."""
    allowed = []
    for name, settings in candidates.items():
        if not any(finding.rules_out(settings) for finding in findings):
            allowed.append(name)
    return allowed


# Each name is a number of workers, with "p" if they are persistent.
CANDIDATES = {
    "0": IN_PROCESS,
    "1": Settings(1, "fork"),
    "1p": Settings(1, "fork", True),
    "3": Settings(3, "fork"),
    "4": Settings(4, "fork"),
    "4p": Settings(4, "fork", True),
}
EVERY = " ".join(CANDIDATES)


@pytest.mark.parametrize(
    ("effect", "own", "left"),
    [
        (Effect.REPLACES_THE_INDEX, "4", "0"),
        (Effect.FEEDS_SAMPLES, "0", "0 1p"),
        (Effect.FEEDS_SAMPLES, "4", "0 1p"),
        (Effect.MAY_FEED_SAMPLES, "0", "0 1p"),
        (Effect.MAY_FEED_SAMPLES, "4", "0 4"),
        (Effect.CHANGES_A_SECOND_READ, "0", "0 1p"),
        (Effect.CHANGES_A_SECOND_READ, "4", "1 3 4"),
        (Effect.COUNTS_EPOCHS, "0", "0 1p 4p"),
        (Effect.COUNTS_EPOCHS, "4", EVERY),
    ],
)
def test_a_change_rules_out_the_settings_that_it_would_break(effect, own, left):
    findings = data.findings_of(*reported(Change("calls", effect, "data.py:7"), own=CANDIDATES[own]))
    assert allowed_by(findings, CANDIDATES) == left.split()
    assert all("`calls` (data.py:7)" in finding.message for finding in findings)


def test_in_a_run_of_one_epoch_a_lone_worker_need_not_persist():
    findings = data.findings_of(*reported(Change("calls", Effect.FEEDS_SAMPLES), epochs=1))
    assert allowed_by(findings, CANDIDATES) == ["0", "1", "1p"]


def test_a_record_that_other_code_reads_rules_out_every_worker():
    change = Change("counts", Effect.NONE_ON_SAMPLES, "data.py:7", "train.py:30")
    (finding,) = data.findings_of(*reported(change))
    assert allowed_by([finding], CANDIDATES) == ["0"]
    assert "train.py:30 reads it" in finding.message


def test_a_suspicion_leaves_the_users_own_workers_in_doubt():
    evidence, workload = reported(Change("calls", Effect.MAY_FEED_SAMPLES), own=FORKED)
    assert "`calls`" in data.doubt_about(FORKED, evidence, workload)


def test_a_tensor_that_each_read_overwrites_rules_out_only_workers_that_share_it():
    (finding,) = data.findings_of(*reported(scratch=(Scratch("buffer", is_shared_only_by_pickling=True),)))
    assert finding.rules_out(SPAWNED)
    assert not finding.rules_out(FORKED)


def test_a_dataset_that_could_not_be_watched_gets_no_new_workers():
    (finding,) = data.findings_of(*reported(is_complete=False))
    assert finding.code == "unverified"
    assert allowed_by([finding], CANDIDATES) == ["0"]


@pytest.mark.parametrize(
    ("shown", "code", "left"),
    [
        (None, "unverified", "0 1 1p"),
        (Split(doubt="it shuffles"), "unverified", "0 1 1p"),
        (Split(limit=Limit(1000, "data.py:7", is_reached=False)), "unverified", "0 1 1p"),
        (Split(limit=Limit(1000, "data.py:7", is_reached=True)), "epoch-length-changes", "0 1 1p"),
        (Split(has_own_orders=True), "duplicated-samples", "0 1 1p"),
        (Split(split_twice_at=("data.py:7", "data.py:9")), "epoch-length-changes", "0 1 1p"),
        (Split(rounded_units=102), "epoch-length-changes", "0 1 1p 3"),
    ],
)
def test_a_long_stream_gets_several_workers_only_if_its_split_is_shown(shown, code, left):
    (finding,) = data.findings_of(*stream(split, complete=False, shown=shown))
    assert finding.code == code
    assert allowed_by([finding], CANDIDATES) == left.split()


def test_a_long_stream_that_hashes_a_text_gets_several_workers_only_if_they_are_forked():
    evidence, workload = stream(split, SPAWNED, complete=False, measurements={"HashSeed": "data.py:7"})
    (finding,) = data.findings_of(evidence, workload)
    assert finding.code == "unverified"
    assert finding.rules_out(SPAWNED)
    assert not finding.rules_out(FORKED)
    assert "data.py:7" in data.doubt_about(SPAWNED, evidence, workload)


@pytest.mark.parametrize(("complete", "place"), [(True, "data.py:7"), (False, "")])
def test_a_stream_that_was_counted_or_hashes_no_text_may_be_spawned(complete, place):
    assert data.findings_of(*stream(split, SPAWNED, complete, measurements={"HashSeed": place})) == []


def test_a_stream_whose_split_is_not_shown_keeps_the_users_count():
    evidence, workload = stream(split, complete=False, shown=None)
    findings = data.findings_of(evidence, workload.but(own_settings=CANDIDATES["4"]))
    assert allowed_by(findings, CANDIDATES) == ["0", "4", "4p"]


@pytest.mark.parametrize(
    ("complete", "shown", "is_verified"),
    [(True, None, True), (False, VERIFIED_SPLIT, True), (False, None, False)],
)
def test_a_stream_is_verified_once_it_is_counted_or_its_split_is_shown(complete, shown, is_verified):
    evidence, workload = stream(split, complete=complete, shown=shown)
    doubt = data.doubt_about(FORKED, evidence, workload)
    assert (doubt is None) == is_verified


def test_a_set_epoch_that_no_sample_showed_rules_out_only_new_persistence():
    evidence, workload = indexed(plain, PERSISTENT, sets_epoch=[""], set_by_set_epoch=["epoch"])
    (finding,) = data.findings_of(evidence, workload)
    assert finding.code == "stale-epoch"
    assert finding.rules_out(PERSISTENT)
    persisting = workload.but(own_settings=PERSISTENT)
    assert data.findings_of(evidence, persisting) == []
    assert "`epoch`" in data.doubt_about(PERSISTENT, evidence, persisting)


def test_samples_that_never_repeat_are_verified_only_for_forked_workers():
    (finding,) = data.findings_of(*indexed(lambda *_: random.random()))
    assert finding.code == "unverified"
    assert finding.rules_out(SPAWNED)
    assert not finding.rules_out(FORKED)


def test_a_dataset_that_is_too_large_to_search_is_not_verified():
    assert data.doubt_about(FORKED, *indexed(plain)) is None
    doubt = data.doubt_about(FORKED, *indexed(plain, unsearched="datasets"))
    assert doubt == "`datasets` holds too many datasets, transforms or generators to search them all"


def constraints_after(evidence, workload, allow):
    """Returns what a tuning with this evidence rules out, when it is given `--allow` with that code."""
    space = SearchSpace(contexts=("fork",), max_workers=8, cpus=8)
    constraints = Constraints(parse_options("a:b", allow=[allow]), space, TrialLog(workload))
    constraints.update(data.findings_of(evidence, workload))
    return constraints


def is_ruled_out(settings, constraints):
    return any(finding.rules_out(settings) for finding in constraints.findings)


@pytest.mark.parametrize("code", table.allowable_codes())
def test_no_allowed_code_lets_in_a_remedy_that_changed_the_data(code):
    settings = FORKED.adding("by-value")
    constraints = constraints_after(*indexed(differs_in_workers, settings), allow=code)
    (finding,) = constraints.findings
    assert finding.code == "remedy-rejected"
    assert finding.message == "With by-value, the data was not the same, so that is not offered."
    assert is_ruled_out(settings, constraints)


def test_allowing_duplicates_does_not_let_in_the_remedy_that_caused_them():
    settings = FORKED.adding("reseed")
    evidence, workload = stream(shuffled_by_worker, settings)
    assert is_ruled_out(settings, constraints_after(evidence, workload, allow="duplicated-samples"))


def with_a_failed_cure():
    """Returns the evidence and the workload of random values that repeat even with the `reseed` remedy."""
    evidence, workload = indexed(noise(of_epoch))
    cured, _ = indexed(noise(of_epoch), FORKED.adding("reseed"))
    evidence.readings += cured.readings
    return evidence, workload


def test_a_cure_is_tried_until_it_fails():
    assert data.curable(data.findings_of(*indexed(noise(of_epoch)))) == ("repeated-randomness",)
    assert data.curable(data.findings_of(*with_a_failed_cure())) == ()


def test_allowing_a_fault_does_not_let_in_the_cure_that_failed():
    constraints = constraints_after(*with_a_failed_cure(), allow="repeated-randomness")
    assert not is_ruled_out(FORKED, constraints)
    assert is_ruled_out(FORKED.adding("reseed"), constraints)


def test_two_checks_with_one_code_both_keep_their_text():
    overwritten = {"ReusedBuffer": ["batch"]}
    (finding,) = data.findings_of(*indexed(differs_in_workers, SPAWNED, measurements=overwritten))
    assert "writes every batch into one buffer" in finding.message
    assert "a global set at run time is lost" in finding.message


def test_a_measurement_is_judged_on_every_rank():
    evidence, workload = on_ranks(dealt)
    (reading,) = evidence.readings
    reading.peers[0].measurements["SharedHandle"] = ["file"]
    assert [finding.code for finding in data.findings_of(evidence, workload)] == ["shared-handle"]


@pytest.mark.parametrize(("epoch_in_workers", "is_stale"), [("0", True), ("1", False)])
@pytest.mark.parametrize("is_a_stream", [False, True])
def test_a_part_that_was_not_read_is_stale_if_workers_kept_its_epoch(is_a_stream, epoch_in_workers, is_stale):
    parts = ["datasets[0]", "datasets[29]"]
    if is_a_stream:
        evidence, workload = stream(split, PERSISTENT, complete=False, sets_epoch=parts)
    else:
        evidence, workload = indexed(plain, PERSISTENT, sets_epoch=parts)
    first, last = evidence.readings[0].passes
    first.main_state["datasets[29].epoch"] = "0"
    last.main_state["datasets[29].epoch"] = "1"
    last.states[0] = {"datasets[29].epoch": epoch_in_workers}
    messages = [finding.message for finding in data.findings_of(evidence, workload)]
    assert any("`datasets[29].set_epoch`" in message for message in messages) == is_stale
