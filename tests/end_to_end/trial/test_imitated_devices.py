"""Every command and every remedy works on imitated CUDA and MPS devices, with batches of mixed types."""

import importlib
import json
import multiprocessing
import shutil
import subprocess
import sys
import time

import pytest
import torch
from helpers import (
    COMMAND,
    ROOT,
    TORCHRUN,
    cli,
    codes,
    environment,
    imitating,
    linux_only,
    live,
    surveyed,
    tuned,
)
from imitated_devices import events_in, imitated
from mixed_batches import ForEveryRemedy, Mixed, OnTheGpu
from remedy_examples import KINDS, suiting
from torch.utils.data import DataLoader

from loadertune.answer.snippet import snippet_for
from loadertune.report import files
from loadertune.results import Settings
from loadertune.target import parse_target

pytestmark = linux_only
on_both = pytest.mark.parametrize("kind", ["cuda", "mps"])
QUICK = "--max-workers", 1, "--contexts", "fork", "--budget", "15s"
SCRIPT = "on_a_device.py"


@pytest.fixture
def project(tmp_path):
    """Gives a folder that holds a copy of the training script."""
    folder = tmp_path / "project"
    folder.mkdir()
    shutil.copy(ROOT / "tests" / "scripts" / SCRIPT, folder)
    return folder


def switch_on(monkeypatch, kind, **variables):
    """Makes the processes that the test starts imitate a device of this kind."""
    for name, value in imitating(kind, **variables).items():
        monkeypatch.setenv(name, value)


def test_the_imitated_cuda_pins_in_torchs_own_thread_and_is_lost_to_a_fork():
    with imitated("cuda"):
        (batch,) = DataLoader(Mixed(2), 2, num_workers=1, multiprocessing_context="fork", pin_memory=True)
        assert batch["image"].is_pinned()
        with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
            list(DataLoader(OnTheGpu(), 64, num_workers=1, multiprocessing_context="fork"))


def test_a_mixed_batch_is_calibrated_and_timed_on_mps(monkeypatch):
    switch_on(monkeypatch, "mps")
    with live("mixed_batches:Mixed(8)", batch_size=2, epochs=1) as run:
        assert run.runner.constraints.nodes[0].machine.device == "mps"
        run.calibrate()
        assert run.measure(Settings(1, "fork"), "search").ok
        assert not run.findings


@pytest.mark.long
@on_both
def test_a_target_is_tuned(kind, tmp_path):
    _, result = tuned(tmp_path, "mixed_batches:Mixed(64)", "--batch-size", 4, *QUICK, **imitating(kind))
    assert result.machine.device == kind
    assert result.trials
    assert all(trial.ok for trial in result.trials)
    assert ("one-process" in codes(result)) == (kind == "cuda")


@pytest.mark.long
@on_both
def test_a_script_is_tuned_and_learns_the_same_under_exec(kind, project, tmp_path):
    variables = imitating(kind, DEVICE_STEP_SECONDS=0.02)
    _, result = tuned(tmp_path, "run", *QUICK, SCRIPT, cwd=project, **variables)
    assert result.machine.device == f"{kind}:0"
    assert all(trial.ok for trial in result.trials)
    assert result.workload.step_seconds >= 0.01

    command = [sys.executable, SCRIPT]
    plain = subprocess.run(command, cwd=project, env=environment(**variables), capture_output=True, text=True)
    assert plain.stdout.startswith(kind)
    assert cli("exec", tmp_path / "result.json", SCRIPT, cwd=project, **variables).stdout == plain.stdout


@pytest.mark.long
@pytest.mark.parametrize("device", ["cuda:1", "mps:0"])
def test_watch_trains_on_the_scripts_device_alone(device, project):
    kind, _, _ = device.partition(":")
    done = cli("watch", SCRIPT, device, cwd=project, **imitating(kind, DEVICE_FULL=0))
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(kind)
    assert "32 batches" in done.stderr


@pytest.mark.long
@on_both
@pytest.mark.parametrize("what", ["mixed_batches:Mixed", SCRIPT])
def test_check_passes(kind, what, project):
    done = cli("check", what, cwd=project, **imitating(kind))
    assert done.returncode == 0, done.stderr


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), ("--step-time", "10ms")], ids=["its own step", "no step"])
def test_a_script_on_another_gpu_leaves_a_full_first_one_alone(flags, project, tmp_path):
    variables = imitating("cuda", DEVICE_FULL=0)
    _, result = tuned(tmp_path, "run", *QUICK, *flags, SCRIPT, "cuda:3", cwd=project, **variables)
    assert result.machine.device == "cuda:3"
    assert all(trial.ok for trial in result.trials)
    assert "pins-elsewhere" in codes(result)


@pytest.mark.long
def test_with_device_cpu_the_copies_stay_in_a_scripts_step(project, tmp_path):
    """The script copies three tensors in each step."""
    variables = imitating("cuda", DEVICE_COPY_SECONDS=0.05)
    _, result = tuned(tmp_path, "run", *QUICK, "--device", "cpu", SCRIPT, cwd=project, **variables)
    assert result.machine.device is None
    assert result.workload.step_seconds >= 0.15


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "collate_fn", "context"),
    [
        ("mixed_batches:OnTheGpu", None, "fork"),
        ("mixed_batches:OnTheGpu", None, "spawn"),
        ("mixed_batches:Mixed", parse_target("mixed_batches:collate_on_the_gpu"), "fork"),
    ],
)
def test_workers_that_use_cuda_are_not_added(target, collate_fn, context, monkeypatch):
    switch_on(monkeypatch, "cuda")
    with live(target, batch_size=4, collate_fn=collate_fn, contexts=(context,)) as run:
        findings = {finding.code: finding for finding in surveyed(run)}
        assert findings["workers-on-the-gpu"].rules_out(Settings(1, "spawn"))


