"""Tests that a change to a copy of a dataset counts only if it reaches a part that the two still share."""

import sys

import pytest
from changing_scripts import HEAD, LOOP
from watched_scripts import finding_about

from loadertune.results import Settings

LIBRARY = """\
class Index:
    def __init__(self): self.table = {"ids": [0]}
    def look_up(self): return len(self.table["ids"])
    def load(self, ids): self.table["ids"] = ids
"""
HELPERS = """\
import copy, pickle
from copy import deepcopy as duplicate
from indexing import Index
def cloned(thing): return copy.deepcopy(thing)
def cloned_if(wanted, thing): return copy.deepcopy(thing) if wanted else thing
def cloned_unless_small(thing):
    if len(thing) > 999: thing = copy.deepcopy(thing)
    return thing
def with_steps(data, steps):
    twin = copy.deepcopy(data)
    twin.steps = steps
    return twin
def evaluate(data):
    data = copy.deepcopy(data)
    data.steps[0].size = 32
def evaluate_in_a_branch(data):
    if data:
        data = duplicate(data)
        for step in data.steps: step.size = 32
def evaluate_pickled(data):
    data = pickle.loads(pickle.dumps(data))
    data.harden()
def evaluate_shallow(data):
    data = copy.copy(data)
    data.labels = []
    data.labels.append(1)
def relabel(labels):
    labels = list(labels)
    labels[0] = 1
def reconfigure(config):
    config = dict(config)
    config["gain"] = 2
def reconfigure_spread(config):
    config = {**config}
    config["gain"] = 2
def change_an_inner_table(config):
    config = dict(config)
    config["gain"]["inner"] = 2
def copy_for_ever(data): return copy_for_ever(copy.deepcopy(data))
def copy_too_late(data):
    data.steps[0].size = 32
    data = copy.deepcopy(data)
def copy_sometimes(data, wanted):
    if wanted: data = copy.deepcopy(data)
    data.steps[0].size = 32
def copy_and_go_back(data):
    original = data
    data = copy.deepcopy(data)
    data = original
    data.steps[0].size = 32
def copy_and_share(data):
    twin = copy.deepcopy(data)
    twin.steps = data.steps
    twin.steps[0].size = 32
def resize_in_a_new_list(steps):
    steps = list(steps)
    steps[0].size = 32
class Scorer:
    def __init__(self, data): self.truth = copy.deepcopy(data)
    def score(self): self.truth.steps[0].size = 32
    def score_by_class(self): Index.load(self.truth.index, [1])
    def score_by_object(self): self.truth.index.load([1])
class RebindingScorer(Scorer):
    def __init__(self, data):
        data = copy.deepcopy(data)
        self.truth = data
class InheritingScorer(Scorer):
    pass
class SharingScorer(Scorer):
    def __init__(self, data): self.truth = data
class SwitchingScorer(Scorer):
    def score_with(self, data):
        self.truth = data
        self.score()
class Plan:
    def __init__(self, steps): self.steps = steps
    def copy(self): return Plan(self.steps)
def resize_by_plan(plan):
    plan = plan.copy()
    plan.steps[0].size = 32
def score(data): Scorer(data).score()
"""
# In this start of a script, the dataset holds a library's object, and uses it for each sample.
WITH_AN_INDEX = HEAD.replace("time.sleep(0.002)", "self.index.look_up()")
WITH_AN_INDEX = WITH_AN_INDEX.replace(
    "        self.config =", "        self.index = Index()\n        self.config ="
)
WITH_AN_INDEX += "plan = Plan(photos.steps)\n"


@pytest.fixture
def finding_for(tmp_path, monkeypatch):
    """Return a function that gives the finding about a script with one more statement between its epochs.

    The statement runs in no epoch that is watched, so only the source can tell what it does.
    """
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "indexing.py").write_text(LIBRARY)
    (tmp_path / "scoring.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(installed)
    monkeypatch.syspath_prepend(tmp_path)

    def find(statement):
        loop = LOOP.format(between=f"if epoch > 9: {statement}", within="pass")
        return finding_about(f"from scoring import *\n{WITH_AN_INDEX}{loop}", tmp_path, epochs=1)

    yield find
    del sys.modules["scoring"]
    del sys.modules["indexing"]


@pytest.mark.parametrize(
    "statement",
    [
        "evaluate(photos)",
        "evaluate_in_a_branch(loader.dataset)",
        "evaluate_pickled(photos)",
        "evaluate_shallow(photos)",
        "relabel(photos.labels)",
        "reconfigure(photos.config)",
        "reconfigure_spread(photos.config)",
        "cloned(photos).steps[0].size = 32",
        "duplicate(photos).harden()",
        "photos.twin().harden()",
        "with_steps(photos, []).labels = []",
        "copy.copy(photos).labels = []",
        "copy.copy(photos.steps[0]).grow()",
        "photos.steps.copy().append(1)",
        "scorer = Scorer(photos); scorer.score()",
        "scorer = Scorer(photos); scorer.score_by_class()",
        "scorer = Scorer(photos); scorer.score_by_object()",
        "scorer = Scorer(photos); scorer.truth.labels = []",
        "RebindingScorer(photos).score()",
        "InheritingScorer(photos).score()",
        "SharingScorer(copy.deepcopy(photos)).score()",
        "SharingScorer(Photos()).score_by_class()",
        "score(photos)",
        "copy_for_ever(Photos())",
    ],
)
def test_a_change_to_a_copy_rules_out_nothing(statement, finding_for):
    assert finding_for(statement) is None


@pytest.mark.parametrize(
    "statement",
    [
        "copy_too_late(photos)",
        "resize_by_plan(plan)",
        "change_an_inner_table(photos.config)",
        "copy_sometimes(photos, False)",
        "copy_and_go_back(photos)",
        "copy_and_share(photos)",
        "resize_in_a_new_list(photos.steps)",
        "cloned_if(False, photos).harden()",
        "cloned_unless_small(photos).harden()",
        "with_steps(photos, photos.steps).steps[0].size = 32",
        "copy.copy(photos).steps[0].size = 32",
        "copy.copy(photos).labels.append(1)",
        "copy.copy(photos).harden()",
        "photos.steps.copy()[0].size = 32",
        "photos.steps = copy.deepcopy(photos.steps)",
        "SharingScorer(photos).score()",
        "SharingScorer(photos).score_by_class()",
        "SharingScorer(photos).score_by_object()",
        "SwitchingScorer(photos).score_with(photos)",
        "scorer = Scorer(photos); scorer.truth = photos; scorer.score()",
        "Index.load(photos.index, [1])",
    ],
)
def test_a_change_that_reaches_the_dataset_rules_out_persistence(statement, finding_for):
    finding = finding_for(statement)
    assert finding.rules_out(Settings(2, "fork", persistent_workers=True))
