"""A probe's methods are called in the order that `Probe` documents, also without workers."""

import os
import weakref

import torch
from diary_probe import Diary, in_order, reports_of
from helpers import linux_only

from loadertune.checks.reused_buffer.probe import SentBatch
from loadertune.protocol.probing import ProbedFetch
from loadertune.trial.reading import fields
from loadertune.trial.reading.check_probes import CheckProbes
from loadertune.trial.sampling import Indices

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


def test_batches_are_let_go_after_each_pass_since_their_tensors_keep_files_open():
    loader = torch.utils.data.DataLoader(range(4))
    probes = CheckProbes(("ReusedBuffer",), loader, Indices(loader, 0, False))
    batch = torch.zeros(2)
    probes.receive({"ReusedBuffer": SentBatch(batch, fields.hashes_of(batch))})
    batch += 1
    still_held = weakref.ref(batch)
    del batch
    probes.after_pass()
    assert still_held() is None
    assert probes.after_reading() == {"ReusedBuffer": ["batch"]}
