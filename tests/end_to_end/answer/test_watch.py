"""`watch` against `python`, on real processes."""

import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, TORCHRUN, assert_nothing_is_left, cli, environment, imitating, linux_only, long

SCRIPT = """\
import sys
imported_first = sorted({"json", "statistics", "subprocess", "typing"} & set(sys.modules))
import json, os, random, torch
from torch.utils.data import DataLoader
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            list(DataLoader(range(3)))
        return index + torch.rand(())
def make(shuffle, workers):
    return DataLoader(Rows(), 4, shuffle, num_workers=workers)
if __name__ == "__main__":
    random.seed(0), torch.manual_seed(0)
    batches = []
    for epoch in range(2):
        batches += [batch.tolist() for batch in make(True, 1)]
        batches += [batch.tolist() for batch in make(False, 0)]
    import statistics
    facts = {
        "batches": batches, "random": [random.random(), torch.rand(()).item()], "argv": sys.argv,
        "path": sys.path, "environment": dict(os.environ), "input": input(), "imported": imported_first,
        "own module": statistics.MINE,
    }
    print(json.dumps(facts))
"""

# This script needs no torch, and so starts quickly.
COUNTING_SIGNALS = """\
import signal, sys, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append("SIGINT"))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(*seen) or 7))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
print("interrupted", flush=True)
time.sleep(120)
"""

HANGING = """\
import time, torch
def collate(batch):
    if batch == [2]:
        print("hanging", flush=True)
        time.sleep(120)
list(torch.utils.data.DataLoader(range(4), collate_fn=collate))
"""

RANKS = """\
import os, sys, time, torch
def collate(batch):
    time.sleep(0.5 * int(os.environ["RANK"]))
def train(rank, loader):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    list(loader)
if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(range(4), collate_fn=collate)
    if "RANK" in os.environ:
        list(loader)
    else:
        os.environ["PYTHONPATH"] = "changed"
        torch.multiprocessing.start_processes(train, [loader], 2, start_method=sys.argv[1])
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONWARNINGS", "ignore")


def unwrapped(text):
    return " ".join(text.split())


def seconds_after(words, text):
    """Returns the duration that follows these words in a report."""
    number, unit = re.search(rf"{words} ([\d.]+) (m?s)", unwrapped(text)).groups()
    return float(number) / 1000 if unit == "ms" else float(number)


@contextlib.contextmanager
def watching(source, **variables):
    """Starts `watch` on a script in a process group of its own, and waits for the script's first line."""
    Path("train.py").write_text(source)
    command = [*COMMAND, "watch", "train.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(**variables), start_new_session=True, **pipes) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_the_script_cannot_tell_and_each_loader_is_reported_once():
    Path("train.py").write_text(SCRIPT)
    Path("statistics.py").write_text("MINE = 'mine'")
    arguments = ["train.py", "--help", "-m", "a b", "--"]
    options = {"env": environment(), "input": "typed\n", "capture_output": True, "text": True}
    plain = subprocess.run([sys.executable, *arguments], check=True, **options)
    watched = subprocess.run([*COMMAND, "watch", "--max-wait", "0%", *arguments], **options)

    assert watched.returncode == 3, watched.stderr
    assert json.loads(watched.stdout) == json.loads(plain.stdout)
    titles = re.findall(r"train\.py:\d+ \(.*\)", watched.stderr)
    assert sorted(titles) == ["train.py:12 (Rows, no workers)", "train.py:12 (Rows, shuffled, 1 worker)"]
    assert unwrapped(watched.stderr).count("for 4 batches in 2 epochs") == 1
    assert unwrapped(watched.stderr).count("for 4 batches in 2 passes") == 1


@pytest.mark.parametrize(("source", "status"), [("pass", 4), ("raise SystemExit(9)", 9)])
def test_no_loader_fails_the_limit_unless_the_script_has_failed_itself(source, status):
    Path("train.py").write_text(source)
    assert cli("watch", "--max-wait", "50%", "-m", "train").returncode == status


@linux_only
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_a_signal_reaches_the_script_once_whether_sent_to_watch_or_to_its_group(send):
    with watching(COUNTING_SIGNALS) as process:
        getattr(os, send)(process.pid, signal.SIGINT)
        process.stdout.readline()
        process.terminate()
        output, _ = process.communicate()
    assert output == "SIGINT\n"
    assert process.returncode == 7


@linux_only
def test_killing_watch_kills_the_script(scratch):
    with watching(COUNTING_SIGNALS, TMPDIR=str(scratch)) as process:
        process.send_signal(signal.SIGINT)  # Once this is passed on, all of its children have started.
        process.stdout.readline()
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert_nothing_is_left(scratch, family)


@linux_only
@pytest.mark.parametrize("number", [signal.SIGTERM, long(signal.SIGINT)])
def test_a_signal_ends_it_as_it_ends_python_but_with_a_report(number, scratch):
    with watching(HANGING, TMPDIR=str(scratch)) as process:
        process.send_signal(number)
        _, report = process.communicate()
    assert process.returncode == -number
    assert "for 2 batches in 1 pass" in unwrapped(report)
    assert list(scratch.glob("loadertune*")) == []


@linux_only
@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        [*TORCHRUN, "-m", "loadertune", "watch", "train.py"],
        [*COMMAND, "watch", "torchrun", *TORCHRUN[3:], "train.py"],
        [*COMMAND, "watch", "train.py", "spawn"],
        [*COMMAND, "watch", "train.py", "fork"],
    ],
    ids=["inside torchrun", "around torchrun", "spawned", "forked"],
)
def test_ranks_get_one_report_of_the_slowest(command):
    Path("train.py").write_text(RANKS)
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("training waited") == 1
    assert "That is rank 1, the slowest of 2." in done.stderr
    assert seconds_after("training waited", done.stderr) >= 2


