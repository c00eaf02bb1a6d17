"""`loadertune handoff` as a real command, with real producer processes."""

import contextlib
import importlib
import multiprocessing
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from helpers import COMMAND, FIXTURES, KILL, ROOT, assert_nothing_is_left, cli, environment, linux_only
from recorded_handoff import RECORDED, read

from loadertune.handoff import table
from loadertune.handoff.model import Contender


@linux_only
@pytest.mark.long
def test_a_real_batch_goes_through_every_way(tmp_path):
    (tmp_path / "data.py").write_text(
        "import torch\nprint('noise')\nrows = [{'x': torch.ones(9999), 'y': n, 'id': 'a'} for n in range(8)]"
    )
    arguments = "data:rows", "--batch-size", 4, "--producers", 2, "--budget", "30s", "--output", "h.json"
    done = cli("handoff", *arguments, cwd=tmp_path)
    result = read(tmp_path / "h.json")
    assert done.returncode == 0
    assert sorted(result.batch.sizes) == [32, 4 * 4 * 9999]
    assert {t.not_measured for t in result.timings} <= {None, "the budget ended first"}
    by_way = {}
    for timing in result.timings:
        is_a_variant = timing.contender != Contender(timing.contender.way)
        if timing.sustained and not is_a_variant:
            by_way[timing.contender.way] = timing
    copied = {way: (timing.before_put.bytes, timing.in_queue.bytes) for way, timing in by_way.items()}
    size = sum(result.batch.sizes)
    assert copied["queue"] == (0, size)
    assert copied["shared-whole"] == (size, 0)
    assert copied["shared-slices"] == (size, 0)
    assert copied["by-value"] == (0, size - 32)
    assert copied["ring"] == (0, 0)
    assert copied["arrays"] == (0, 0)
    assert by_way["ring"].backlog.growth == 0
    assert by_way["bounded"].backlog.growth == 0
    assert "noise" not in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert cli("show", tmp_path / "h.json").stdout == done.stdout


def test_a_saved_result_still_reads_and_ends_with_the_advice():
    text = table.text_of(read(RECORDED))
    assert text.split("\n\n")[-1].startswith("Reuse a ring of shared buffers")
    assert "from pinned memory       not measured: no accelerator here can pin" in text
    assert "not from a tuning" in cli("compare", RECORDED, FIXTURES / "result-1.json").stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_gpu_fills_the_device_rows(tmp_path):
    cli("handoff", "--shape", "256,256", "--budget", "90s", "--output", tmp_path / "h.json")
    result = read(tmp_path / "h.json")
    assert result.device.pinned > 0
    assert [bool(t.transfers) for t in result.timings if t.contender.device == "cuda"] == [True, True]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either a TARGET"),
        (["a:b", "--shape", "3"], "either a TARGET"),
        (["--shape", "3,0"], "--shape needs sizes"),
        (["--shape", "3", "--rate", "0"], "--rate needs"),
        (["--shape", "3", "--producers", "0"], "--producers needs"),
        (["--shape", "99999,99999,999"], "too large"),
    ],
)
def test_bad_input_is_named(arguments, words):
    done = cli("handoff", *arguments)
    assert done.returncode == 2
    assert done.stdout == ""
    assert words in done.stderr


@linux_only
@pytest.mark.parametrize("ending", [signal.SIGINT, pytest.param(KILL, marks=pytest.mark.long)])
def test_an_interrupted_run_leaves_nothing(ending, scratch):
    command = [*COMMAND, "handoff", "--shape", "512,512"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=environment(TMPDIR=str(scratch)), stdout=pipe, stderr=pipe, text=True
    ) as run:
        # Wait until a way is being timed, and its producer has started.
        awaited_way = "file_system" if ending == KILL else "bounded"
        next(line for line in run.stderr if awaited_way in line)
        while True:
            family = psutil.Process(run.pid).children(recursive=True)
            if len(family) >= 5:
                break
            time.sleep(0.01)
        run.send_signal(ending)
        printed = run.stdout.read()
    if ending != KILL:
        assert run.returncode == 130
        assert "not measured: interrupted" in printed
    assert_nothing_is_left(scratch, family)


@pytest.mark.long
def test_the_ring_example_delivers_every_frame_and_stops_early_cleanly(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    ring = importlib.import_module("ring")
    seen = [(number, int(frame[-1, -1, 0])) for number, frame in ring.receive(producers=2, frames=12)]
    assert sorted(seen) == [(number, number) for number in range(12) for _ in range(2)]
    with contextlib.closing(ring.receive(producers=1, frames=sys.maxsize)) as frames:
        next(frames)
        producers = multiprocessing.active_children()
    assert [producer.exitcode for producer in producers] == [0]
