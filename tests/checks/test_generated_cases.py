"""The generated datasets are varied and really run, and a verdict on one is scored as it should be."""

import ast
import itertools

import pytest
from dataset_generator import homes
from dataset_generator.cases import case_for
from dataset_generator.comparison import Outcome, counts_of
from dataset_generator.setting import ACCEPTED, Ruling, Setting
from dataset_generator.streams import NO_WAITS
from dataset_generator.verdict import Verdict
from helpers import ROOT, linux_only

REJECTED = Ruling("rejected", "samples", "epoch 0 has other rows")
BORDERLINE = Ruling("borderline", "mixing", "a batch holds 6.0 classes, not 7.9")
ONE = Setting(1)
FOUR = Setting(4)
FOUR_RESEEDED = Setting(4, snippet="loader_kwargs = {}")


@pytest.fixture(scope="module")
def cases():
    return [case_for(seed) for seed in range(1000)]


def test_a_seed_always_gives_the_same_module(cases):
    assert [case_for(seed) for seed in range(50)] == cases[:50]


def test_nearly_every_seed_has_a_module_of_its_own(cases):
    assert len({case.text for case in cases}) > 900


def test_every_place_for_state_is_used_by_some_case(cases):
    ingredients = itertools.chain.from_iterable(case.ingredients for case in cases)
    described = "\n".join(ingredients)
    unused_homes = [home.name for home in homes.HOMES if home.name not in described]
    assert unused_homes == []


@linux_only
def test_the_modules_give_a_batch(cases, tmp_path, monkeypatch):
    monkeypatch.setenv(NO_WAITS, "1")
    for case in cases[:300]:
        folder = tmp_path / str(case.seed)
        folder.mkdir()
        names = {"__name__": "generated", "__file__": str(folder / "generated.py")}
        exec(compile(case.text, f"<seed {case.seed}>", "exec"), names)
        loader = names["make"]()
        batch = next(iter(loader))
        assert batch.keys() & {"row", "tokens"}, case.seed


@pytest.mark.parametrize("name", ["truth", "setting", "cases", "behaviours", "homes", "streams", "draft"])
def test_the_generator_and_its_ground_truth_do_not_import_loadertune(name):
    source = (ROOT / "benchmarks" / "dataset_generator" / f"{name}.py").read_text(encoding="utf-8")
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [node.lineno for node in imports if "loadertune" in ast.unparse(node)] == []


@pytest.mark.parametrize(
    ("allowed", "rulings", "word"),
    [
        ([FOUR, ONE], {FOUR: ACCEPTED, ONE: ACCEPTED}, "right"),
        ([ONE], {FOUR: REJECTED, ONE: ACCEPTED}, "right"),
        ([], {FOUR: REJECTED, ONE: ACCEPTED}, "right"),
        ([FOUR_RESEEDED], {FOUR: REJECTED, FOUR_RESEEDED: ACCEPTED}, "right"),
        ([FOUR], {FOUR: BORDERLINE}, "right"),
        ([], {FOUR: BORDERLINE}, "right"),
        ([FOUR, ONE], {FOUR: REJECTED, ONE: ACCEPTED}, "WRONG"),
        ([ONE], {FOUR: REJECTED, ONE: REJECTED}, "WRONG"),
        ([FOUR_RESEEDED], {FOUR: ACCEPTED, FOUR_RESEEDED: REJECTED}, "WRONG"),
        ([ONE], {FOUR: ACCEPTED, ONE: ACCEPTED}, "timid"),
        ([], {FOUR: REJECTED, FOUR_RESEEDED: ACCEPTED}, "timid"),
    ],
)
def test_a_verdict_is_wrong_if_it_allows_bad_settings_and_timid_if_it_refuses_good_ones(
    allowed, rulings, word
):
    outcome = Outcome(case_for(0), Verdict(allowed, [], []), rulings)
    counts = counts_of([outcome])
    assert str(outcome).startswith(f"{word} 0: ")
    assert counts["wrong"] == (word == "WRONG")
    assert counts["timid"] == (word == "timid")
