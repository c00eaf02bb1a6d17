"""A probe's methods are called in the order and in the processes that `Probe` documents."""

import os
import subprocess
import sys

import pytest
from diary_probe import Diary, in_order, reports_of
from helpers import linux_only, live
from torch.utils.data import get_worker_info

from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import FakeWorker
from loadertune.results import Settings
from loadertune.trial.instrumented import FetchOrder

pytestmark = linux_only


class WhoAmI(Probe):
    """A probe that reports what `get_worker_info()` says in its worker."""

    def after_fetch(self, fetch):
        info = get_worker_info()
        return info.id, info.num_workers


def test_each_worker_has_a_probe_of_its_own_around_its_fetches():
    diaries = [reports["diary"] for reports in reports_of({"diary": Diary()}, 2, in_order(4))]
    assert [diary["worker"] for diary in diaries] == [0, 1, 0, 1]
    assert [diary["number"] for diary in diaries] == [0, 0, 1, 1]
    assert diaries[3]["calls"] == ["start", "before 1", "after b", "before 3", "after d"]
    assert os.getpid() not in {diary["pid"] for diary in diaries}


def test_a_last_pass_runs_in_the_same_worker_and_only_for_the_probes_that_want_it():
    probes = {"diary": Diary(), "other": Diary(), "silent": Probe()}
    first, last = reports_of(probes, 2, in_order(1), [FetchOrder(0, last_pass_of=("diary",))])
    assert set(first) == {"diary", "other"}
    assert last == {"diary": {"last pass after": ["start", "before 0", "after a"]}}


def test_a_real_worker_can_pose_as_one_of_a_million():
    reports = reports_of({"who": WhoAmI()}, 1, in_order(1), fake_worker=FakeWorker.one_of(1_000_000))
    assert reports == [{"who": (999_998, 1_000_000)}]


def test_a_worker_whose_start_is_timed_imports_no_check():
    modules = ", ".join(
        f"loadertune.trial.{name}" for name in ("instrument", "timing.meter", "reading.hashing")
    )
    code = f"import sys, {modules}; print([name for name in sys.modules if 'loadertune.checks' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.fixture(scope="module")
def readings():
    """Gives three readings of one dataset: with forked workers, with persistent ones, and for pickling."""
    with live("hazards:LazyHandle", contexts=("fork", "forkserver"), epochs=3, budget=120) as run:
        run.checks.verify(Settings(2, "fork"))
        run.checks.verify(Settings(2, "fork", True))
        run.checks.check_pickling()
        return run.checks.evidence.readings


def test_only_the_first_reading_looks_for_a_leak(readings):
    assert ["WorkerLeak" in reading.measurements for reading in readings] == [True, False, False]


def test_a_reading_that_times_the_start_carries_no_probes(readings):
    assert readings[-1].start is not None
    assert readings[-1].measurements == {}
