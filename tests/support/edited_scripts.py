"""Holds scripts for `apply` to edit, and the answers to put into them.

CALLS has many ways to write a DataLoader call. Their exact text is what the tests are about.
"""

from pathlib import Path

from script_results import FOUR

from loadertune.results import Settings

HEAD = '''\
"""Trains."""
import sys, types, functools
import torch.utils.data as data
from torch.utils.data import DataLoader, DataLoader as DL
rows, calls = list(range(64)), []
args = types.SimpleNamespace(workers=int(sys.argv[-1]) if sys.argv[1:] else 0)
def seed(worker_id): calls.append(worker_id)
'''
SUBCLASS = (
    "class Mine(DL):\n    def __init__(self, x, dataset, **kw):\n        super().__init__(dataset, **kw)\n"
)
FIXED = "class Mine(DL):\n    def __init__(self, d):\n        super().__init__(d, worker_init_fn=seed)\n"
CALLS = {
    "keywords": "loader = DataLoader(rows, batch_size=8, num_workers=2)  # two",
    "bare": "loader = data.DataLoader(rows)",
    "alias": "loader = (lambda x: x)(DL(dataset=rows, num_workers=(1 + 1), pin_memory=True))",
    "among calls": "loader = next(iter([DL(list(rows), num_workers=int('2'))]))",
    "positional": "loader = DL(rows, 8, True, None, None, 2, None, False, False, 5, seed)",
    "spread": "kw = dict(num_workers=2, prefetch_factor=2, persistent_workers=True)\nloader = DL(rows, **kw)",
    "spreads": "a, b = {'batch_size': 2}, {'num_workers': 1}\nloader = DL(rows, **a, **b if a else {})",
    "apart": "a, b = {'batch_size': 2}, {'num_workers': 1}\nloader = DL(rows, **a, shuffle=True, **b)",
    "dict": "loader = DL(rows, **{'num_workers': 1, **{'num_workers': 2}})",
    "starred": "loader = DL(*(rows, 8, True, None, None, 2))",
    "hidden init": "kw = dict(num_workers=1, worker_init_fn=seed)\nloader = DL(rows, **kw)",
    "conditional": "loader = DL(rows, num_workers=args.workers, prefetch_factor=4 if args.workers else None)",
    "partial": "make = functools.partial(DL, num_workers=2)\nloader = make(rows)",
    "subclass": f"{SUBCLASS}loader = Mine(1, rows, num_workers=2, worker_init_fn=lambda n: seed(n))",
    "closed subclass": f"{FIXED}loader = Mine(rows)",
    "helper": "def make(d):\n    return DL(\n\td,  # é\n\tnum_workers=2  # two\n)\nloader = make(rows)",
}
ANSWERS = {
    "keywords": FOUR.but(prefetch_factor=3),
    "none": Settings(),
    "code": Settings(3, "spawn", remedies=("one-thread", "threads-4")),
}


def enter_empty_project(tmp_path, monkeypatch):
    """Makes an empty folder the current folder for one test, and returns it."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def write(body, name="train.py"):
    """Writes a script into the current folder: the common imports and variables in HEAD, and then `body`."""
    Path(name).write_bytes(f"{HEAD}{body}\n".encode())
