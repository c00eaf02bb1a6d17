"""What the commands do without a file name. Recorded results stand in for the tunings."""

import shlex
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import FIXTURES, linux_only
from recorded_results import LINUX
from saved_tunings import OF_A_SCRIPT, recorded_result_for, save, save_script, write_project
from typer.testing import CliRunner

import loadertune
from loadertune.cli import app, printing, saved, tuning
from loadertune.cli.python_arguments import NamedScript, script_among
from loadertune.errors import LoadertuneError
from loadertune.history import hardware, store
from loadertune.target import Script

pytestmark = pytest.mark.usefixtures("project_folder")


@pytest.fixture(autouse=True)
def recorded_tunings(monkeypatch):
    """Make every tuning end at once, with a recorded result."""

    def recorded(options, *_):
        return recorded_result_for(options)

    monkeypatch.setattr(tuning, "_tune_here", recorded)
    monkeypatch.setattr(tuning, "_run_script", recorded)
    monkeypatch.setattr("loadertune.supervisor.start.tune_here", recorded)


@pytest.fixture
def trainings(monkeypatch):
    """Return a list to which `exec` adds Python's arguments, where it would start Python."""
    started = []
    monkeypatch.setattr("loadertune.answer.exec.command.train", lambda _, words, __: started.append(words))
    return started


@pytest.fixture
def unwritable_state(state_folder, monkeypatch, tmp_path):
    """Put a file where the state folder should be, which stops even root."""
    state_folder.touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def invoke(command):
    """Run a command line of loadertune's in this process, and let its errors through."""
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def error_of(command):
    """Return the message with which a command line fails."""
    with pytest.raises(LoadertuneError) as raised:
        invoke(command)
    return str(raised.value)


def unwrapped(text):
    return " ".join(text.split())


def test_show_prints_the_latest_tuning_and_says_which():
    invoke("run train.py")
    tuned = invoke("data:Photos --batch-size 8")
    shown = invoke("show")
    assert shown.stdout == tuned.stdout
    assert "Using the saved tuning from just now: loadertune data:Photos --batch-size 8\n" in shown.stderr


def test_the_age_of_a_tuning_is_given(monkeypatch):
    three_days_later = save_script().label.saved_at + 3.5 * 24 * 60 * 60
    monkeypatch.setattr(time, "time", lambda: three_days_later)
    assert "from 3 days ago: loadertune run train.py" in invoke("show").stderr


@pytest.mark.parametrize(("name", "expected"), [("./train.py", "train.py"), ("data:Photos", "Photos(3)")])
def test_show_takes_the_name_of_what_was_tuned(name, expected):
    save_script("train.py")
    save("data:Photos(3)")
    save_script("evaluate.py")
    assert expected in invoke(f"show {name}").stderr.splitlines()[0]


@pytest.mark.parametrize("command", ["show", "apply", "compare", "exec train.py", "apply train.py"])
def test_without_a_tuning_the_error_says_what_to_run(command):
    assert "\n  loadertune run train.py" in error_of(command)


def test_a_subfolder_is_told_where_the_tuning_was_made(monkeypatch, project_folder):
    save_script()
    monkeypatch.chdir(write_project(project_folder / "inner"))
    assert f"was made in {project_folder.resolve()}." in error_of("apply")


def test_another_machines_tuning_is_offered_only_by_its_file(monkeypatch):
    path = save_script().path
    other = replace(hardware.this_machine(), cores=999)
    monkeypatch.setattr(hardware, "this_machine", lambda: other)
    assert f"other hardware. To use it all the same, name its file: {path}" in error_of("apply")


def test_an_interrupted_tuning_is_saved(monkeypatch):
    monkeypatch.setattr(tuning, "_tune_here", lambda *_: replace(LINUX, interrupted=True))
    assert invoke("data:Photos").exit_code == 130
    assert "Using the interrupted tuning" in invoke("show").stderr


def test_a_tuning_from_python_is_saved():
    loadertune.tune("data:Photos", batch_size=8)
    assert "loadertune data:Photos --batch-size 8" in invoke("show").stderr


def test_an_unwritable_state_folder_costs_one_line_and_not_the_answer(unwritable_state):
    done = invoke("data:Photos")
    assert done.exit_code == 0
    assert done.stdout == LINUX.recommendation.snippet
    assert done.stderr.count("Set LOADERTUNE_STATE") == 1


