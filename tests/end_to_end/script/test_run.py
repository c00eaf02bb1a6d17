"""Tests `loadertune run` on plain scripts. Most tests need only the first run, which finds the loaders."""

import os
import select
import shutil
import socket
import textwrap
import time
from pathlib import Path

import pytest
from helpers import ROOT, cli, codes, first_run, linux_only, live, long, paste_into, run_script, tuned

from loadertune import LoadertuneError
from loadertune.results import Settings
from loadertune.target import Script

HEAD = """\
import atexit, os, pathlib, shutil, subprocess, sys, time, torch
from torch.utils.data import DataLoader
from telling import tell
def train(*_):
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for batch in DataLoader(range(64), shuffle=True):
        (weight * batch).sum().backward()
        optimizer.step()
        after_a_step()
    open("model.pt", "w")
    tell("finished")
def after_a_step(): pass
"""
GUARD = 'if __name__ == "__main__":\n    '


@pytest.fixture
def folder(tmp_path, tmp_path_factory, monkeypatch):
    """Returns the current folder, which holds a checkpoint.

    Afterwards it asserts that the checkpoint is unchanged, and that the script never ran to its end.
    """
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests" / "scripts" / "telling.py", tmp_path)
    checkpoint = tmp_path / "checkpoint.pt"
    checkpoint.write_bytes(b"a month of training")
    in_an_hour = time.time() + 3600  # A file server whose clock is ahead would give such a time.
    os.utime(checkpoint, (in_an_hour, in_an_hour))
    seen = tmp_path_factory.mktemp("seen")
    monkeypatch.setenv("SEEN", str(seen / "events"))
    monkeypatch.setenv("LOADERTUNE_WRITABLE", str(seen))
    yield tmp_path
    assert checkpoint.read_bytes() == b"a month of training"
    assert "finished" not in events()


def events():
    """Returns the words that the script has passed to `tell`, which writes to an unprotected file."""
    path = Path(os.environ["SEEN"])
    if not path.exists():
        return []
    return path.read_text().split()


def line_number_of(text, path):
    """Returns the number of the first line in the file that contains this text."""
    for number, line in enumerate(path.read_text().splitlines(), start=1):
        if text in line:
            return number
    raise AssertionError(f"{path} does not contain {text!r}.")


def has_been_connected_to(server):
    """Returns True if a connection is waiting at this listening socket."""
    readable, _, _ = select.select([server], [], [], 0)
    return bool(readable)


@pytest.fixture
def plain(folder):
    """Copies tests/scripts/plain.py to train.py in the current folder, and returns its path."""
    return folder / shutil.copy(ROOT / "tests" / "scripts" / "plain.py", "train.py")


@linux_only
def test_a_script_is_tuned_unharmed_and_the_answer_pastes(plain, folder):
    flags = "--details", "--max-workers", 6, "--contexts", "fork"
    done, result = tuned(folder, "run", *flags, "train.py", "--epochs", 8, "--token", "hunter2hunter2")
    said = " ".join(done.stderr.split())
    assert result.baseline.kwargs["num_workers"] == 1
    # How many workers are needed depends on how long this machine takes over a step.
    assert result.recommendation.kwargs["num_workers"] > 1
    assert 0.005 <= result.workload.step_seconds < 0.1
    assert said.index("will really run") < said.index("Faster: ") < said.index("Loading costs")
    line = line_number_of("training = ", plain)
    assert f"at train.py:{line}. To paste by hand, replace num_workers there" in said
    assert "on the script's own steps" in said
    assert result.gain.real_steps
    assert result.workload.epochs == 8
    assert "8 epochs (from the loop at train.py:" in said
    assert "Discarded what the script wrote to checkpoint.pt." in said
    assert set(events()) == {"set-up", "step"}
    assert [name for name, _ in result.workload.site.sources] == ["train.py"]
    assert "hunter2" not in (folder / "result.json").read_text()
    assert cli("show", folder / "result.json").stdout == done.stdout

    (folder / "copy").mkdir()
    pasted = folder / shutil.copy(plain, "copy")
    shutil.copy("telling.py", "copy")
    paste_into(pasted, done.stdout, "num_workers=1")
    assert "trained" in run_script(pasted, "--epochs", "1")


