"""A probe's methods are called in the order that `Probe` documents, also without workers."""

import os

from diary_probe import Diary, in_order, reports_of
from helpers import linux_only

from loadertune.protocol.probing import ProbedFetch

pytestmark = linux_only


def test_without_workers_the_probe_runs_in_this_process():
    (reports,) = reports_of({"diary": Diary()}, 0, in_order(1))
    assert reports["diary"]["pid"] == os.getpid()
    assert reports["diary"]["calls"] == ["start", "before 0", "after a"]


def test_the_users_collate_function_runs_once_however_many_probes_ask():
    calls = []
    fetch = ProbedFetch(0, 0, None, calls.append, True, [0], None, data=["a"])
    fetch.collated()
    fetch.collated()
    assert calls == [["a"]]
