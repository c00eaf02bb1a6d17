"""Tests the ground truth for generated datasets, on small modules whose right answers are known."""

import textwrap

import pytest
from dataset_generator.comparison import Truth, truth_with
from dataset_generator.setting import Setting
from helpers import linux_only

from loadertune.answer.snippet import snippet_as_module
from loadertune.results import Settings, Workload

pytestmark = linux_only

SETTINGS = [Setting(1), Setting(1, persistent=True), Setting(3), Setting(3, persistent=True)]
MODULE = """
import itertools, random, time
import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

EPOCHS = 3

def share(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items

def stack(samples):
    return {{name: np.array([sample[name] for sample in samples]) for name in samples[0]}}

class Rows({base}):
    def __init__(self):
        self.count = 0
        self.epoch = 0
        self.rng = random.Random(7)

{methods}

def make():
    return DataLoader(Rows(), batch_size=24, shuffle={shuffle}, collate_fn=stack)

def train(loader, step):
    for epoch in range(EPOCHS):
        loader.dataset.epoch = epoch
        for batch in loader:
            step(epoch, batch)
    return {read_back}
"""


def indexed(value, field="value", read_back="None"):
    """Returns the source of a module with a map-style dataset, whose `field` is the expression `value`.

    `read_back` is the expression that the module's training loop returns.
    """
    methods = f"""
    def __len__(self):
        return 96

    def __getitem__(self, row):
        self.count += 1
        return {{"row": row, "label": row % 8, "{field}": {value}}}
    """
    return MODULE.format(base="Dataset", methods=methods, shuffle=True, read_back=read_back)


def stream(*lines, packs=False):
    """Returns the source of a module with a stream, whose `__iter__` runs these lines and yields `rows`.

    `rows` begins as a list that is sorted by class. With `packs`, the rows are packed into blocks of tokens.
    """
    ending = ["for row in rows:", '    yield {"row": row, "label": row // 30}']
    if packs:
        ending = [
            "tokens = [row + 1 for row in rows for _ in range(3)]",
            "for end in range(7, len(tokens) + 1, 7):",
            '    yield {"tokens": np.array(tokens[end - 7 : end])}',
        ]
    body = "\n".join(["rows = list(range(240))", *lines, *ending])
    methods = "    def __iter__(self):\n" + textwrap.indent(body, " " * 8)
    return MODULE.format(base="IterableDataset", methods=methods, shuffle=False, read_back="None")


SPLIT = "rows = share(rows)"
SHUFFLE = "random.shuffle(rows)"
IN_RANGES = "rows = rows[get_worker_info().id * 80 :][:80] if ranges else rows"
HAS_THREE = "ranges = get_worker_info() and get_worker_info().num_workers == 3"
ALL = "1 1p 3 3p"
# Each name has its module, the settings that keep the data, and the fault of the others.
KNOWN_ANSWERS = {
    "no state": (indexed("row * 2"), ALL, ""),
    "late counter": (indexed("self.count > 250"), "1p", "samples"),
    "counter that is read back": (indexed("0", read_back="loader.dataset.count"), "", "read-back"),
    "setter": (indexed("self.epoch == 2"), "1 3", "samples"),
    "global generator": (indexed("random.random()", "noise"), ALL, ""),
    "own generator": (indexed("self.rng.random()", "noise"), "1p", "draws"),
    "draws that are fixed for each row": (indexed("random.Random(row).random()", "noise"), ALL, ""),
    "error in a worker": (indexed("1 // (get_worker_info() is None)"), "", "error"),
    "split stream": (stream(SPLIT), ALL, ""),
    "stream that is not split": (stream(), "1 1p", "samples"),
    "stream that is shuffled before the split": (stream(SHUFFLE, SPLIT), "1 1p", "samples"),
    "stream that is shuffled after the split": (stream(SPLIT, SHUFFLE), ALL, ""),
    "stream that is shuffled by its own generator": (
        stream("self.rng.shuffle(rows)", SPLIT),
        "1p 3p",
        "order",
    ),
    "ranges that are shuffled": (stream(HAS_THREE, IN_RANGES, SHUFFLE), "1 1p", "mixing"),
    "random rows, cut after the split": (stream(SPLIT, SHUFFLE, "rows = rows[:120]"), "1 1p", "samples"),
    "packed stream": (stream(SPLIT, SHUFFLE, packs=True), ALL, ""),
    "packed stream that is split twice": (stream(SPLIT, SPLIT, packs=True), "1 1p", "samples"),
}
IN_CI = ("late counter",)


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    with truth_with(tmp_path_factory.mktemp("truth")) as truth:
        yield truth


def case(name):
    """Returns one of `KNOWN_ANSWERS` as a pytest parameter, which is marked `long` unless it runs in CI."""
    marks = () if name in IN_CI else pytest.mark.long
    return pytest.param(*KNOWN_ANSWERS[name], id=name, marks=marks)


@pytest.mark.parametrize(("text", "accepted", "fault"), [case(name) for name in KNOWN_ANSWERS])
def test_the_truth_accepts_exactly_the_settings_that_keep_the_data(truth, text, accepted, fault):
    rulings = truth.about(text, SETTINGS)
    for setting, ruling in rulings.items():
        if str(setting) in accepted.split():
            assert ruling.outcome == "accepted", setting
        else:
            assert ruling.outcome == "rejected", setting
            assert ruling.fault == fault, setting


@pytest.mark.long
def test_the_truth_runs_a_settings_snippet(truth):
    snippet = snippet_as_module(Settings(3, "fork", remedies=("reseed",)), Workload("a:b", 3, 4))
    reseeded = Setting(3, snippet=snippet)
    rulings = truth.about(indexed("self.rng.random()", "noise"), [reseeded])
    assert rulings[reseeded].outcome == "accepted"


@pytest.mark.long
def test_a_module_that_fails_without_workers_has_no_truth(truth):
    with pytest.raises(RuntimeError, match="fails without workers: ZeroDivisionError"):
        truth.about(indexed("1 // 0"), SETTINGS)


@pytest.mark.long
def test_the_cache_answers_for_the_same_text_only(truth):
    text = indexed("row * 3")
    rulings = truth.about(text, SETTINGS)
    without_a_server = Truth(str(truth.cache / "no-server"), truth.cache)
    assert without_a_server.about(text, SETTINGS) == rulings
    with pytest.raises(FileNotFoundError):
        without_a_server.about(indexed("row * 4"), SETTINGS)