def test_an_unwritable_state_folder_leaves_exec_a_file(unwritable_state, tmp_path):
    done = invoke("run train.py")
    (result_file,) = tmp_path.glob("loadertune-*/result.json")
    assert str(result_file) in done.stderr


def test_an_unwritable_state_folder_does_not_fail_a_tuning_from_python(unwritable_state):
    assert loadertune.tune("data:Photos").recommendation == LINUX.recommendation


def test_exec_never_gives_a_script_anothers_answer():
    save_script("evaluate.py")
    assert "no saved tuning of train.py" in error_of("exec train.py")


@pytest.mark.parametrize("command", ["exec train.py", "apply"])
def test_a_tuning_like_macos_is_not_used_for_training(command):
    save_script(like="macos")
    assert "--like macos is not an answer for this machine" in error_of(command)


def test_the_exec_command_has_the_scripts_arguments_but_no_secret():
    for command in ("run train.py --lr 0.1 --token hunter2hunter2", "show"):
        said = invoke(command).stderr
        assert "loadertune exec train.py --lr 0.1 --token ..." in said
        assert "hunter2" not in said


def test_a_tuning_like_macos_does_not_offer_exec():
    assert "loadertune exec" not in invoke("run --like macos train.py").stderr


def test_apply_does_not_take_a_datasets_tuning():
    save("data:Photos")
    assert "was tuned as a dataset" in error_of("apply")


def test_exec_prefers_the_tuning_with_the_same_arguments():
    of_small = save_script("train.py", "--size", "32")
    save_script("train.py", "--size", "512")
    assert saved.for_exec(["train.py", "--size", "32"]) == of_small.path


def test_exec_with_new_arguments_uses_the_newest_tuning_and_says_so(capsys):
    save_script("train.py", "--size", "32")
    newest = save_script("train.py", "--size", "512")
    assert saved.for_exec(["train.py", "--size", "64"]) == newest.path
    assert "had other arguments" in capsys.readouterr().err


def test_an_interrupted_tuning_does_not_displace_a_finished_one():
    finished = save_script()
    interrupted = save_script(interrupted=True)
    assert saved.for_exec(["train.py"]) == finished.path
    assert saved.for_apply(None) == finished.path
    assert saved.file_for_next_steps(interrupted) == str(interrupted.path)


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_finds_the_tuning_for_its_count_and_only_the_first_says_so(monkeypatch, capsys, rank):
    of_two_ranks = save_script(ranks=2)
    save_script()
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "", "MASTER_PORT": 0}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert saved.for_exec(["train.py"]) == of_two_ranks.path
    assert ("Using" in capsys.readouterr().err) == (rank == 0)


@pytest.mark.parametrize(
    ("typed", "for_python"),
    [
        ("train.py --config a.json --debug", "train.py --config a.json --debug"),
        ("-m train -m", "-m train -m"),
        ("-- -u train.py", "-u train.py"),
        ("result.json evaluate.py -x", "evaluate.py -x"),
        ("result.json -- -m evaluate", "-m evaluate"),
        ("no_suffix evaluate.py", "evaluate.py"),
    ],
)
def test_exec_passes_its_words_on_to_python(trainings, typed, for_python):
    save_script()
    for name in ("result.json", "no_suffix"):
        Path(name).write_bytes((FIXTURES / "result-1-script.json").read_bytes())
    invoke(f"exec {typed}")
    assert trainings == [for_python.split()]


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [("result.json", "Name the script"), ("-- -c pass", "Name the script"), ("trian.py", "There is no file")],
)
def test_exec_without_a_script_says_so(typed, complaint):
    assert complaint in error_of(f"exec {typed}")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-X dev -u train.py -m", NamedScript("train.py", False, ("-m",))),
        ("-m tools.convert train.py", NamedScript("tools.convert", True, ("train.py",))),
        (
            "-m torch.distributed.run --nnodes 1 train.py a.py",
            NamedScript("train.py", False, ("a.py",), True),
        ),
        ("-m torch.distributed.run -m my.train", NamedScript("my.train", True, (), True)),
    ],
)
def test_the_script_is_found_among_pythons_arguments(words, expected):
    assert script_among(words.split()) == expected


