"""The search for sample code finds state wherever a worker would have a copy of it."""

import sys

import pytest

from loadertune.trial.inspecting.sample_state import SampleState

SOURCE = """
import torch
import settings_of_the_test as settings

class Gain:
    def __init__(self): self.level = 1
    def apply(self, x): return x * self.level * DEPTH

GAIN, DEPTH, UNUSED = Gain(), 1, 1

def resizer():
    size = 8
    def resize(x): return x * size
    def set_size(new):
        nonlocal size
        size = new
    return resize, set_size

def offset(x, table={"by": 0}): return x + table["by"]

@torch.no_grad()
def decorated(x): return x * HIDDEN
HIDDEN = 1

class Rows(torch.utils.data.Dataset):
    mosaic = True
    weights = [1]
    def __init__(self): self.resize, self.set_size = resizer()
    def __getitem__(self, i):
        return GAIN.apply(self.resize(offset(decorated(i)))) * settings.SCALE * self.mosaic * self.weights[0]

rows = Rows()
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports `SOURCE` as a module of the user's, and forgets it after the test."""
    (tmp_path / "settings_of_the_test.py").write_text("SCALE = 1\nRATE = 1\n")
    (tmp_path / "rows_of_the_test.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("rows_of_the_test")
    del sys.modules["rows_of_the_test"], sys.modules["settings_of_the_test"]


def paths_changed_by(statement, module):
    """Runs a statement in the module, and returns the paths whose fingerprints it has changed."""
    state = SampleState(module.rows)
    before = state.snapshot()
    exec(statement, vars(module))
    after = state.snapshot()
    return [path for path in before if before[path] != after.get(path)]


@pytest.mark.parametrize(
    ("statement", "path"),
    [
        ("GAIN.level = 2", "GAIN.level"),
        ("DEPTH = 2", "DEPTH"),
        ("HIDDEN = 2", "HIDDEN"),
        ("settings.SCALE = 2", "settings.SCALE"),
        ("rows.set_size(16)", "size"),
        ("rows.mosaic = False", "mosaic"),
        ("Rows.mosaic = False", "Rows.mosaic"),
        ("Rows.weights[0] = 2", "Rows.weights"),
        ("offset.__defaults__[0]['by'] = 2", "table"),
    ],
)
def test_a_change_to_what_samples_read_shows_in_the_snapshot(statement, path, module):
    assert path in paths_changed_by(statement, module)


@pytest.mark.parametrize("statement", ["UNUSED = 2", "settings.RATE = 2", "rows.name = 'other'"])
def test_a_change_that_samples_do_not_read_leaves_the_snapshot_alone(statement, module):
    assert paths_changed_by(statement, module) == []
