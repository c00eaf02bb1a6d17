"""Tests how the length of a script's training is read from the moment when it asks for a batch."""

import runpy

import pytest

from loadertune.script.inside import loops
from loadertune.script.inside.run_length import run_length

HEAD = """\
import argparse, itertools
args = argparse.Namespace(start=2, n=9, table={"n": 4})
def tqdm(items, desc=""): return items
def cycle():
    while True:
        yield from batches
"""


class Asked(Exception):
    """Ends the script at its first request for a batch, and carries the run length found there."""


def length_of(body, folder, arguments=()):
    """Run a script up to its first request for a batch, and return the run length that is found there."""
    path = folder / "train.py"
    path.write_text(HEAD + body)

    class Batches:
        def __iter__(self):
            return self

        def __next__(self):
            stack = [entry for entry in loops.current_stack() if entry[0].f_code.co_filename == str(path)]
            length = run_length(stack, loops.loops_in(stack), arguments, str(folder))
            raise Asked(length)

    with pytest.raises(Asked) as asked:
        runpy.run_path(str(path), {"batches": Batches()})
    return asked.value.args[0]


@pytest.mark.parametrize(
    ("body", "epochs", "batches", "steps"),
    [
        ("for _ in range(3):\n  for b in batches: pass", 3, None, None),
        ("for e in tqdm(range(args.start, args.n + 1), desc='x'):\n  for b in batches: pass", 8, None, None),
        (
            "def one():\n  for b in enumerate(batches): pass\nfor e in range(args.table['n']):\n  one()",
            4,
            None,
            None,
        ),
        ("epoch = 1\nwhile epoch <= 5:\n  for b in batches: pass", 5, None, None),
        ("for epoch in range(6):\n  for phase in range(2):\n    for b in batches: pass", 6, None, None),
        ("for epoch in range(6):\n  for step in range(50):\n    next(batches)", 6, 50, None),
        ("it = cycle()\nfor step in range(70):\n  next(it)", None, None, 70),
        ("for step in range(70): next(batches)", None, None, 70),
        ("for step in range(70):\n  for micro in range(4):\n    next(batches)", None, None, 280),
        ("for e in range(30):\n  losses = [b for b in batches]", 30, None, None),
        ("for epoch in range(50):\n  total = sum(b for b in batches)", 50, None, None),
        ("for b in batches: pass", 1, None, None),
        ("args.num_epochs = 7\nfor e in itertools.count():\n  for b in batches: pass", 7, None, None),
        ("max_iters = 90\nnext(batches)", None, None, 90),
        ("max_steps = 20\nfor e in range(3):\n  for b in batches: pass", 3, None, 20),
        ("while True:\n  for b in batches: pass", None, None, None),
        ("num_iterations = 1\nfor e in range(3):\n  for b in batches: num_iterations += 1", 3, None, None),
        ("max_num_iterations = 72\nfor e in range(3):\n  for b in batches: pass", 3, None, 72),
    ],
)
def test_the_length_is_read_from_loops_and_variables(body, epochs, batches, steps, tmp_path):
    length = length_of(body, tmp_path)
    assert length.epochs == epochs
    assert length.batches == batches
    assert length.steps == steps


@pytest.mark.parametrize("arguments", [("--max-epochs", "40"), ("--epochs=40",), ("trainer.max_epochs=40",)])
def test_the_length_is_read_from_a_flag_if_the_loops_do_not_show_it(arguments, tmp_path):
    length = length_of("while True:\n  for b in batches: pass", tmp_path, arguments)
    flag = arguments[0].partition("=")[0]
    assert length.epochs == 40
    assert length.source == f"`{flag}`"


def test_none_of_the_scripts_functions_is_called(tmp_path):
    body = "calls = []\ndef n(): calls.append(1); assert len(calls) == 1; return 3"
    body += "\nfor _ in range(n()):\n  for b in batches: pass"
    assert length_of(body, tmp_path).epochs is None
