"""Tests which settings the findings `fork-after-read` and `worker-leak` rule out."""

import pytest
from helpers import workload_with

from loadertune.checks.judging import harms
from loadertune.checks.pickling_after_a_read.judge import PicklingAfterARead
from loadertune.checks.pickling_after_a_read.probe import PicklingProbe
from loadertune.checks.shared_handle.judge import SharedHandle
from loadertune.checks.worker_leak.judge import WorkerLeak
from loadertune.findings.failures import NOT_PICKLABLE
from loadertune.findings.script import KEEPS_WORKERS
from loadertune.options import parse_options
from loadertune.protocol.probing import ProbedFetch
from loadertune.results import CONTEXTS, PICKLING, Ban, Settings
from loadertune.results.workload import OwnReads
from loadertune.search.constraints import Constraints
from loadertune.search.log import TrialLog
from loadertune.search.space import SearchSpace

SETTINGS = {
    "none": Settings(),
    "one": Settings(1, "fork"),
    "fork": Settings(2, "fork"),
    "more": Settings(8, "fork"),
    "kept": Settings(2, "fork", persistent_workers=True),
    "spawn": Settings(2, "spawn"),
}
UNPICKLABLE = NOT_PICKLABLE.finding("", bans=[Ban(contexts=PICKLING)])
ALWAYS_PERSISTS = KEEPS_WORKERS.finding("", bans=[Ban(persistent=False)])


def eligible(workload, *findings):
    """Returns the names of the `SETTINGS` that these findings leave allowed, separated by spaces."""
    space = SearchSpace(contexts=CONTEXTS, max_workers=8, cpus=8)
    constraints = Constraints(parse_options("a:b"), space, TrialLog(workload))
    constraints.update(list(findings))
    return " ".join(name for name, settings in SETTINGS.items() if constraints.allows(settings))


def shares_a_file_after_a_read(workload):
    """Returns the `fork-after-read` finding for workers that would inherit a file which a read opened."""
    (fault,) = SharedHandle().judge_measurement(["file"], SETTINGS["fork"], workload)
    return harms.after_a_read(fault, workload)


def leaks(workload):
    """Returns the `worker-leak` finding for a dataset that leaks 1 GB with each sample."""
    (finding,) = WorkerLeak().judge_measurement(1 << 30, SETTINGS["kept"], workload)
    return finding


def test_fork_after_a_read_is_ruled_out_though_no_other_workers_are_left():
    workload = workload_with()
    assert eligible(workload, shares_a_file_after_a_read(workload), UNPICKLABLE) == "none"


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("none", "none spawn"),
        ("spawn", "none spawn"),
        ("one", "none one spawn"),
        ("kept", "none kept spawn"),
        ("fork", "none one fork more kept spawn"),
    ],
)
def test_a_read_that_only_might_happen_harms_the_answer_no_more_than_the_users_settings(own, expected):
    workload = workload_with(own_settings=SETTINGS[own])
    assert eligible(workload, shares_a_file_after_a_read(workload)) == expected


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        ("kept", [], "one fork more spawn"),
        ("none", [ALWAYS_PERSISTS], "none"),
        ("kept", [ALWAYS_PERSISTS], "kept"),
        ("fork", [NOT_PICKLABLE.finding("", bans=[Ban()])], "none"),
    ],
)
def test_a_leak_rules_out_all_that_it_can_but_leaves_some_setting(own, others, expected):
    workload = workload_with(epochs=3, own_settings=SETTINGS[own])
    assert eligible(workload, leaks(workload), *others) == expected


@pytest.mark.parametrize(
    ("reads", "own", "expected"),
    [
        (OwnReads("never"), "none", "none one fork more kept spawn"),
        (OwnReads("after-start", "train.py:9"), "none", "none kept spawn"),
        (OwnReads("any-time", "train.py:9"), "none", "none spawn"),
        (OwnReads("any-time", "train.py:9"), "fork", "none fork kept spawn"),
        (OwnReads("any-time", "train.py:9", is_sure=True), "fork", "none spawn"),
    ],
)
def test_forked_workers_stay_allowed_where_the_scripts_own_reads_cannot_harm_them(reads, own, expected):
    workload = workload_with(own_reads=reads, own_settings=SETTINGS[own])
    assert eligible(workload, shares_a_file_after_a_read(workload)) == expected


def test_a_script_that_reads_gets_no_workers_that_would_fail_to_unpickle():
    workload = workload_with(own_reads=OwnReads("any-time", "train.py:9"))
    findings = PicklingAfterARead().judge_measurement(["file"], SETTINGS["fork"], workload)
    assert eligible(workload, *findings) == "none one fork more kept"


class OpensOnFirstUse:
    file = None

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(__file__, "rb")  # noqa: SIM115
        return index


class LeavesItsFileOut(OpensOnFirstUse):
    def __getstate__(self):
        return {}


class NeverPickled(OpensOnFirstUse):
    """Cannot be pickled even before a read, because it holds a lambda."""

    def __init__(self):
        self.transform = lambda row: row


@pytest.mark.parametrize(
    ("kind", "named"), [(OpensOnFirstUse, "file"), (LeavesItsFileOut, None), (NeverPickled, None)]
)
def test_only_what_reading_made_unpicklable_is_named(kind, named):
    dataset = kind()
    fetch = ProbedFetch(0, 0, dataset, list, is_batched=False, index=0, plan=None, data=dataset[0])
    with dataset.file:
        assert PicklingProbe().in_last_pass(fetch) == named
