"""Trials copy batches to a device: an imitated one on any machine, and a real one where there is a GPU."""

import subprocess
import sys

import pytest
import torch
from helpers import cli, codes, imitating, linux_only, live, long, run_pasted, tuned, workload_with
from imitated_devices import events_in

from loadertune.answer.snippet import snippet_for
from loadertune.report import files
from loadertune.results import BatchShape, Settings

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
QUICK = "--device", "cuda:2", "--max-workers", 1, "--contexts", "fork", "--budget", "20s"


def test_a_trial_warms_pinned_memory_and_awaits_each_copy_on_its_clock(tmp_path, monkeypatch):
    log = tmp_path / "log"
    for name, value in imitating("cuda", DEVICE_LOG=log, DEVICE_COPY_SECONDS=0.02).items():
        monkeypatch.setenv(name, value)
    copy = ["copy to cuda:2", "synchronize cuda:2"]
    with live("workloads:Frames(4)", batch_size=1, epochs=1, device="cuda:2") as run:
        pageable = run.measure(Settings(), "search")
        assert events_in(log) == ["context cuda:2", *copy * 5]
        assert pageable.epochs[0].seconds >= 4 * 0.02
        log.write_text("")
        assert run.measure(Settings(pin_memory=True), "search").ok
        pin = f"pin {720 * 1280 * 3 * 4}"  # This is the size of one frame of floats.
        assert events_in(log)[:4] == [pin, pin, pin, "copy to cuda:2"]
        machine = run.runner.constraints.nodes[0].machine
        assert machine.accelerator == "cuda"
        assert machine.device == "cuda:2"


@linux_only
@pytest.mark.parametrize("room", [0, long(8)], ids=["from the start", "for a batch"])
def test_a_full_device_is_named_and_tuning_goes_on(room, tmp_path):
    done, result = tuned(tmp_path, "workloads:Tiny", *QUICK, **imitating("cuda", DEVICE_ROOM=room))
    assert "cuda:2 is full" in done.stderr
    assert "device-busy" in codes(result)
    assert result.machine.device is None
    assert not any(trial.settings.pin_memory for trial in result.trials)


TRAINS = """\
import torch
from torch.utils.data import DataLoader
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
small, large = DataLoader(torch.ones(64, 1), 2), DataLoader(torch.ones(64, 8), 2)
for epoch in range(2):
    for batch in small:
        (weight * batch).sum().backward()
        optimizer.step()
    with torch.no_grad():
        for batch in large:
            pass
"""


@linux_only
@pytest.mark.long
@pytest.mark.parametrize("room", [4, 8], ids=["for training", "for validation"])
def test_run_goes_on_when_a_batch_fills_the_device(room, tmp_path):
    (tmp_path / "train.py").write_text(TRAINS)
    done = cli(
        "run", "--output", "r.json", *QUICK, "train.py", cwd=tmp_path, **imitating("cuda", DEVICE_ROOM=room)
    )
    assert done.returncode == 0, done.stderr
    assert "cuda:2 is full" in done.stderr
    result = files.load(tmp_path / "r.json")
    assert result.machine.device is None
    (validation,) = result.other_loaders
    assert validation.machine.device is None


@linux_only
@pytest.mark.long
@pytest.mark.parametrize("is_held", [False, True])
def test_an_exclusive_device_serves_one_process_at_a_time(is_held, tmp_path):
    import fcntl

    with open(tmp_path / "lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX if is_held else fcntl.LOCK_UN)
        done, result = tuned(tmp_path, "workloads:Tiny", *QUICK, **imitating("cuda", DEVICE_LOCK=lock.name))
    assert ("held by another process" in done.stderr) == is_held
    assert (result.machine.device is None) == is_held
    assert all(trial.ok for trial in result.trials)


@needs_gpu
def test_a_tuning_on_a_real_gpu_searches_pinning(tmp_path):
    _, result = tuned(tmp_path, "workloads:Frames(64)", "--batch-size", 4, "--epochs", 3)
    assert {trial.settings.pin_memory for trial in result.trials if trial.ok} == {False, True}
    assert "no tpu device" in cli("workloads:Tiny", "--device", "tpu").stderr


# This program fills the GPU, prints a line, and then holds the memory until its input closes.
FILLS_THE_GPU = """\
import torch
held = []
for size in (1 << 30, 1 << 24):
    try:
        while True:
            held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except RuntimeError:
        pass
print(flush=True)
input()
"""


@needs_gpu
def test_a_full_gpu_is_named(tmp_path):
    command = [sys.executable, "-c", FILLS_THE_GPU]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        done, _ = tuned(tmp_path, "workloads:Tiny", "--contexts", "fork")
    assert "cuda is full" in done.stderr


@needs_gpu
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_reused_buffers_survive_the_real_pin_thread(context, tmp_path):
    settings = Settings(3, context, True, pin_memory=True, remedies=("reused-buffers",))
    snippet = snippet_for(settings, workload_with(batch=BatchShape(23 << 20, 23 << 20, 1)))
    body = """\
import workloads
loader = torch.utils.data.DataLoader(workloads.Frames(64), 2, **loader_kwargs)
next(iter(loader))
kept = [(batch, batch.cuda(non_blocking=True)) for batch in loader]
rows = [row.unique().tolist() for copies in zip(*kept) for batch in copies for row in batch.cuda()]
print(rows == [[n] for n in range(64)] * 2 and kept[0][0].is_pinned())"""
    assert run_pasted(snippet, body, tmp_path) == "True"