@pytest.mark.long
def test_each_rank_builds_its_target_on_its_own_gpu(tmp_path):
    log = tmp_path / "log"
    target = "mixed_batches:WithATableOnTheGpu"
    tuned(tmp_path, target, "--ranks", 2, "--batch-size", 4, *QUICK, **imitating("cuda", DEVICE_LOG=log))
    contexts = [line.split() for line in log.read_text().splitlines() if " context " in line]
    processes = [process for process, _, _ in contexts]
    assert len(set(processes)) == len(processes)
    assert {device for _, _, device in contexts} == {"cuda:0", "cuda:1"}


@pytest.mark.long
def test_a_full_gpu_of_a_later_rank_is_named(tmp_path):
    variables = imitating("cuda", DEVICE_FULL=1)
    done, result = tuned(
        tmp_path, "mixed_batches:Mixed", "--ranks", 2, "--batch-size", 4, *QUICK, **variables
    )
    assert "cuda:1 is full" in done.stderr
    assert all(trial.ok for trial in result.trials)


@pytest.mark.long
def test_ranks_of_a_script_touch_only_the_gpus_that_it_chose(project, tmp_path):
    chooses = "index = 2 + int(os.environ['RANK']); torch.cuda.set_device(index); device = f'cuda:{index}'"
    text = (project / SCRIPT).read_text().replace("torch.manual_seed(0)", chooses)
    (project / SCRIPT).write_text(text.replace("import sys", "import os, sys"))
    saved = tmp_path / "result.json"
    command = [*TORCHRUN, *COMMAND[1:], "run", "--output", saved, *map(str, QUICK), SCRIPT]
    variables = environment(**imitating("cuda", DEVICE_FULL="0,1"))
    done = subprocess.run(command, cwd=project, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert files.load(saved).machine.device == "cuda:2"


@pytest.mark.long
@on_both
def test_handoff_times_a_mixed_batch(kind, tmp_path):
    log = tmp_path / "log"
    log.touch()
    saved = tmp_path / "handoff.json"
    arguments = ("mixed_batches:Mixed", "--batch-size", 2, "--budget", "60s", "--output", saved)
    done = cli("handoff", *arguments, **imitating(kind, DEVICE_LOG=log))
    assert done.returncode == 0, done.stderr
    assert bool(json.loads(saved.read_text())["device"]) == (kind == "cuda")
    assert ("copy to cuda:0" in events_in(log)) == (kind == "cuda")


def copies_of(loader, device, epochs):
    """Copies each batch's tensors to the device, as training would, and returns the copies on the CPU.

    It drops each host tensor at once, and reads no copy until the workers could have reused its memory.
    """
    moved = []
    for _ in range(epochs):
        for batch in loader:
            for name in ("image", "photo", "label", "depth", "is_hard", "nothing"):
                x = batch.pop(name)
                x = x.to(device, non_blocking=True)
                moved.append(x)
            time.sleep(0.01)
    return [x.cpu() for x in moved]


def compare_with_a_plain_loader(kind, freed_heap):
    """Asserts that the snippet in `pasted.py` puts the same tensors on the device as a plain loader.

    This runs in a fork of the test, since a snippet may change its process for good.
    """
    torch.set_num_threads(1)
    batches = list(DataLoader(ForEveryRemedy(64), 4))
    expected = copies_of(batches, "cpu", epochs=1) * 2
    with imitated(kind, DEVICE_FREED_HEAP=freed_heap):
        pasted = importlib.import_module("pasted")
        dataset = ForEveryRemedy(64)
        if hasattr(pasted, "wrap_dataset"):
            dataset = pasted.wrap_dataset(dataset)
        got = copies_of(DataLoader(dataset, 4, **pasted.loader_kwargs), kind, epochs=2)
    wrong = [place for place, copy in enumerate(got) if not copy.equal(expected[place])]
    assert len(got) == len(expected)
    assert not wrong, f"{len(wrong)} of {len(got)} tensors differ"


@pytest.mark.long
@on_both
@pytest.mark.parametrize("remedy", KINDS, ids=lambda remedy: remedy.name)
def test_a_remedy_gives_the_device_what_a_plain_loader_does(remedy, kind, tmp_path, monkeypatch):
    settings, workload = suiting(remedy)
    pins = kind == "cuda"
    (tmp_path / "pasted.py").write_text(snippet_for(settings.but(pin_memory=pins), workload))
    monkeypatch.syspath_prepend(tmp_path)
    switch_on(monkeypatch, kind)
    # With workers, a plain loader never hands over heap memory, so a remedy must not either.
    freed_heap = "garbage" if settings.num_workers else "kept"
    forking = multiprocessing.get_context("fork")
    training = forking.Process(target=compare_with_a_plain_loader, args=(kind, freed_heap))
    training.start()
    training.join()
    assert training.exitcode == 0
