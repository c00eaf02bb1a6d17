"""Under `exec`, a script that changes its dataset gets the batches that it gets under `python`."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import cli, environment, linux_only
from script_results import result_for

from loadertune.findings.data import FORK_AFTER_READ
from loadertune.report import files
from loadertune.results import Ban, Finding, Settings

pytestmark = linux_only

# A habit is a statement to run before each epoch, and perhaps one to run after each batch. They are passed as
# text, so that loadertune cannot foresee them from the source. For each habit the script trains with a new
# loader, and prints the batches and the processes that read each epoch. There, 0 is the training process.
SCRIPT = """\
import json, os, sys, torch
SCALE = {"by": 1}
class Add:
    def __init__(self): self.amount = 0
    def __call__(self, x): return x + self.amount
class Negate:
    def __call__(self, x): return -x
class Collate:
    extra = 0
    def __call__(self, batch): return [x + self.extra for x, _ in batch], batch[0][1]
class Rows(torch.utils.data.Dataset):
    def __init__(self): self.size, self.transform, self.file, self.unread = 1, Add(), None, 0
    def __len__(self): return 24
    def __getitem__(self, index):
        self.file = self.file or open(__file__)
        return self.transform(index * self.size * SCALE["by"]), os.getpid()
def make(data): return torch.utils.data.DataLoader(data, 2, True, collate_fn=Collate())
def train(between_epochs="", within_epochs=""):
    torch.manual_seed(0)
    SCALE["by"] = 1
    data = Rows()
    loader = make(data)
    values, readers = [], []
    for epoch in range(4):
        exec(between_epochs)
        pids = set()
        loader.sampler.generator = torch.Generator().manual_seed(epoch)
        for step, (batch, pid) in enumerate(loader):
            values.append(batch), pids.add(pid if pid != os.getpid() else 0)
            exec(within_epochs)
        readers.append(sorted(pids))
    return {"values": values, "readers": readers}
first = make(Rows())
if __name__ == "__main__":
    print(json.dumps({name: train(*habit) for name, habit in json.loads(sys.argv[1]).items()}))
"""
# Each of these habits changes the samples before the third epoch, so the workers must restart.
RESTARTS = {
    "attribute": ["if epoch == 2: vars(data)['size'] = 3"],
    "transform": ["if epoch == 2: data.transform.amount = 3"],
    "collate": ["if epoch == 2: loader.collate_fn.extra = 3"],
    "global": ["if epoch == 2: SCALE['by'] = 3"],
}
HABITS = RESTARTS | {
    "nothing": ["data.unread = epoch"],
    "new code": ["if epoch == 2: data.transform = Negate()"],
    "once within": ["", "if (epoch, step) == (1, 4): data.size = 3"],
    "each step": ["", "data.size += 1"],
}
PERSISTENT = Settings(2, "fork", True)


def train(folder, habits, findings=()):
    """Runs SCRIPT twice. Returns its output under `python` and under `exec`, and what `exec` itself said."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONWARNINGS", "ignore")
        Path("train.py").write_text(SCRIPT)
        result = replace(result_for(PERSISTENT), findings=findings)
        files.save(result, Path("r.json"))
        arguments = ["train.py", json.dumps(habits)]
        plain = subprocess.run(
            [sys.executable, *arguments], env=environment(), capture_output=True, check=True
        )
        ours = cli("exec", "r.json", *arguments)
    assert ours.returncode == 0, ours.stderr
    return json.loads(plain.stdout), json.loads(ours.stdout), ours.stderr


def assert_keeps_its_workers(run):
    """Asserts that the same workers read the first epoch and the last."""
    first, *_, last = run["readers"]
    assert first == last
    assert last != [0]


def test_every_habit_gets_the_batches_of_plain_python_and_keeps_workers_where_that_is_safe(tmp_path):
    plain, ours, said = train(tmp_path, HABITS)
    for habit in HABITS:
        assert ours[habit]["values"] == plain[habit]["values"], habit

    assert_keeps_its_workers(ours["nothing"])
    for habit in RESTARTS:
        first, second, third, fourth = ours[habit]["readers"]
        assert first == second, habit
        assert second != third, habit
        assert third == fourth, habit
        assert fourth != [0], habit
    epochs_taken_over = [0 in pids for pids in ours["once within"]["readers"]]
    assert epochs_taken_over == [False, True, False, False]
    assert ours["each step"]["readers"][2:] == [[0], [0]]
    assert ours["new code"]["readers"][2:] == [[0], [0]]
    assert "has its own settings again, since the data checks did not see Negate." in said


@pytest.mark.long
def test_workers_are_not_forked_again_after_a_read_that_is_known_to_harm(tmp_path):
    habits = {"reads": ["if epoch == 2: data[0]"], "changes too": ["if epoch == 2: data.size += data[1][0]"]}
    plain, ours, said = train(tmp_path, habits, (FORK_AFTER_READ.finding(""),))
    assert_keeps_its_workers(ours["reads"])
    assert ours["changes too"]["values"] == plain["changes too"]["values"]
    assert ours["changes too"]["readers"][2:] == [[0], [0]]
    assert "forked workers would share `file`" in said


@pytest.mark.long
def test_workers_that_must_persist_are_given_up_and_not_restarted(tmp_path):
    finding = Finding("repeated-epoch", "", "problem", bans=(Ban(persistent=False),))
    plain, ours, _ = train(tmp_path, RESTARTS, (finding,))
    assert ours["attribute"]["values"] == plain["attribute"]["values"]
    assert ours["attribute"]["readers"][2:] == [[0], [0]]


WITH_A_TRAINER = """\
import torch
from transformers import Trainer, TrainingArguments
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 16
    def __getitem__(self, index): return index
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(range(16))
class Model(torch.nn.Linear):
    def forward(self, rows): return rows
trainer = Trainer(Model(1, 1), TrainingArguments("out", report_to=[]), torch.tensor, Rows())
loader = trainer.get_train_dataloader()
next(iter(loader))
if __name__ == "__main__":
    test = trainer.get_test_dataloader(Stream())
    again = trainer.get_train_dataloader()
    print(loader.base_dataloader.num_workers, sum(map(len, test)), again.base_dataloader.num_workers)
"""


@pytest.mark.long
def test_a_trainer_does_not_hand_the_answer_on_to_a_loader_that_was_not_checked(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(WITH_A_TRAINER)
    facts = {"framework": "transformers", "trainer_keywords": ("num_workers", "persistent_workers")}
    files.save(result_for(PERSISTENT, **facts), Path("r.json"))
    done = cli("exec", "r.json", "train.py")
    assert done.stdout == "2 16 2\n", done.stderr
