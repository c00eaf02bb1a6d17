"""The snippet, `exec`, `apply`, a script's flags and the screen all tell of the same changes."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import linux_only, workload_with
from script_results import names_of, result_for
from torch.utils.data import DataLoader

from loadertune.answer.apply.change import change_for
from loadertune.answer.calls import answers_for_the_script, answers_of
from loadertune.answer.exec import training
from loadertune.answer.exec.command import plan_for
from loadertune.answer.flags import arguments_for
from loadertune.answer.keywords import Answer
from loadertune.protocol.found import Flag
from loadertune.report import files, next_steps
from loadertune.results import CONTEXTS, Settings, Shortcut
from loadertune.trial import internals

pytestmark = [
    linux_only,
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
]
HEAD = "from torch.utils.data import DataLoader\n"
TUNED = ("num_workers", "multiprocessing_context", "persistent_workers", "prefetch_factor", "pin_memory")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def some_arguments(rng):
    """Returns DataLoader arguments that a user might have written. Some only repeat a default."""
    arguments = {}
    optional = {"pin_memory": rng.random() < 0.5}
    workers = rng.choice([0, 1, 4])
    if workers:
        arguments["num_workers"] = workers
        optional["multiprocessing_context"] = rng.choice(CONTEXTS)
        optional["persistent_workers"] = rng.random() < 0.5
        optional["prefetch_factor"] = rng.choice([2, 4])
        optional["timeout"] = 5
    for name, value in optional.items():
        if rng.random() < 0.6:
            arguments[name] = value
    return arguments


class Case:
    """A script with one loader whose arguments are drawn at random, and a random answer for it."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.given = some_arguments(rng)
        can_pin = rng.random() < 0.5
        self.settings = Settings(
            num_workers=rng.choice([0, 1, 4]),
            multiprocessing_context=rng.choice(CONTEXTS),
            persistent_workers=rng.random() < 0.5,
            pin_memory=can_pin and rng.random() < 0.5,
            prefetch_factor=rng.choice([2, 4]),
        )
        pins_untimed = not can_pin and self.given.get("pin_memory", False)
        self.expected = self.settings.but(pin_memory=self.settings.pin_memory or pins_untimed)

        written = ", ".join(f"{name}={value!r}" for name, value in self.given.items())
        if rng.random() < 0.3:
            written = f"**dict({written})"
        Path("train.py").write_text(f"{HEAD}loader = DataLoader([1], {written})\n")
        accelerator = "cuda" if can_pin else None
        self.result = result_for(self.settings, accelerator=accelerator, pins_untimed=pins_untimed)

    def assert_has_the_answer(self, loader):
        """Checks the loader's settings, and that its timeout is gone only if torch would refuse it."""
        assert internals.settings_of(loader, "fork") == self.expected
        if self.settings.num_workers:
            assert loader.timeout == self.given.get("timeout", 0)
        else:
            assert loader.timeout == 0


@pytest.fixture(params=range(40))
def case(request, folder):
    return Case(request.param)


def test_the_snippet_gives_the_answer_if_its_comment_is_followed(case):
    snippet = case.result.recommendation.snippet
    pasted = {}
    exec(snippet, pasted)
    replaced = re.search(r"in place of your ([^.]*)", snippet)
    if replaced is None:
        assert "# Nothing needs changing" in snippet
        case.assert_has_the_answer(DataLoader([1], **case.given))
        return
    kept = {name: value for name, value in case.given.items() if name not in replaced[1]}
    case.assert_has_the_answer(DataLoader([1], **kept, **pasted["loader_kwargs"]))


@pytest.mark.parametrize("accelerator", [None, "cuda"])
def test_pin_memory_is_replaced_only_where_it_was_measured(accelerator):
    Path("train.py").write_text(f"{HEAD}loader = DataLoader([1], num_workers=1, pin_memory=True)\n")
    can_pin = accelerator is not None
    result = result_for(Settings(4, "fork"), accelerator=accelerator, pins_untimed=not can_pin)
    (how_to_paste,) = next_steps.where_to_paste(result)
    assert ("pin_memory" in how_to_paste) == can_pin
    assert ("pin_memory" in result.recommendation.kwargs) == can_pin
    assert ('"pin_memory"' in result.recommendation.snippet) == can_pin


