"""One suite over every framework, on look-alikes of its objects, and the factory that rebuilds loaders.

tests/end_to_end/frameworks/test_frameworks.py has the real libraries.
"""

import sys
import types

import pytest
from helpers import workload_with
from plain_loader import ROWS, Repeats, built_from, loader
from torch.utils.data import DataLoader

from loadertune import LoadertuneError, frameworks
from loadertune.answer.snippet import snippet_for, snippet_for_trials
from loadertune.options import Options
from loadertune.protocol.messages import Build
from loadertune.results import Settings
from loadertune.target import parse_target
from loadertune.trial.building import builder
from loadertune.trial.loaders import LoaderFactory


def class_with(base=object, **members):
    """Returns a new class with these members, to imitate one of a framework's."""
    return type("Theirs", (base,), members)


LOOK_ALIKES = {
    "transformers": class_with(get_train_dataloader=lambda self: loader(base_dataloader=loader()))(),
    "lightning": class_with(train_dataloader=lambda self: loader())(),
    "datasets": class_with(dict, __module__="datasets.dataset_dict")(train=ROWS, test=[0]),
    "webdataset": types.SimpleNamespace(pipeline=[loader(), print]),
    "accelerate": types.SimpleNamespace(base_dataloader=loader()),
    "torchdata": loader(next_iter_state={"workers": 8}),
}
every_framework = pytest.mark.parametrize("framework", frameworks.FRAMEWORKS, ids=lambda f: f.name)


@pytest.fixture
def built(framework, monkeypatch):
    """Builds the framework's look-alike as a TARGET. A new framework needs an entry in LOOK_ALIKES."""
    fields = dict.fromkeys(("dataloader_num_workers", "dataloader_pin_memory"))
    transformers = types.SimpleNamespace(TrainingArguments=class_with(__dataclass_fields__=fields))
    monkeypatch.setitem(sys.modules, "transformers", transformers)
    monkeypatch.setattr(builder, "resolve", lambda _: LOOK_ALIKES[framework.name])
    return builder.build_target(Build(Options(parse_target("a:b"), shuffle=True), "unused"), 0.0)


@every_framework
def test_a_framework_owns_its_objects_and_no_plain_ones(framework):
    assert frameworks.owner_of(LOOK_ALIKES[framework.name]) is framework
    assert frameworks.named(framework.name) is framework
    assert not any(map(framework.owns, (ROWS, {"train": ROWS}, loader(), None, "text", DataLoader)))


@every_framework
def test_a_frameworks_loader_is_found_and_rebuilt_with_the_same_data(framework, built):
    rebuilt = LoaderFactory(built.loader).real(lambda: built.indices.starting_at(0))
    assert sorted(row for batch in rebuilt for row in batch.tolist()) == ROWS
    assert getattr(rebuilt, "next_iter_state", None) is None


@every_framework
def test_the_answer_names_the_frameworks_call_and_trials_get_plain_keywords(framework, built):
    printed = {}
    timed = {}
    settings = Settings(2, "spawn")
    snippet = snippet_for(settings, built.workload)
    exec(snippet, printed)
    exec(snippet_for_trials(settings, built.workload), timed)
    assert f"{framework.call}(..., **loader_kwargs)" in snippet
    assert printed["loader_kwargs"][f"{framework.keyword_prefix}num_workers"] == 2
    assert timed["loader_kwargs"] == settings.keywords


def test_lightnings_seeding_is_imported_from_the_package_in_use():
    snippet = snippet_for(
        Settings(2, "fork", remedies=("by-value",)), workload_with(lightning="lightning_fabric")
    )
    assert "from lightning_fabric.utilities.seed import" in snippet


class TakesNothing(Repeats):
    """A loader class whose constructor takes no DataLoader keywords."""

    def __init__(self, size):
        super().__init__(ROWS, False, size)


class Ignores(Repeats):
    """A loader class whose constructor takes DataLoader keywords, and drops them."""

    def __init__(self, size, **keywords):
        super().__init__(ROWS, False, size)


@pytest.mark.parametrize(("kind", "why"), [(TakesNothing, "takes no `num_workers`"), (Ignores, "it has 0")])
def test_a_loader_class_that_cannot_be_rebuilt_is_unsupported(kind, why, monkeypatch):
    with pytest.raises(LoadertuneError, match=f"^{kind.__name__} is unsupported: .*{why}"):
        built_from(lambda: kind(32), monkeypatch)
