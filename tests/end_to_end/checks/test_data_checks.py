"""Each faulty dataset gets its finding and loses its unsafe settings. Each correct twin keeps them all."""

from dataclasses import replace

import pytest
from helpers import linux_only, live, surveyed

from loadertune.checks.judging.data import doubt_about
from loadertune.results import Settings

pytestmark = linux_only

# Each name is a number of workers, with "p" if they are persistent.
SETTINGS = {
    "0": Settings(),
    "1": Settings(1, "fork"),
    "1p": Settings(1, "fork", True),
    "4": Settings(4, "fork"),
    "4p": Settings(4, "fork", True),
}
ALL = "0 1 1p 4 4p"
AT_MOST_ONE = "0 1 1p"

# Each row has a target, its finding's code, words that the finding must hold, and the settings that are left.
TABLE = [
    ("hazards:Unsharded", "duplicated-samples", "get_worker_info", AT_MOST_ONE),
    ("hazards:CutPerWorker", "epoch-length-changes", "__iter__", AT_MOST_ONE),
    ("hazards:SharedHandle", "shared-handle", "`file`", AT_MOST_ONE),
    ("hazards:OwnRng", "repeated-randomness", "`rng`", "0 1p"),
    ("hazards:SetEpoch", "stale-epoch", "set_epoch", "0 1 4"),
    ("hazards:CountsEpochs", "repeated-epoch", "`epoch`", "0 1p 4p"),
    ("hazards:DiesInWorker", "worker-died", "egmentation", "0"),
    ("hazards:OwnOrder", "duplicated-samples", "Shuffle alike", AT_MOST_ONE),
    ("hazards:SameOrder", None, "", ALL),
    ("hazards:DiskCache", None, "", ALL),
    ("hazards:Endless", None, "", ALL),
    ("hazards:LazyHandle", None, "", ALL),
    ("hazards:GlobalRng", None, "", ALL),
    ("hazards:reseeded", None, "", ALL),
    ("workloads:Shards(n=1500)", None, "", ALL),
    ("disguised:nested_coin", "repeated-randomness", "dataset.datasets[0].transform.steps[1].rng", "0 1p"),
    ("disguised:same_seed_every_epoch", "repeated-randomness", "worker_init_fn", "0 1p 4p"),
    ("disguised:collate_with_own_generator", "repeated-randomness", "collate_fn.generator", "0 1p"),
    ("disguised:nested_set_epoch", "stale-epoch", "dataset.set_epoch", "0 1 4"),
    ("disguised:set_epoch_on_a_late_part", "stale-epoch", "[29].dataset.set_epoch", "0 1 4"),
    ("disguised:LateCurriculum", "stale-epoch", "set_epoch", "0 1 4"),
    ("disguised:nested_handle", "shared-handle", "datasets[", AT_MOST_ONE),
    ("disguised:records_that_differ", "samples-differ", "sample.image", "0"),
    ("disguised:one_buffer", "samples-differ", "one buffer", "0"),
    ("disguised:set_up_by_worker_init", "samples-differ", "worker_init_fn", "1 1p 4 4p"),
    ("disguised:Stream(sharded=False, shuffled=True, noisy=True)", "duplicated-samples", "600", AT_MOST_ONE),
    ("disguised:Stream(shuffled='before')", "duplicated-samples", "more often", AT_MOST_ONE),
    ("disguised:Stream(50_000, sharded=False, noisy=True)", "duplicated-samples", "same", AT_MOST_ONE),
    ("disguised:Stream(30_000, sharded=False, shuffled=True)", "duplicated-samples", "same", AT_MOST_ONE),
    ("disguised:CountsAtTheEnd", "repeated-epoch", "`epoch`", "0 1p 4p"),
    ("disguised:SizedCut", "epoch-length-changes", "million", AT_MOST_ONE),
    ("disguised:sized_for_four", "epoch-length-changes", "sized for 4", "4 4p"),
    ("disguised:OnlyInWorkers", "error", "AttributeError", "1 1p 4 4p"),
    ("disguised:Zipped({folder})", "shared-handle", "archive", AT_MOST_ONE),
    ("disguised:web_shards({folder}, split=False)", "duplicated-samples", "400", AT_MOST_ONE),
    ("disguised:ShardsAgain", "samples-differ", "second epoch", "0 1 4"),
    ("disguised:ShardsAgain(50_000)", "samples-differ", "second epoch", "0 1 4"),
    ("disguised:SeededByWorker", "stale-epoch", "set_epoch", "0 1 4"),
    ("disguised:SlowFirstSample", "repeated-randomness", "`rng`", "0 1p"),
    ("disguised:one_at_a_time", "samples-differ", "get_worker_info", "0"),
    ("disguised:RewoundHandle", "shared-handle", "`file`", AT_MOST_ONE),
    ("disguised:HandleAndCounter", "shared-handle", "`file`", AT_MOST_ONE),
    ("disguised:LastTakesTheRest(50_000)", None, "", ALL),
    ("disguised:SeedsOnFirstUse", None, "", ALL),
    ("disguised:rare_reseeded_coin", None, "", ALL),
    ("disguised:SeededByIndex", None, "", ALL),
    ("disguised:SharedEpoch", None, "", ALL),
    ("disguised:LockedHandle", None, "", ALL),
    ("disguised:records", None, "", ALL),
    ("disguised:threaded_sums", None, "", ALL),
    ("disguised:Stream(shuffled=True, noisy=True, distinct=3)", None, "", ALL),
    ("disguised:Stream(50_000, distinct=7)", None, "", ALL),
    ("disguised:Sqlite({folder})", None, "", ALL),
    ("disguised:Hdf5({folder})", None, "", ALL),
    ("disguised:hugging_face({folder}, streaming=False)", None, "", ALL),
    ("disguised:hugging_face({folder}, streaming=True)", None, "", ALL),
    ("disguised:web_shards({folder})", None, "", ALL),
]