@linux_only
def test_with_a_step_time_no_step_runs_and_the_loader_is_guessed(plain, folder):
    training = first_run(arguments=("--epochs", "1"), measures_step=False).training
    assert training.number == 2
    assert events() == ["set-up"]
    assert "1 at train.py:" in training.findings[0].message


@linux_only
def test_another_loader_can_be_chosen(plain):
    line = line_number_of("validation = ", plain)
    found = first_run(arguments=("--epochs", "1"), loader=f"train.py:{line}")
    assert found.training.number == 1


@linux_only
@pytest.mark.long
def test_a_loader_that_does_not_exist_is_refused_with_those_that_do(plain):
    with pytest.raises(
        LoadertuneError, match=r"no --loader 7. Its loaders are 1 at train.py:\d+ \(Slow\) and 2"
    ):
        first_run(arguments=("--epochs", "1"), loader="7")


@pytest.mark.parametrize(
    ("body", "harm"),
    [
        ("train()", "train it all over again"),
        long(f"open('log', 'w')\n{GUARD}train()", "write log anew"),
        long(f"atexit.register(train)\n{GUARD}train()", "run `train` as it exits"),
    ],
)
def test_spawning_is_ruled_out_where_importing_the_script_does_harm(body, harm, folder):
    (folder / "train.py").write_text(HEAD + body)
    (finding,) = first_run().training.findings
    assert finding.code == "no-main-guard"
    assert harm in finding.message
    assert not finding.rules_out(Settings(1, "fork"))
    assert finding.rules_out(Settings(1, "forkserver"))
    assert finding.rules_out(Settings(1, "spawn"))


@pytest.mark.long
def test_a_module_runs_as_python_would_and_spawned_workers_import_it(folder):
    (folder / "package").mkdir()
    (folder / "package" / "sizes.py").write_text("LENGTH = 24")
    body = """
        from .sizes import LENGTH
        class Own(list): pass
        if __name__ == "__main__":
            assert sys.argv[1:] == ["--budget", "x"]
            assert sys.path[0] == os.getcwd()
            for batch in DataLoader(Own(range(LENGTH)), 4):
                torch.ones(1, requires_grad=True).sum().backward()
    """
    (folder / "package" / "train.py").write_text(HEAD + textwrap.dedent(body))
    fields = {"is_module": True, "arguments": ("--budget", "x")}
    found = first_run("package.train", **fields)
    with live(Script("package.train", found=found, **fields), epochs=1) as run:
        assert found.training.findings == ()
        assert run.log.workload.batches == 6
        assert run.measure(Settings(1, "spawn"), "search").ok


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("torch.multiprocessing.spawn(train, nprocs=2)", "--ranks N"),
        long(
            "p = torch.multiprocessing.get_context('spawn').Process(target=train); p.start(); p.join()",
            "child process",
        ),
        long("p = torch.multiprocessing.Process(target=train); p.start(); p.join()", "child process"),
        long(
            "train() if sys.argv[1:] else subprocess.run([sys.executable, __file__, 'x'])",
            "launched train.py",
        ),
        long("os.system('torchrun train.py')", "launched torchrun"),
        long(
            "w = torch.ones(1, requires_grad=True)\n    for _ in range(99): w.sum().backward()"
            "\n    tell('finished')",
            "is unsupported: it trains on batches that do not come from",
        ),
        long("print('done')", "ended before it built a DataLoader"),
        long("sys.exit('no such config')", "no such config"),
        long("{}['key']", r"(?s)train.py\", line \d+.*KeyError"),
    ],
)
def test_a_script_that_cannot_be_followed_is_stopped_with_a_reason(body, words, folder):
    (folder / "train.py").write_text(HEAD + GUARD + body)
    with pytest.raises(LoadertuneError, match=words):
        first_run()


@pytest.mark.long
def test_the_deadline_stops_a_script_without_running_its_finally(folder):
    (folder / "train.py").write_text(HEAD + "try:\n    time.sleep(99)\nfinally:\n    tell('finished')")
    done = cli("run", "--deadline", "0.5s", "train.py")
    assert done.returncode == 2
    assert "raise --deadline" in done.stderr


