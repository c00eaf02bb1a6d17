"""A guard around an answer is as short as is safe, says why it is there, and survives another tuning."""

import multiprocessing
from dataclasses import replace
from pathlib import Path

import pytest
from edited_scripts import enter_empty_project
from reach_scripts import edit, write_project
from script_results import FOUR, names_of, result_for

from loadertune import LoadertuneError
from loadertune.answer.apply.change import change_for
from loadertune.answer.snippet import with_whole_snippet
from loadertune.report import files
from loadertune.results import Settings

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

NO_WORKERS = Settings(0)
TWO = Settings(2, "fork")
WITH_CODE = Settings(4, "spawn", remedies=("one-thread",))
CHOICE = "class Fake(Rows): pass\ndata = Fake() if args.other else Rows(Noise())\n"
COUNTED = "loader = DataLoader(data, 4, num_workers=args.workers)"
ANOTHER_TRANSFORM = f"data = Rows(Flip() if args.other else Noise())\n{COUNTED}"

# In each of these, --other picks a dataset of another class.
BY_CLASS = {
    "a count from a flag": CHOICE + COUNTED,
    "no count": f"{CHOICE}loader = DataLoader(data)",
    "several keywords": f"{CHOICE}loader = DataLoader(\n    data,\n    num_workers=args.workers,\n"
    "    shuffle=True,\n    persistent_workers=(args.workers > 0),\n)",
    "a spread": f"{CHOICE}more = dict(num_workers=args.workers)\nloader = DataLoader(data, **more)",
    "a split": f"from torch.utils.data import random_split\n{CHOICE}"
    f"train, val = random_split(data, [8, 8])\nloader = DataLoader(train, num_workers=args.workers)",
    "an exception": "try:\n    assert not args.other\n    data = Rows()\n"
    f"except AssertionError:\n    data = Stream()\n{COUNTED}",
    "a transform in each branch": "if args.other:\n    step = Flip()\n    data = Stream()\n"
    f"else:\n    step = Noise()\n    data = Rows(step)\n{COUNTED}",
    "a helper": "def make(data):\n    return DataLoader(data)\nloader = make(Rows())\n"
    "if args.other: loader = make(Stream())",
    "a variable of the same name": f"{CHOICE}loader_kwargs = 4\nloader = DataLoader(data, loader_kwargs)",
    "a variable named type": f"{CHOICE}type = 4\nloader = DataLoader(data, type)",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda count: None)
    monkeypatch.delenv("RANK", raising=False)
    return enter_empty_project(tmp_path, monkeypatch)


def apply(result):
    """Writes a result's change and returns it, after checking that a second `apply` would change nothing."""
    change = change_for(result, Path.cwd())
    files.write_together(change.files)
    assert not change_for(result, Path.cwd()).files
    return change


def loader_with(*arguments):
    """Runs train.py with these arguments, and returns the last loader that it builds."""
    return names_of("train.py", *arguments)["loader"]


@pytest.mark.parametrize("body", BY_CLASS.values(), ids=BY_CLASS)
def test_a_choice_of_class_needs_no_module(body):
    write_project(body)
    change = apply(result_for(FOUR))
    assert [path.name for path in change.files] == ["train.py"]
    assert loader_with().num_workers == 4
    assert loader_with().persistent_workers
    assert loader_with("--other").num_workers == 0


def test_the_test_of_the_class_is_four_lines_that_say_why():
    write_project(CHOICE + COUNTED)
    change = apply(result_for(TWO))
    assert Path("train.py").read_text().splitlines()[-5:] == [
        "# The dataset may also be a Fake, which was not checked.",
        'loader_kwargs = {"num_workers": args.workers}',
        "if type(data) is Rows:",
        '    loader_kwargs = {"num_workers": 2}',
        "loader = DataLoader(data, 4, **loader_kwargs)",
    ]
    assert change.remarks == (
        "train.py:14: The dataset may also be a Fake, which was not checked."
        " `args.workers` now sets the worker count only for unchecked data.",
    )
    assert loader_with("--other", "--workers", "3").num_workers == 3


@pytest.mark.parametrize("second", [TWO, NO_WORKERS], ids=["two", "none"])
@pytest.mark.parametrize("body", BY_CLASS.values(), ids=BY_CLASS)
def test_another_tuning_updates_the_test_of_the_class(body, second):
    write_project(body)
    apply(result_for(FOUR))
    apply(result_for(second))
    assert Path("train.py").read_text().count("was not checked") == 1
    assert loader_with().num_workers == second.num_workers
    assert not loader_with().persistent_workers
    assert loader_with("--other").num_workers == 0


@pytest.mark.parametrize("choice", [CHOICE, "data = Rows()\n"], ids=["by class", "plain"])
@pytest.mark.parametrize("count", ["num_workers=2 - args.workers", "**dict(num_workers=2 - args.workers)"])
def test_a_keyword_that_needs_workers_never_meets_a_count_of_zero(choice, count):
    write_project(f"{choice}loader = DataLoader(data, {count})")
    apply(result_for(TWO.but(persistent_workers=True)))
    assert loader_with("--workers", "2").persistent_workers


