"""One suite over every check, on made-up readings: a faulty dataset and its correct twin for each."""

import random
from dataclasses import replace

import pytest
from helpers import workload_with

from loadertune import checks
from loadertune.checks.judging import data
from loadertune.checks.worker_affinity.judge import AllowedCpus
from loadertune.findings import table
from loadertune.options import parse_options
from loadertune.protocol.reading import EpochRead, Evidence, Reading, Sample
from loadertune.results import Settings
from loadertune.search.constraints import Constraints
from loadertune.search.log import TrialLog
from loadertune.search.space import SearchSpace

ALONE, FORKED, KEPT, SPAWNED = (
    Settings(),
    Settings(2, "fork"),
    Settings(2, "fork", True),
    Settings(2, "spawn"),
)
ROWS = range(200)


def stream(rows_of, settings=FORKED, complete=True, **about):
    """`rows_of(worker, workers, epoch)` gives what `__iter__` yields; without workers, `workers` is 0."""

    def read(settings, epochs):
        workers = settings.num_workers
        passes = [
            [Sample(w, {"x": row}) for w in range(workers or 1) for row in rows_of(w, workers, epoch)]
            for epoch in epochs
        ]
        seen = [
            EpochRead(epoch, samples, complete, 1.0) for epoch, samples in zip(epochs, passes, strict=True)
        ]
        return Reading(settings, seen, **about)

    reference = read(ALONE, (0, 0, 1) if about.get("sets_epoch") else (0, 1))
    return Evidence([read(settings, (0, 1))], [reference]), workload_with(stream=True)


def indexed(value_of, settings=FORKED, **about):
    """`value_of(index, worker, epoch, draw)`; `worker` is None in-process, and `draw` 0 when reseeded."""

    def epoch_read(workers, epoch):
        samples = [
            Sample(worker or 0, {"x": value_of(index, worker, epoch, draw)}, (index, 0), reseeded=not draw)
            for worker in workers
            for index in range(12)
            for draw in (0, 0, 1, 2, 3, 4)
        ]
        return EpochRead(epoch, samples, True, 1.0)

    reading = Reading(settings, [epoch_read((0, 1), epoch) for epoch in (0, 1)], **about)
    reference = Reading(ALONE, [epoch_read((None,), epoch) for epoch in (0, 1)], **about)
    return Evidence([reading], [reference]), workload_with()


def on_ranks(rows_of, settings=FORKED):
    """`rows_of(rank, workers)` gives a rank's rows, which its workers split properly."""
    first, other = (
        stream(lambda w, n, _, rank=rank: share(rows_of(rank, n), w, n), settings)[0] for rank in (0, 1)
    )
    readings = [replace(first.readings[0], peers=other.readings)]
    references = [replace(first.references[0], peers=other.references)]
    return Evidence(readings, references), workload_with(stream=True, ranks=2, batch_size=10)


def on_cores(*cores):
    return indexed(plain, measurements={"WorkerAffinity": AllowedCpus(list(cores), 8)})


def share(rows, worker, workers):
    return list(rows)[worker :: workers or 1]


def shuffled(seed):
    return random.Random(seed).sample(ROWS, len(ROWS))


def plain(index, worker, epoch, draw):
    return index


def split(worker, workers, epoch):
    return share(ROWS, worker, workers)


def shuffled_each_epoch(worker, workers, epoch):
    return share(shuffled(epoch), worker, workers)


def stuck_in_workers(worker, workers, epoch):
    return share(shuffled(0 if workers else epoch), worker, workers)


def dealt(rank, workers):
    return ROWS[rank::2]


def dealt_only_in_process(rank, workers):
    return ROWS[(0 if workers else rank) :: 2]


def noise(*seed):
    """Differs from read to read, but not once the generators are reseeded."""
    return lambda index, worker, epoch, draw: hash(
        (index, draw and hash((draw, *(f(worker, epoch) for f in seed))))
    )


def of_worker(worker, epoch):
    return worker or 0


def of_epoch(worker, epoch):
    return epoch