def runs_in_ci(target):
    """Returns True if CI has time for a target: most plain hazards, and a disguised one of each sort."""
    if any(word in target for word in ("nested", "records", "Rewound", "Zipped", "Sqlite", "Hdf5")):
        return True
    return not target.startswith("disguised") and not target.endswith(("Order", "Endless", "(n=1500)"))


def case(target, *rest):
    """Returns a row of `TABLE` as a pytest parameter, which is marked `long` unless it runs in CI."""
    marks = () if runs_in_ci(target) else pytest.mark.long
    return pytest.param(target, *rest, id=target, marks=marks)


@pytest.mark.parametrize(("target", "code", "name", "left"), [case(*row) for row in TABLE])
def test_each_dataset_gets_its_known_finding(target, code, name, left, tmp_path, quick_starts):
    target = target.format(folder=repr(str(tmp_path)))
    expected_codes = [code] if code else []
    with live(target, contexts=("fork",)) as run:
        findings = surveyed(run)
        assert [finding.code for finding in findings] == expected_codes
        assert name in "".join(finding.message + finding.fix for finding in findings)
        allowed = [key for key, settings in SETTINGS.items() if run.allows(settings)]
        assert allowed == left.split()


@pytest.mark.parametrize(
    ("target", "code", "name"),
    [("hazards:Lambda", "not-picklable", "`transform`"), ("hazards:configured", "samples-differ", "global")],
)
def test_a_dataset_that_pickling_breaks_keeps_only_fork(target, code, name):
    with live(target, contexts=("fork", "forkserver", "spawn"), budget=120) as run:
        run.checks.check_first_start_method()
        run.checks.check_pickling()
        run.checks.take_reference()
        (finding,) = run.findings
        assert finding.code == code
        assert name in finding.message
        assert run.allows(Settings(4, "fork"))
        assert not run.allows(Settings(4, "forkserver"))
        assert not run.allows(Settings(4, "spawn"))


@pytest.mark.long
def test_like_sets_the_default_start_method_too():
    with live("hazards:SharedValue", like="macos", budget=120) as run:
        assert surveyed(run) == []
        assert run.allows(Settings(4, "spawn"))


@pytest.mark.long
def test_a_pool_that_hangs_under_fork_moves_on_to_another_start_method():
    with live("hazards:Pool", contexts=("fork", "forkserver")) as run:
        # Fork must be tried first, whatever this Python's default start method is.
        run.runner.space = replace(run.runner.space, contexts=("fork", "forkserver"))
        assert [finding.code for finding in surveyed(run)] == ["hang"]
        assert not run.allows(Settings(1, "fork"))
        assert run.allows(Settings(4, "forkserver", True))


@pytest.mark.usefixtures("quick_starts")
def test_a_stream_that_batches_for_itself_is_compared_by_rows():
    with live("disguised:BatchesItself", batch_size=None, contexts=("fork",)) as run:
        assert surveyed(run) == []


@pytest.mark.usefixtures("quick_starts")
def test_two_builds_that_differ_are_no_alarm():
    with live("disguised:OtherEveryBuild", contexts=("fork",)) as run:
        surveyed(run)
        settings = Settings(4, "fork", True, remedies=("by-value",))
        run.checks.verify(settings)
        assert run.findings == []
        assert len({reference.process for reference in run.checks.evidence.references}) == 2
        assert doubt_about(settings, run.checks.evidence, run.log.workload) is None


@pytest.mark.long
def test_workers_may_draw_from_an_endless_stream_independently():
    with live("hazards:Endless", contexts=("fork",), budget=20) as run:
        surveyed(run)
        assert doubt_about(Settings(2, "fork"), run.checks.evidence, run.log.workload) is None