def test_the_imports_that_apply_adds_are_no_choice():
    Path("train.py").write_text(
        "import os\nfrom torch.utils.data import DataLoader\nloader = DataLoader([os.getpid()])\n"
    )
    apply(result_for(WITH_CODE))
    assert not result_for(TWO).workload.site.builds_others


def test_a_tuning_of_the_other_class_keeps_the_first_answer():
    write_project(CHOICE + COUNTED)
    apply(result_for(FOUR))
    edit("train.py", "args.other else", "not args.other else")
    apply(result_for(TWO))
    assert loader_with().num_workers == 2
    assert loader_with("--other").num_workers == 4


def test_an_answer_with_code_tests_the_class_in_its_module():
    write_project(BY_CLASS["a split"])
    apply(result_for(WITH_CODE))
    assert "makeup_of" not in Path("loader_settings.py").read_text()
    assert loader_with().num_workers == 4
    assert loader_with("--other").num_workers == 0


@pytest.mark.parametrize(
    "body", ["loader = DataLoader(Rows(), num_workers=2)", CHOICE + COUNTED, ANOTHER_TRANSFORM]
)
def test_no_keyword_is_written_that_has_its_default(body):
    write_project(body.replace("args.workers", "2"))
    change = apply(result_for(NO_WORKERS))
    written = b"".join(change.files.values())
    assert b"prefetch_factor" not in written
    assert b"multiprocessing_context" not in written
    assert loader_with().num_workers == 0


def test_a_default_is_written_where_a_partial_may_hide_another_value():
    write_project(
        "DataLoader = functools.partial(DataLoader, prefetch_factor=2)\n"
        "loader = DataLoader(Rows(), num_workers=2)"
    )
    apply(result_for(NO_WORKERS))
    assert loader_with().num_workers == 0


def test_the_full_guard_says_why_it_is_there():
    write_project(ANOTHER_TRANSFORM)
    change = apply(result_for(FOUR))
    reason = "Depending on `args.other`, the call may also load data that was not"
    assert reason in change.remarks[0]
    assert f"# {reason}" in Path("loader_settings.py").read_text()


def with_site(result, **fields):
    site = replace(result.workload.site, **fields)
    return replace(result, workload=result.workload.but(site=site))


def test_a_result_files_text_does_not_reach_the_reason():
    write_project(ANOTHER_TRANSFORM)
    result = with_site(result_for(FOUR), depends_on="x\nimport evil")
    assert "evil" not in with_whole_snippet(result).recommendation.snippet


def test_a_result_file_with_code_for_a_class_is_refused():
    write_project(CHOICE + COUNTED)
    result = with_site(result_for(FOUR), possible_classes=("Rows", "x\nimport evil"))
    with pytest.raises(LoadertuneError, match="damaged"):
        with_whole_snippet(result)


@pytest.fixture
def guarded_twice():
    """Applies the full guard to a call that then builds two loaders in each run."""
    write_project(ANOTHER_TRANSFORM)
    apply(result_for(FOUR))
    edit("train.py", "loader = loader_settings", "for _ in range(2): loader = loader_settings")


@pytest.mark.usefixtures("guarded_twice")
def test_the_full_guard_says_once_that_it_leaves_a_loader_alone(capsys):
    loader_with("--other")
    (line,) = capsys.readouterr().err.splitlines()
    assert "a loader of Rows keeps its own settings" in line
    assert "loadertune run" in line


@pytest.mark.usefixtures("guarded_twice")
def test_the_full_guard_is_silent_about_a_checked_loader(capsys):
    loader_with()
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures("guarded_twice")
def test_the_full_guard_is_silent_on_other_ranks(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    loader_with("--other")
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures("guarded_twice")
def test_the_full_guard_is_silent_in_a_worker(capsys, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "name", "Process-1")
    loader_with("--other")
    assert capsys.readouterr().err == ""


def test_a_wrapped_call_is_named_by_the_users_line():
    write_project(ANOTHER_TRANSFORM)
    apply(result_for(FOUR))
    last_line = len(Path("train.py").read_text().splitlines())
    assert result_for(TWO).workload.site.place == f"train.py:{last_line}"


@pytest.mark.parametrize("second", [TWO, NO_WORKERS, WITH_CODE], ids=["two", "none", "code"])
def test_another_tuning_replaces_a_wrapper_that_gave_only_keywords(second):
    write_project(ANOTHER_TRANSFORM)
    apply(result_for(FOUR))
    apply(result_for(second))
    assert "loader = loader_settings_2.tuned(DataLoader)(" in Path("train.py").read_text()
    assert loader_with().num_workers == second.num_workers
    assert loader_with("--other").num_workers == 0


def test_another_tuning_silences_a_guard_that_an_edit_had_switched_off(capsys):
    write_project(ANOTHER_TRANSFORM)
    apply(result_for(FOUR))
    edit("train.py", "else Noise()", "else None")
    apply(result_for(TWO))
    capsys.readouterr()
    assert loader_with().num_workers == 2
    assert capsys.readouterr().err == ""


def test_another_tuning_keeps_a_wrapper_that_adds_code():
    write_project(ANOTHER_TRANSFORM)
    apply(result_for(WITH_CODE))
    apply(result_for(TWO))
    assert loader_with().num_workers == 2
    assert loader_with().worker_init_fn is not None
    assert loader_with("--other").num_workers == 0