SETS_EPOCH = {"sets_epoch": [""]}
# For each check: faulty evidence, a twin that is correct, and whether the fault rules the settings out.
EXAMPLES = {
    "SharedHandle": [(indexed(plain, measurements={"SharedHandle": ["file"]}), indexed(plain), True)],
    "ReusedBuffer": [(stream(split, measurements={"ReusedBuffer": ["batch"]}), stream(split), True)],
    "DuplicatedSamples": [
        (stream(lambda w, n, e: ROWS), stream(split), True),
        (
            stream(lambda w, n, e: share(shuffled(w), w, n)),
            stream(lambda w, n, e: share(shuffled(0), w, n)),
            True,
        ),
        (stream(lambda w, n, e: ROWS, complete=False), stream(split, complete=False), True),
    ],
    "EpochLength": [
        (stream(lambda w, n, e: range(200 * w, 200 * w + 200)), stream(split), True),
        (stream(lambda w, n, e: share(ROWS, w, 3 if n else 0)), stream(split), True),
    ],
    "RepeatedRandomness": [
        (indexed(noise(of_epoch)), indexed(noise(of_worker, of_epoch)), True),
        (indexed(noise(of_worker)), indexed(noise(of_worker, of_epoch)), True),
        (stream(stuck_in_workers, KEPT), stream(shuffled_each_epoch, KEPT), True),
    ],
    "SamplesDiffer": [
        (
            indexed(lambda i, worker, *_: i + 99 * (worker is not None), SPAWNED),
            indexed(plain, SPAWNED),
            True,
        ),
        (stream(lambda w, n, e: [row + 999 * n for row in split(w, n, e)]), stream(split), True),
    ],
    "StaleEpoch": [
        (
            indexed(lambda i, worker, epoch, _: i + 99 * epoch * (worker is None), KEPT, **SETS_EPOCH),
            indexed(lambda i, worker, epoch, _: i + 99 * epoch, KEPT, **SETS_EPOCH),
            True,
        ),
        (stream(stuck_in_workers, KEPT, **SETS_EPOCH), stream(shuffled_each_epoch, KEPT, **SETS_EPOCH), True),
    ],
    "Setters": [],  # It judges no reading. Its examples are in test_setters.py.
    "PicklingAfterARead": [],  # It needs a script. Its examples are in test_harms.py.
    "RepeatedEpoch": [(stream(stuck_in_workers), stream(shuffled_each_epoch), True)],
    "StoredShare": [
        (stream(lambda w, n, e: share(split(w, n, e), w * e, n * e), KEPT), stream(split, KEPT), True),
    ],
    "UnsplitBetweenRanks": [
        (on_ranks(lambda rank, n: ROWS), on_ranks(dealt), False),
        (on_ranks(dealt_only_in_process), on_ranks(dealt), True),
    ],
    "WorkerLostRank": [(on_ranks(dealt_only_in_process, SPAWNED), on_ranks(dealt, SPAWNED), True)],
    "WorkerLeak": [
        (
            indexed(plain, KEPT, measurements={"WorkerLeak": 1 << 30}),
            indexed(plain, KEPT, measurements={"WorkerLeak": 0.0}),
            True,
        )
    ],
    "WorkerAffinity": [(on_cores((0,), (0,)), on_cores((0,), (1,)), False)],
    "UnequalBatches": [
        (on_ranks(lambda rank, n: ROWS[150:] if rank else ROWS[:150]), on_ranks(dealt), False)
    ],
}
every_example = pytest.mark.parametrize(
    ("check", "faulty", "correct", "rules_out"),
    [
        pytest.param(check, *example, id=f"{check.name}-{number}")
        for check in checks.CHECKS
        for number, example in enumerate(EXAMPLES[check.name])  # a new check needs an example
    ],
)


@every_example
def test_the_fault_gets_this_finding_and_no_other(check, faulty, correct, rules_out):
    (finding,) = data.findings_of(*faulty)
    assert finding.code == check.kind.code
    assert finding.level == "problem"
    assert finding.rules_out(faulty[0].readings[0].settings) == rules_out
    assert not finding.rules_out(ALONE)


@every_example
def test_the_check_finds_it_without_the_others(check, faulty, correct, rules_out, monkeypatch):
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


@pytest.mark.parametrize(("complete", "is_verified"), [(True, True), (False, False)])
def test_only_a_counted_stream_is_verified(complete, is_verified):
    assert (data.doubt_about(FORKED, *stream(split, complete=complete)) is None) == is_verified


def test_a_dataset_that_is_too_large_to_search_is_not_verified():
    assert data.doubt_about(FORKED, *indexed(plain)) is None
    doubt = data.doubt_about(FORKED, *indexed(plain, unsearched="datasets"))
    assert doubt == "`datasets` holds too many datasets, transforms or generators to search them all"


def differs_in_workers(index, worker, epoch, draw):
    return index + 99 * (worker is not None)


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
    evidence, workload = stream(lambda w, n, e: share(shuffled(w), w, n), settings)
    assert is_ruled_out(settings, constraints_after(evidence, workload, allow="duplicated-samples"))


def with_a_failed_cure():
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
        evidence, workload = stream(split, KEPT, complete=False, sets_epoch=parts)
    else:
        evidence, workload = indexed(plain, KEPT, sets_epoch=parts)
    first, last = evidence.readings[0].passes
    first.main_state["datasets[29].epoch"] = "0"
    last.main_state["datasets[29].epoch"] = "1"
    last.states[0] = {"datasets[29].epoch": epoch_in_workers}
    messages = [finding.message for finding in data.findings_of(evidence, workload)]
    assert any("`datasets[29].set_epoch`" in message for message in messages) == is_stale
