"""Holds a small project for the tests of whether an answer still applies to a user's code.

A DataLoader call in it may build more loaders than the one that was checked. The tables list edits that a
user might make after a tuning.
"""

from pathlib import Path

AUGMENT = """\
import random
SPREAD = 0.5
def jitter(): return SPREAD * random.random()
class Noise:
    def __call__(self, x): return x + jitter()
class Flip:
    def __call__(self, x): return -x
def pad(batch): return batch
def unused(): return 1
"""
DATA = """\
from torch.utils.data import Dataset, IterableDataset
class Rows(Dataset):
    def __init__(self, transform=None, root="data/train", split="train", mix=False):
        self.transform, self.root, self.split, self.mix = transform, root, split, mix
        self.size = 8
    def __len__(self): return 16
    def __getitem__(self, index):
        x = index * self.size if self.mix else index
        return self.transform(x) if self.transform else x
class Stream(IterableDataset):
    def __iter__(self): return iter(range(16))
"""
HEAD = """\
import argparse, functools, sys
from torch.utils.data import DataLoader, Subset
from augment import Flip, Noise, pad
from data import Rows, Stream
parser = argparse.ArgumentParser()
parser.add_argument("--other", action="store_true")
parser.add_argument("--root", default="data/train")
parser.add_argument("--workers", type=int, default=0)
args = parser.parse_args()
calls = []
def seed(worker_id): calls.append(worker_id)
"""
TRAINING = """\
class Model:
    def forward(self, x): return 2 * x
def main(rate=0.1):
    data = Rows(Noise(), "data/train")
    loader = DataLoader(data, 4)
    model = Model()
    for epoch in range(3):
        model.rate = rate
    return loader
loader = main()
"""

# Each edit names a file, a text in it, and that text's replacement.
HARMLESS_EDITS = {
    "model": ("train.py", "2 * x", "x.relu() + 1"),
    "another model": ("train.py", "model = Model()", "model = dict(width=len(data)) and Model()"),
    "rate": ("train.py", "rate=0.1", "rate=0.5"),
    "epochs": ("train.py", "range(3)", "range(30)"),
    "path": ("train.py", 'Noise(), "data/train"', 'Noise(), "/mnt/other"'),
    "default path": ("data.py", "data/train", "/mnt/other"),
    "import": ("train.py", "import argparse,", "import json\nimport argparse,"),
    "another loader": ("train.py", "class Model:", "def later(): return DataLoader([1], 2)\nclass Model:"),
    "comment": (
        "data.py",
        "        x = index",
        '        """Reads."""\n        # Scale it.\n        x = index',
    ),
    "constant": ("augment.py", "0.5", "0.25"),
    "unused function": ("augment.py", "return 1", "return 2"),
    "unused transform": ("augment.py", "return -x", "return x"),
}
EDITS_TO_THE_SAMPLE_CODE = {
    "dataset": ("data.py", "index * self.size", "index + self.size"),
    "constructor": ("data.py", "self.size = 8", "self.size = 8; self.seen = set()"),
    "transform": ("augment.py", "x + jitter()", "x - jitter()"),
    "its helper": ("augment.py", "random.random()", "random.Random(0).random()"),
    "its import": ("augment.py", "import random", "from numpy import random"),
    "another transform": ("train.py", "Rows(Noise(),", "Rows(Flip(),"),
    "a namesake": ("train.py", "from augment import Flip, Noise,", "from augment import Flip as Noise,"),
    "a switch": ("train.py", 'Noise(), "data/train"', 'Noise(), "data/train", mix=True'),
}


def write_project(body):
    """Writes augment.py, data.py and a train.py that ends with `body` into the current folder."""
    Path("augment.py").write_text(AUGMENT)
    Path("data.py").write_text(DATA)
    Path("train.py").write_text(f"{HEAD}{body}\n")


def edit(file, old, new):
    """Replaces `old` with `new` in the file, and asserts that `old` was there."""
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