def test_apply_takes_the_latest_script_and_names_the_other(capsys):
    of_train = save_script("train.py")
    of_evaluate = save_script("evaluate.py")
    save("data:Photos")
    assert saved.for_apply(None) == of_evaluate.path
    assert "loadertune apply train.py" in capsys.readouterr().err
    assert saved.for_apply("train.py") == of_train.path


def test_the_commands_on_a_screen_name_a_file_only_if_they_would_find_another():
    assert "results" not in invoke("run train.py").stderr
    (older,) = store.tunings_here()
    save_script("evaluate.py")
    assert str(older.path) in invoke("show train.py").stderr


@pytest.mark.parametrize("order", [("", "--like macos"), ("--like macos --budget 9s", "")])
def test_compare_finds_the_twin(order):
    for options in order:
        invoke(f"data:Photos {options}")
    done = invoke("compare")
    assert done.stderr.count("Using the saved tuning") == 2
    assert "emulated macOS" in done.stderr
    assert "loader_kwargs" in done.stdout


@linux_only
@pytest.mark.parametrize(
    ("tuned", "missing"),
    [
        ("'data:Photos(3)' --no-shuffle --contexts fork", "'data:Photos(3)' --no-shuffle --like macos"),
        ("data:Photos --like macos --batch-size 8", "data:Photos --batch-size 8"),
        ("run --epochs 10 -m train --name 'a b'", "run --epochs 10 --like macos -m train --name 'a b'"),
        ("run --deadline 10min train.py -j 2", "run --deadline 600s --like macos train.py -j 2"),
    ],
)
def test_compare_prints_the_command_that_makes_the_missing_twin(tuned, missing):
    invoke(tuned)
    assert error_of("compare").endswith(f"\n  loadertune {missing}")
    invoke(missing)
    assert invoke("compare").exit_code == 0


@linux_only
def test_the_missing_twin_of_several_ranks_is_made_with_torchrun():
    save(Script("train.py"), ranks=4)
    assert "torchrun --nproc-per-node 4 -m loadertune run --like macos train.py" in error_of("compare")


@pytest.mark.parametrize("other", ["data:Photos('val')", "data:Photos('train') --batch-size 8"])
def test_another_workload_is_no_twin(other):
    invoke(other.replace("'", r"\'"))
    invoke("\"data:Photos('train')\" --like macos")
    assert "has not been tuned without --like" in error_of("compare")


def test_compare_says_if_the_code_changed_between_the_twins():
    invoke("data:Photos")
    with open("data.py", "a") as file:
        file.write("a_new_transform = True\n")
    invoke("data:Photos --like macos")
    assert "The code was edited" in invoke("compare").stderr


@linux_only
def test_the_hint_at_compare_follows_a_projects_first_tuning_and_a_completed_pair():
    assert "loadertune compare" in unwrapped(invoke("data:Photos").stderr)
    assert "loadertune compare" not in unwrapped(invoke("data:Photos").stderr)
    assert "loadertune compare" in unwrapped(invoke("data:Photos --like macos").stderr)


def answer_printed_for(result, capsys, monkeypatch, is_a_terminal):
    """Return what a result's answer puts on standard output."""
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_a_terminal)
    printing.print_answer(result)
    return capsys.readouterr().out


@pytest.mark.parametrize("is_a_terminal", [True, False])
def test_settings_to_keep_are_printed_only_to_a_pipe(capsys, monkeypatch, is_a_terminal):
    kept = replace(LINUX, recommendation=LINUX.baseline)
    printed = answer_printed_for(kept, capsys, monkeypatch, is_a_terminal)
    assert ("loader_kwargs" in printed) != is_a_terminal


@pytest.mark.parametrize("is_a_terminal", [True, False])
def test_a_scripts_long_snippet_is_printed_only_to_a_pipe(capsys, monkeypatch, tmp_path, is_a_terminal):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    long_answer = replace(OF_A_SCRIPT.recommendation, snippet="loader_kwargs = {}\n" * 50)
    result = replace(OF_A_SCRIPT, recommendation=long_answer)
    printed = answer_printed_for(result, capsys, monkeypatch, is_a_terminal)
    assert ("loader_kwargs" in printed) != is_a_terminal