def test_pinning_that_was_measured_and_lost_is_stated():
    Path("train.py").write_text(f"{HEAD}loader = DataLoader([1])\n")
    result = result_for(Settings(4, "fork"), accelerator="cuda")
    assert result.recommendation.kwargs["pin_memory"] is False
    assert '"pin_memory": False' in result.recommendation.snippet


def test_exec_gives_the_answer(case):
    (tuned,) = plan_for(answers_for_the_script(case.result)).loaders
    loader = DataLoader([1], **case.given)
    if tuned.keywords:
        internals.reconfigure(loader, training.keywords_for(loader, tuned))
    case.assert_has_the_answer(loader)


def test_apply_gives_the_answer(case):
    files.write_together(change_for(case.result, Path.cwd()).files)
    case.assert_has_the_answer(names_of()["loader"])


def test_flags_give_the_answer_to_a_script_that_has_them_all(case):
    flags = [Flag(name, name) for name in TUNED]
    (answer,) = answers_of(case.result)
    given = dict(case.given)
    for word in arguments_for(answer, case.result.baseline.settings, flags):
        name, _, value = word.partition("=")
        if value in CONTEXTS:
            given[name] = value
        else:
            given[name] = eval(value)
    if not given.get("num_workers"):
        # A script with such flags leaves out what torch refuses without workers.
        given = {"pin_memory": given.get("pin_memory", False)}
    case.assert_has_the_answer(DataLoader([1], **given))


def test_the_screen_names_just_what_a_worker_count_leaves_to_do(case):
    given = {**case.given, "num_workers": case.settings.num_workers}
    if not case.settings.num_workers:
        given = {"pin_memory": given.get("pin_memory", False)}
    got = internals.settings_of(DataLoader([1], **given), "fork")
    left = {name for name in TUNED if getattr(got, name) != getattr(case.expected, name)}
    if "timeout" in case.given and not case.settings.num_workers:
        left.add("timeout")
    if case.result.workload.pins_untimed:
        got = got.but(pin_memory=False)
    result = replace(case.result, shortcut=Shortcut(("-j", "4"), got, 1.0))
    assert set(next_steps.beyond_the_flags(result)) == left


def test_loaders_of_one_call_that_each_keep_their_settings_are_left_alone():
    body = "def make(n): return DataLoader([1], num_workers=n)\ntrain, val = make(4), make(0)\n"
    Path("train.py").write_text(HEAD + body)
    result = result_for(Settings(4, "fork"), Settings())
    plan = plan_for(answers_for_the_script(result))
    assert not next_steps.changes_anything(result)
    assert [tuned.keywords for tuned in plan.loaders] == [{}, {}]
    assert change_for(result, Path.cwd()).files == {}


def test_only_keywords_that_the_call_takes_are_changes():
    workload = workload_with().accepting_only(("num_workers",))
    answer = Answer(Settings(4, "spawn", persistent_workers=True), (workload,))
    assert answer.changes_from(Settings()) == {"num_workers": 4}


def test_a_start_method_is_stated_where_the_default_follows_the_count():
    answer = Answer(Settings(4, "spawn"), (workload_with(default_context="spawn", forks_several=True),))
    assert answer.changes_from(Settings(1, "spawn")) == {"num_workers": 4, "multiprocessing_context": "spawn"}


@pytest.mark.parametrize(
    ("accepted", "contexts"),
    [(("num_workers",), ("spawn", "fork")), (("num_workers", "multiprocessing_context"), ("spawn",))],
)
def test_fork_is_searched_only_if_several_workers_can_have_nothing_else(accepted, contexts):
    workload = workload_with(forks_several=True).accepting_only(accepted)
    assert workload.contexts_to_search(("spawn",)) == contexts
