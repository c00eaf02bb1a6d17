"""A probe's methods are called in the order and in the processes that `Probe` documents."""

import os
import subprocess
import sys

import pytest
from helpers import linux_only, live
from torch.utils.data import DataLoader, get_worker_info

from loadertune.protocol.probing import Probe, ProbedFetch
from loadertune.protocol.reading import FakeWorker
from loadertune.results import Settings
from loadertune.trial.instrumented import FetchOrder, InstrumentedLoader
from loadertune.trial.loaders import LoaderFactory

pytestmark = linux_only


class Diary(Probe):
    """Reports every call that it has had so far."""

    def __init__(self):
        self.calls = []

    def after_start(self):
        self.calls.append("start")

    def before_fetch(self, fetch):
        self.calls.append(f"before {fetch.index}")

    def after_fetch(self, fetch):
        self.calls.append(f"after {fetch.data}")
        return {"worker": fetch.worker, "number": fetch.number, "pid": os.getpid(), "calls": list(self.calls)}

    def in_last_pass(self, fetch):
        return {"last pass after": list(self.calls)}


class WhoAmI(Probe):
    def after_fetch(self, fetch):
        info = get_worker_info()
        return info.id, info.num_workers


def reports_of(probes, workers, *passes, fake_worker=None):
    users = DataLoader(["a", "b", "c", "d"], batch_size=None)
    keywords = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loaders = LoaderFactory(users, lambda: {"loader_kwargs": keywords})
    loader = InstrumentedLoader(users, loaders, probes, lambda heartbeat: None, fake_worker)
    reports = []
    try:
        for orders in passes:
            loader.start_pass(iter(orders))
            loader.finish_pass(reports.append)
    finally:
        loader.stop_workers()
    return reports


def in_order(count):
    return [FetchOrder(index) for index in range(count)]


def test_each_worker_has_a_probe_of_its_own_around_its_fetches():
    diaries = [reports["diary"] for reports in reports_of({"diary": Diary()}, 2, in_order(4))]
    assert [diary["worker"] for diary in diaries] == [0, 1, 0, 1]
    assert [diary["number"] for diary in diaries] == [0, 0, 1, 1]
    assert diaries[3]["calls"] == ["start", "before 1", "after b", "before 3", "after d"]
    assert os.getpid() not in {diary["pid"] for diary in diaries}


def test_without_workers_the_probe_runs_in_this_process():
    (reports,) = reports_of({"diary": Diary()}, 0, in_order(1))
    assert reports["diary"]["pid"] == os.getpid()
    assert reports["diary"]["calls"] == ["start", "before 0", "after a"]


def test_a_last_pass_runs_in_the_same_worker_and_only_for_the_probes_that_want_it():
    probes = {"diary": Diary(), "other": Diary(), "silent": Probe()}
    first, last = reports_of(probes, 2, in_order(1), [FetchOrder(0, last_pass_of=("diary",))])
    assert set(first) == {"diary", "other"}
    assert last == {"diary": {"last pass after": ["start", "before 0", "after a"]}}


def test_a_real_worker_can_pose_as_one_of_a_million():
    reports = reports_of({"who": WhoAmI()}, 1, in_order(1), fake_worker=FakeWorker.one_of(1_000_000))
    assert reports == [{"who": (999_998, 1_000_000)}]


def test_the_users_collate_function_runs_once_however_many_probes_ask():
    calls = []
    fetch = ProbedFetch(0, 0, None, calls.append, True, [0], None, data=["a"])
    fetch.collated()
    fetch.collated()
    assert calls == [["a"]]


def test_a_worker_whose_start_is_timed_imports_no_check():
    modules = ", ".join(
        f"loadertune.trial.{name}" for name in ("instrument", "timing.meter", "reading.hashing")
    )
    code = f"import sys, {modules}; print([name for name in sys.modules if 'loadertune.checks' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.fixture(scope="module")
def readings():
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
