"""One suite over every remedy, then what is particular to each."""

import ast
import re
from dataclasses import replace

import pytest
from helpers import ROOT
from remedy_examples import KINDS, PLAIN, suiting

from loadertune.answer.set_up import WIDTH
from loadertune.answer.snippet import snippet_for
from loadertune.remedies import usable
from loadertune.results import Epoch, Settings, Trial, Usage

every_remedy = pytest.mark.parametrize("remedy", KINDS, ids=lambda remedy: remedy.name)


def needs_init(remedy):
    """Returns True if the remedy's code needs a worker_init_fn."""
    return any(code.in_worker for code in remedy.code(*suiting(remedy)))


@every_remedy
def test_a_remedys_snippet_stands_alone_and_holds_its_printed_file(remedy):
    snippet = snippet_for(*suiting(remedy))
    source = (ROOT / type(remedy).__module__.replace(".", "/") / "printed.py").read_text(encoding="utf-8")
    rewritten = re.compile(r"def init_worker|def wrap_dataset|loadertune|(megabytes|threads)=\d")
    assert {line for line in source.splitlines() if not rewritten.search(line)} <= set(snippet.splitlines())
    assert "loadertune" not in snippet
    assert max(map(len, snippet.splitlines())) <= WIDTH
    assert ast.parse(snippet, feature_version=(3, 10)).body[-1].targets[0].id == "loader_kwargs"


@every_remedy
def test_a_remedy_is_not_offered_where_its_code_cannot_go(remedy):
    assert not usable(remedy.name, *suiting(remedy, trainer_keywords=("num_workers",)), "linux")
    assert usable(remedy.name, *suiting(remedy, has_worker_init=True), "linux") != needs_init(remedy)
    assert usable(remedy.name, *suiting(remedy, wraps=False, cache_bytes=0), "linux") != bool(remedy.flag)


@every_remedy
def test_a_healthy_trial_shows_no_symptom(remedy):
    alone = Trial(Settings(), epochs=(Epoch(0, 0.1, (), 10, 1, 0, True),), usage=Usage(0, 0, 1, 0, 10, 1))
    trial = replace(alone, settings=Settings(2, "fork"), usage=Usage(0, 0, 0.01, 1, 10, 0.5))
    assert not remedy.symptom_shows_in(replace(trial, batch=PLAIN.batch), alone)


@every_remedy
def test_a_remedy_is_in_the_manual(remedy):
    pages = [(ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("method.md", "speed-ups.md")]
    assert f"| `{re.sub('[0-9]+', 'N', remedy.name)}` |" in "".join(pages)


@every_remedy
def test_a_remedys_safety_does_not_depend_on_pinning(remedy):
    settings, _ = suiting(remedy)
    assert remedy.is_safe(settings.but(pin_memory=True), "linux")


def test_preload_is_not_offered_on_a_mac():
    assert not usable("preload", Settings(2, "forkserver"), PLAIN, "darwin")
