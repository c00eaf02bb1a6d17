"""A dataset whose samples depend on everything that a script might change, and a way to change each thing.

The tests use it to show that a cache notices every such change.
"""

import dataclasses
import functools
import os
import sys
import types
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

LENGTH = 8
OFFSET = 0
settings = sys.modules[__name__]  # It stands for a module of settings that the dataset imports.
GAIN = 1


class Scale:
    """A transform with one setting on the instance, and one on the class."""

    bias = 0

    def __init__(self, by):
        self.by = by

    def __call__(self, value):
        return value * self.by + self.bias


@dataclasses.dataclass(slots=True)
class Shift:
    """A transform that keeps its setting in a slot."""

    by: int

    def __call__(self, value):
        return value + self.by


class Compose:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, value):
        for step in self.steps:
            value = step(value)
        return value


def adding(amounts):
    """Returns a transform that keeps its setting in a closure."""
    return lambda value: value + amounts[0]


def with_offset(value):
    """A transform that takes its setting from a global."""
    return value + OFFSET


@functools.cache
def remembered(path):
    """Returns the number in a file. The result is memoized, so the file is read only once."""
    return int(path.read_text())


class Changing(Dataset):
    """A dataset that reads from nested transforms, containers, globals, the environment and files.

    It notes each read in a file, so that a test can tell which samples a cache served.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        (self.folder / "extras").mkdir(exist_ok=True)
        for name in ("label", "optional", "remembered"):
            (self.folder / name).write_text("1")
        self.amounts = [0]
        layer = torch.nn.Linear(1, 1).requires_grad_(False)
        layer.weight.fill_(1)
        layer.bias.fill_(0)
        inner = Compose(Scale(1), Shift(0), functools.partial(torch.add, other=0), layer)
        self.transform = Compose(inner, adding(self.amounts), with_offset)
        self.labels = [0] * 1000
        self.records = [{"box": [0]} for _ in range(1000)]
        self.array = np.zeros(1000)
        self.tensor = torch.zeros(1000)
        self.config = types.SimpleNamespace(skipped={"a", "b", "c"})

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        with (self.folder / "reads").open("a") as log:
            log.write(".")
        optional = self.folder / "optional"
        rest = [
            self.labels[-index],
            self.records[-index]["box"][0],
            float(self.array[-index]),
            float(self.tensor[-index]),
            len(self.config.skipped),
            settings.GAIN,
            os.environ.get("CHANGING", ""),
            (self.folder / "label").read_text(),
            optional.read_text() if optional.exists() else "",
            os.path.exists(self.folder / "late"),
            len(os.listdir(self.folder / "extras")),
            remembered(self.folder / "remembered"),
        ]
        return self.transform(torch.ones(1)), repr(rest)

    def count_reads(self):
        """Returns the number of reads since the last call."""
        log = self.folder / "reads"
        count = len(log.read_text()) if log.exists() else 0
        log.write_text("")
        return count


def inner_steps(dataset):
    """Returns the list of transforms in the dataset's inner Compose."""
    return dataset.transform.steps[0].steps


def replace_the_file(dataset, patch):
    """Replaces the dataset's label file with another of the same size and modification time."""
    label = dataset.folder / "label"
    draft = dataset.folder / "draft"
    draft.write_text("2")
    os.utime(draft, ns=(label.stat().st_atime_ns, label.stat().st_mtime_ns))
    draft.replace(label)


def read_the_remembered_file_again(dataset, patch):
    """Changes a file and clears the memo of it, so that the dataset reads the new value."""
    (dataset.folder / "remembered").write_text("2")
    remembered.cache_clear()


# Each function changes one thing. It takes the dataset or its wrapper, and pytest's monkeypatch.
TRANSFORM_CHANGES = {
    "deep-argument": lambda dataset, patch: setattr(inner_steps(dataset)[0], "by", 2),
    "slot": lambda dataset, patch: setattr(inner_steps(dataset)[1], "by", 2),
    "partial": lambda dataset, patch: inner_steps(dataset)[2].keywords.update(other=2),
    "weight": lambda dataset, patch: inner_steps(dataset)[3].weight.data.fill_(2),
    "appended": lambda dataset, patch: inner_steps(dataset).append(Scale(2)),
    "replaced": lambda dataset, patch: setattr(dataset, "transform", torch.neg),
    "closure": lambda dataset, patch: dataset.amounts.insert(0, 2),
    "class-attribute": lambda dataset, patch: patch.setattr(Scale, "bias", 2),
    "method": lambda dataset, patch: patch.setattr(Scale, "__call__", lambda self, value: -value),
    "global": lambda dataset, patch: patch.setattr(settings, "OFFSET", 2),
}
OTHER_CHANGES = {
    "label": lambda dataset, patch: dataset.labels.__setitem__(-3, 1),
    "type-of-label": lambda dataset, patch: dataset.labels.__setitem__(-3, 0.0),
    "record": lambda dataset, patch: dataset.records[-3]["box"].insert(0, 1),
    "array": lambda dataset, patch: dataset.array.put(-3, 1),
    "tensor": lambda dataset, patch: dataset.tensor.numpy().put(-3, 1),
    "set": lambda dataset, patch: dataset.config.skipped.add("d"),
    "module": lambda dataset, patch: patch.setattr(settings, "GAIN", 2),
    "environment": lambda dataset, patch: patch.setenv("CHANGING", "yes"),
    "file-rewritten": lambda dataset, patch: (dataset.folder / "label").write_text("2"),
    "file-replaced": replace_the_file,
    "file-removed": lambda dataset, patch: (dataset.folder / "optional").unlink(),
    "file-created": lambda dataset, patch: (dataset.folder / "late").touch(),
    "folder-grown": lambda dataset, patch: (dataset.folder / "extras" / "new").touch(),
    "memo-cleared": read_the_remembered_file_again,
}
CHANGES = TRANSFORM_CHANGES | OTHER_CHANGES
