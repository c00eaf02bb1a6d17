"""Tests how a script's source shows when it may read a sample by itself."""

import runpy
import types

import pytest

from loadertune.script.inside import loops
from loadertune.script.inside.changes.sample_reads import SampleReads
from loadertune.trial.changes.used_state import UsedState

SCRIPT = """\
import random, torch
from torch.utils.data import DataLoader, Subset
PREVIEWS = False
class Records(torch.utils.data.Dataset):
    def __init__(self): self.file, self.labels = None, [0] * 8
    def __len__(self): return 8
    def __getitem__(self, i): return self.load(i)
    def load(self, i):
        self.file = self.file or object()
        return i
    def show(self): print(self[0])
    def count(self): return len(self.labels)
def preview(rows): print(rows[0])
def build():
    rows = Records()
    {in_build}
    return rows
def loader_of(rows): return DataLoader(rows, 2)
def main():
    data, other = build(), Records()
    loader = loader_of(data)
    {before}
    for epoch in range(1):
        {in_epoch}
        for batch in loader:
            step(loader)
            return
        {after_epoch}
    {after}
main()
"""
LOADERS_PLACE = "train.py:18"


def reads_with(folder, is_training=True, others=lambda loader: [], **parts):
    """Run SCRIPT to its first step, and return the reads of its dataset that are found in its source.

    `parts` are statements for the marked places in SCRIPT. `others` makes the records of its other loaders.
    """
    places = dict.fromkeys(("in_build", "before", "in_epoch", "after_epoch", "after"), "pass")
    path = folder / "train.py"
    path.write_text(SCRIPT.format(**{**places, **parts}))
    found = []

    def step(loader):
        stack = [entry for entry in loops.current_stack() if entry[0].f_code.co_filename == str(path)]
        reads = SampleReads(UsedState(loader.dataset, loader.collate_fn), stack, False, str(folder))
        found.append(reads.around(seen_as(loader, LOADERS_PLACE), is_training, others(loader)))

    with pytest.MonkeyPatch.context() as patch:
        # The modules of the other tests are no part of this script.
        patch.setattr("loadertune.script.inside.changes.sample_reads.users_modules", dict)
        runpy.run_path(str(path), {"step": step}, "__main__")
    return found[0]


def seen_as(loader, place):
    """Return a minimal imitation of a SeenLoader, for a loader that was built at this place."""
    site = types.SimpleNamespace(place=place)
    return types.SimpleNamespace(site=site, built_each_epoch=False, loader=lambda: loader)


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"after": "preview(data)"},
        {"after_epoch": "print(batch[0], len(data), data.labels[0], data.count())"},
        {"after_epoch": "print(other[0])"},
        {"after_epoch": "list(DataLoader(other))"},
        {"before": "print(len(Subset(data, [0])), next(iter(loader)))"},
        {"before": "parts = dict(train=1); print(parts['train'])"},
        {"before": "parts = [data]; print(len(parts[0]))"},
    ],
)
def test_other_uses_of_a_dataset_are_not_taken_for_reads(parts, tmp_path):
    assert reads_with(tmp_path, **parts).when == "never"


@pytest.mark.parametrize(
    ("statement", "line"),
    [
        ("if epoch % 5 == 4: print(data[0])", 28),
        ("loader.dataset[0]", 28),
        ("next(iter(data))", 28),
        ("random.choice(data)", 28),
        ("[row for row in data]", 28),
        ("data.load(0)", 28),
        ("Subset(data, [0])[0]", 28),
        ("list(DataLoader(data))", 28),
        ("preview(data)", 13),
        ("data.show()", 11),
    ],
)
def test_a_read_during_training_comes_after_the_workers_first_start(statement, line, tmp_path):
    reads = reads_with(tmp_path, after_epoch=statement)
    assert reads.when == "after-start"
    assert reads.place == f"train.py:{line}"


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "if PREVIEWS: data[0]"},
        {"before": "if PREVIEWS: preview(data)"},
        {"in_build": "if PREVIEWS: rows[0]"},
        {"in_epoch": "if PREVIEWS: data[0]"},
        {"in_epoch": "loader = loader_of(data)", "after_epoch": "data[0]"},
    ],
)
def test_a_read_may_come_before_workers_start(parts, tmp_path):
    assert reads_with(tmp_path, **parts).when == "any-time"


@pytest.mark.parametrize(
    ("statement", "is_sure"),
    [("if epoch % 5 == 4: data[0]", True), ("if PREVIEWS: data[0]", False), ("preview(data)", False)],
)
def test_only_a_read_that_no_flag_can_prevent_is_sure(statement, is_sure, tmp_path):
    assert reads_with(tmp_path, after_epoch=statement).is_sure == is_sure


def test_a_second_loader_over_the_same_data_may_read_in_the_training_process(tmp_path):
    reads = reads_with(tmp_path, others=lambda loader: [seen_as(loader, "train.py:40")])
    assert reads.place == "train.py:40"


def test_any_read_may_come_before_a_validation_loader_starts(tmp_path):
    assert reads_with(tmp_path, is_training=False, after="data[0]").when == "any-time"