@linux_only
@pytest.mark.long
def test_a_script_without_a_guard_gets_fork_and_never_trains_in_a_worker(plain, folder):
    plain.write_text(plain.read_text().replace(GUARD, ""))
    _, result = tuned(folder, "run", "--step-time", "5ms", "--max-workers", 4, "train.py", "--epochs", 1)
    assert "no-main-guard" in codes(result)
    start_methods = {trial.settings.multiprocessing_context for trial in result.trials}
    assert start_methods - {None} == {"fork"}
    assert set(events()) == {"set-up"}


LOOPS = """
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
rows = range(640)
training, validation = DataLoader(rows, 8, shuffle=True), DataLoader(rows, 320)
def step(batch):
    tell("step")
    (weight * batch).sum().backward()
    optimizer.step()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("loop", "number", "most_steps"),
    [
        ("for _ in range(999): step(next(iter(training)))", 1, 34),
        ("for batch in list(training) * 9: step(batch)", 1, 17),
        ("for batch in training:\n    list(validation)\n    step(batch)", 1, 34),
        ("for _ in range(99):\n    for _, batch in zip(range(3), training): step(batch)", 1, 3),
        ("for batch in training:\n    step(batch)\n    break", 1, 1),
        ("batches = iter(training)\nfor _ in range(5): step(next(batches))", 1, 4),
        (
            "batches, n = iter(training), 0\nwhile True:\n    step(next(batches))"
            "\n    if (n := n + 1) == 3: break",
            1,
            3,
        ),
        ("for batch in validation: step(batch)", 2, 2),
    ],
)
def test_an_unusual_loop_is_stopped_early_and_its_training_loader_is_found(loop, number, most_steps, folder):
    (folder / "train.py").write_text(f"{HEAD}{LOOPS}{loop}\nopen('model.pt', 'w')\ntell('finished')")
    assert first_run().training.number == number
    assert len(events()) <= most_steps


@linux_only
@pytest.mark.long
def test_a_rebuilt_loader_gets_no_persistent_workers_keeps_its_kwargs_and_leaves_no_folder(folder):
    body = """
        os.makedirs("runs/first")
        given = {"batch_size": 8, "shuffle": True, "num_workers": 0}
        class Slow(list):
            def __getitem__(self, index): return time.sleep(0.004) or index
        for epoch in range(3):
            for batch in DataLoader(Slow(range(256)), **given):
                torch.ones(1, requires_grad=True).sum().backward()
    """
    (folder / "train.py").write_text(HEAD + textwrap.dedent(body))
    done, result = tuned(folder, "run", "--details", "--max-workers", 4, "train.py")
    said = " ".join(done.stderr.split())
    assert "loader-rebuilt" in codes(result)
    assert result.recommendation.kwargs["persistent_workers"] is False
    assert "Keep **given" in said
    assert not (folder / "runs").exists()


READS_AHEAD = """
import queue, threading
def ahead(batches):
    ready = queue.Queue(2)
    threading.Thread(target=lambda: [*map(ready.put, batches), ready.put(None)], daemon=True).start()
    while (batch := ready.get()) is not None:
        yield batch
class ReadsAhead(DataLoader):
    def __iter__(self):
        return ahead(super().__iter__())
class OwnBatches(DataLoader):
    def __iter__(self):
        return iter(self.dataset)