LEAVING_EARLY = """\
import time, torch
def collate(batch):
    time.sleep(2 * batch[0])
if __name__ == "__main__":
    for batch in torch.utils.data.DataLoader(range(2), collate_fn=collate, num_workers=1):
        time.sleep(0.1)
        break
"""


@pytest.mark.long
def test_ending_the_workers_of_an_abandoned_epoch_is_waiting():
    Path("train.py").write_text(LEAVING_EARLY)
    assert seconds_after("Waited", cli("watch", "train.py").stderr) >= 1


ON_A_GPU = """\
import time, torch
model = torch.nn.Linear(1, 1).to("cuda")
def collate(batch):
    time.sleep(0.5)
    return torch.ones(1, 1)
for batch in torch.utils.data.DataLoader(range(6), collate_fn=collate):
    model(batch.to("cuda")).sum().backward()
"""


@pytest.mark.long
def test_with_a_gpu_the_report_says_that_less_may_be_lost():
    Path("train.py").write_text(ON_A_GPU)
    done = cli("watch", "train.py", **imitating("cuda", DEVICE_STEP_SECONDS=0.5))
    assert "The GPU may have been working during these waits" in unwrapped(done.stderr)


WITH_LIGHTNING = """\
import lightning, torch
from torch.utils.data import DataLoader
class Model(lightning.LightningModule):
    def __init__(self): super().__init__(); self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch, index): return self.layer(batch).sum()
    def validation_step(self, batch, index): pass
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
training = DataLoader(torch.ones(16, 1), 2, shuffle=True)
validation = DataLoader(torch.ones(8, 1), 2)
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, num_sanity_val_steps=0)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
trainer.fit(Model(), training, validation)
"""

WITH_A_TRAINER = """\
import torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x, labels): return {"loss": super().forward(x).sum()}
rows = [{"x": torch.ones(1), "labels": 0}] * 16
arguments = transformers.TrainingArguments("out", num_train_epochs=2, eval_strategy="epoch", report_to=[])
transformers.Trainer(Model(1, 1), arguments, train_dataset=rows, eval_dataset=rows[:8]).train()
"""

WITH_PYG = """\
import torch, torch_geometric
graphs = [torch_geometric.data.Data(x=torch.ones(2, 1))] * 8
loader = torch_geometric.loader.DataLoader(graphs, 2, shuffle=True)
list(loader)
"""

WITH_TORCHDATA = """\
from torchdata.stateful_dataloader import StatefulDataLoader
if __name__ == "__main__":
    loader = StatefulDataLoader(range(8), 2, num_workers=1)
    list(loader), list(loader)
"""


@linux_only
@pytest.mark.long
@pytest.mark.parametrize(
    ("package", "source", "expected"),
    [
        ("lightning", WITH_LIGHTNING, {("8", "8 batches in 2 epochs"), ("9", "4 batches in 2 passes")}),
        ("transformers", WITH_A_TRAINER, {("6", "4 batches in 2 epochs"), ("6", "2 batches in 2 passes")}),
        ("torch_geometric", WITH_PYG, {("3", "4 batches in 1 epoch")}),
        ("torchdata", WITH_TORCHDATA, {("3", "8 batches in 2 passes")}),
    ],
    ids=["lightning", "transformers", "torch_geometric", "torchdata"],
)
def test_a_frameworks_loaders_are_named_by_the_users_line(package, source, expected):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    Path("train.py").write_text(source)
    done = cli("watch", "train.py")
    assert done.returncode == 0, done.stderr
    lines_and_counts = re.findall(r"train\.py:(\d+) \([^)]*\) Waited .*? for (.*?)\.", unwrapped(done.stderr))
    assert set(lines_and_counts) == expected, done.stderr