"""


@pytest.mark.long
def test_a_subclass_that_reads_ahead_is_timed_where_the_script_takes_its_batches(folder):
    loop = textwrap.dedent("""\
        for _ in range(7):
            for batch in ReadsAhead(rows, 8):
                step(batch)
                time.sleep(0.02)
    """)
    (folder / "train.py").write_text(HEAD + LOOPS + READS_AHEAD + loop)
    training = first_run().training
    assert training.passes == 7
    assert training.batches == 80
    assert training.step.seconds >= 0.02


@linux_only
@pytest.mark.long
def test_a_loader_that_a_thread_reads_ahead_is_tuned_with_the_real_step(folder):
    body = """
        class Slow(list):
            def __getitem__(self, index): return time.sleep(0.01) or index
        training = DataLoader(Slow(rows), 8)
        for _ in range(7):
            for batch in ahead(training):
                step(batch)
                time.sleep(0.02)
    """
    (folder / "train.py").write_text(HEAD + LOOPS + READS_AHEAD + textwrap.dedent(body))
    _, result = tuned(folder, "run", "--max-workers", 4, "train.py")
    assert result.workload.epochs == 7
    assert result.workload.step_seconds >= 0.019
    assert result.recommendation.settings.num_workers > 1
    assert result.gain.real_steps


@pytest.mark.long
def test_a_loader_that_cannot_be_followed_is_unsupported(folder):
    (folder / "train.py").write_text(f"{HEAD}{LOOPS}{READS_AHEAD}for batch in OwnBatches(rows): step(batch)")
    with pytest.raises(LoadertuneError, match=r"is unsupported.*without torch's"):
        first_run()


@pytest.mark.long
@pytest.mark.parametrize(
    "loop",
    [
        "import itertools\nbatches = itertools.cycle(training)"
        "\nfor _ in range(800):\n    step(next(batches))",
        "epochs, kept = 10, list(training)\nfor _ in range(epochs):"
        "\n    for batch in kept:\n        step(batch)",
    ],
)
def test_replayed_batches_count_as_one_pass(loop, folder):
    (folder / "train.py").write_text(HEAD + LOOPS + loop)
    training = first_run().training
    assert training.passes == 1
    assert "batches-replayed" in [finding.code for finding in training.findings]


@pytest.mark.long
def test_early_stopping_does_not_let_the_script_finish(folder):
    loop = textwrap.dedent("""\
        for epoch in range(99):
            for batch in training:
                step(batch)
            if epoch == 2:
                break
        tell('finished')
    """)
    (folder / "train.py").write_text(HEAD + LOOPS + loop)
    assert first_run().epochs_ended == 3


@pytest.mark.long
def test_a_second_training_loader_is_not_taken_for_validation(folder):
    loop = textwrap.dedent("""\
        other = DataLoader(rows, 8)
        for _ in range(9):
            for a, b in zip(other, training):
                step(a + b)
    """)
    (folder / "train.py").write_text(HEAD + LOOPS + loop)
    training, *_, other = first_run().tuned
    assert not training.also_trains
    assert training.passes == 9
    assert other.also_trains
    assert other.passes == 9


@pytest.mark.long
def test_a_class_under_the_main_guard_is_named(folder):
    body = (
        "class Rows(list): pass\n    for row in DataLoader(Rows([1.0] * 9)): row.requires_grad_().backward()"
    )
    (folder / "train.py").write_text(HEAD + GUARD + body)
    (finding,) = first_run().training.findings
    assert finding.code == "defined-in-main"
    assert "`Rows`" in finding.message
    assert finding.rules_out(Settings(1, "spawn"))


def test_trackers_are_off_and_the_script_is_stopped_before_it_uploads(folder):
    with socket.create_server(("127.0.0.1", 0)) as server:
        upload = f"import socket; socket.create_connection({server.getsockname()}); tell('finished')"
        body = f"def after_a_step(): {upload}\ntell(os.environ['WANDB_MODE'])\ntrain()"
        (folder / "train.py").write_text(HEAD + body)
        assert first_run().training.step.batches == 1
        assert events() == ["disabled"]
        assert not has_been_connected_to(server)


@linux_only
def test_the_script_is_stopped_before_a_program_uploads_but_not_for_a_harmless_one(folder, monkeypatch):
    stub = folder / "bin" / "git"
    stub.parent.mkdir()
    stub.write_text('#!/bin/sh\necho "$1" >> "$SEEN"')
    stub.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stub.parent}{os.pathsep}{os.environ['PATH']}")
    body = "def after_a_step(): os.system('git status'); os.system('git push')\ntrain()"
    (folder / "train.py").write_text(HEAD + body)
    first_run()
    assert events() == ["status"]
