"""Tests the verdict and the short screen, using recorded results."""

import io
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import FIXTURES
from rich.console import Console
from script_results import FOUR, result_for

from loadertune.report import files, limit, next_steps, wording
from loadertune.report.screen import print_result
from loadertune.report.verdict import verdict_of
from loadertune.results import Ban, Finding, Gain, Settings, Shortcut

LINUX = files.load(FIXTURES / "result-1.json")
MAC = files.load(FIXTURES / "result-1-like-macos.json")
KEPT = replace(LINUX, recommendation=LINUX.baseline, gain=None)
WRONG = Finding("repeated-randomness", "Workers draw alike.", "problem", bans=(Ban(min_workers=2),))
CORRECTED = replace(
    LINUX, baseline=LINUX.recommendation, recommendation=LINUX.baseline, gain=None, findings=(WRONG,)
)
ENDED = Finding("budget-ended", "The budget ended before the search did. --budget 90s may find better.")
UNGUARDED = Finding("no-main-guard", "Add a guard.", bans=(Ban(contexts=("spawn", "forkserver")),))
# Each case is a result, the kind of its verdict, and a phrase that the verdict must contain.
VERDICTS = {
    "faster": (LINUX, "Faster", "for 3 epochs"),
    "faster, budget ended": (replace(LINUX, findings=(ENDED,)), "Faster", ""),
    "faster, projected": (
        replace(LINUX, findings=(Finding("gain-projected", "It needs more steps."),)),
        "Faster",
        "more steps",
    ),
    "kept": (KEPT, "Already as good as it gets", "keep PyTorch's defaults"),
    "kept, budget ended": (replace(KEPT, findings=(ENDED,)), "Not settled", "--budget 90s"),
    "kept, projected": (
        replace(KEPT, findings=(Finding("gain-projected", "It needs more steps."),)),
        "Not settled",
        "more steps",
    ),
    "kept, without a main guard": (
        replace(KEPT, machine=MAC.machine, findings=(UNGUARDED,)),
        "Not settled",
        "Add a guard.",
    ),
    "interrupted": (replace(LINUX, interrupted=True), "Not settled", "Run it to its end"),
    "outside the limits": (
        replace(LINUX, gain=None, options=("--max-workers", "2")),
        "Not settled",
        "drop --max-workers.",
    ),
    "never timed": (replace(LINUX, gain=None), "Not settled", "were not timed"),
    "held back": (
        replace(KEPT, findings=(replace(WRONG, speedup_if_fixed=3.0),)),
        "Held back",
        "Fix repeated-randomness",
    ),
    "corrected": (CORRECTED, "Slower but correct", "repeated-randomness"),
    "corrected, faster": (
        replace(LINUX, findings=(replace(WRONG, bans=(Ban(0, 0),)),)),
        "Faster",
        "and correct",
    ),
    "corrected, never timed": (
        replace(CORRECTED, estimates=tuple(replace(each, predicted=True) for each in LINUX.estimates)),
        "Slower but correct",
        "(predicted)",
    ),
    "validation faster": (replace(KEPT, other_loaders=(LINUX,)), "Faster", "in the validation loader"),
    "validation wrong": (replace(KEPT, other_loaders=(CORRECTED,)), "Slower but correct", "validation"),
    "only validation surely gains": (
        replace(LINUX, gain=Gain(1, 0.9, 1.1, 3, True), other_loaders=(LINUX,)),
        "Faster",
        "in the validation loader",
    ),
}


def screen(result, width=80, **more):
    """Return the result's terminal report at this width. `more` goes to `print_result`."""
    console = Console(file=io.StringIO(), width=width)
    print_result(console, result, **more)
    return console.file.getvalue()


def words(result, **more):
    """Return the result's terminal report on one line, so that a phrase is found wherever it wraps."""
    return " ".join(screen(result, **more).split())


@pytest.mark.parametrize(("result", "kind", "phrase"), VERDICTS.values(), ids=VERDICTS)
def test_the_screen_leads_with_the_verdict(result, kind, phrase):
    assert verdict_of(result).kind == kind
    assert phrase in verdict_of(result).text
    assert words(result).startswith(f"{kind}: ")
    assert len(screen(result).splitlines()) <= 20


@pytest.mark.parametrize("details", [False, True])
@pytest.mark.parametrize("width", [40, 80])
def test_the_screen_fits_the_terminal_and_keeps_its_settings_column(width, details):
    text = screen(replace(MAC, findings=()), width, details=details)
    assert max(map(len, text.splitlines())) <= width
    for part in ("Settings", "workers", "--epochs", "--step-time", "emulated"):
        assert part in text


def test_only_details_show_the_profile_the_files_the_method_and_start_costs():
    limit = Finding("limited-by-cpu", "CPU is the limit.", details="Most time: imread.")
    result = replace(LINUX, findings=(limit, Finding("files-kept", "Discarded a.pt.")))
    for part in ("imread", "Discarded", "trials in", "One worker's start"):
        assert part not in words(result)
        assert part in words(result, details=True)
    assert all(row.settings.num_workers != 1 for row in wording.worth_comparing(LINUX))


@pytest.mark.parametrize("like", [None, "macos", "windows"])
@pytest.mark.parametrize("code", ["no-main-guard", "defined-in-main"])
@pytest.mark.parametrize("result", [KEPT, LINUX], ids=["kept", "faster"])
def test_what_rules_spawn_out_is_said_once_where_there_is_no_fork(result, code, like):
    result = replace(
        result, machine=replace(result.machine, like=like), findings=(replace(UNGUARDED, code=code),)
    )
    expected_count = 1 if like else 0
    assert words(result).count("Add a guard.") == expected_count


def test_passed_never_stands_beside_a_fault():
    assert "Data check passed" in words(LINUX)
    for fault in (WRONG, replace(WRONG, bans=())):
        assert "passed" not in words(replace(LINUX, findings=(fault,)), details=True)


@pytest.mark.parametrize(
    ("got", "said"),
    [
        (FOUR, "Give the script `-j 4`. That is the whole answer."),
        (Settings(4, "spawn"), "`-j 4` alone gives about 2.0×; persistent_workers needs exec or an edit."),
    ],
)
def test_a_scripts_screen_says_what_to_do(got, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import torch\nloader = torch.utils.data.DataLoader([1])\n")
    result = replace(result_for(FOUR), shortcut=Shortcut(("-j", "4"), got, 4.5))
    result = replace(result, workload=replace(result.workload, target="train.py ..."))
    text = words(result, saved="r.json")
    assert said in text
    assert "loadertune exec r.json train.py ARGS" in text
    offers_apply = "loadertune apply r.json --write" in text
    flags_give_the_whole_answer = got == FOUR
    assert offers_apply != flags_give_the_whole_answer


@pytest.fixture
def of_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import torch\nloader = torch.utils.data.DataLoader([1])\n")
    return result_for(FOUR)


def test_suggestions_to_tune_again_do_not_compete_with_exec(of_a_script):
    result = replace(of_a_script, findings=(ENDED, Finding("try-a-wrapper", "Try --wrap.")))
    for suggestion in ("--budget 90s", "--wrap"):
        assert suggestion not in words(result)
        assert suggestion in words(result, details=True)


def test_keywords_are_shown_as_code_only_where_the_snippet_is_too_long_to_print(of_a_script):
    def with_snippet(lines):
        return replace(
            of_a_script, recommendation=replace(of_a_script.recommendation, snippet="x = 1\n" * lines)
        )

    assert "train.py:2 gets num_workers=4" in words(with_snippet(200))
    assert next_steps.keywords_as_code(with_snippet(5)) == []


@pytest.mark.parametrize(("busy_cpus", "is_said"), [(0.0, False), (8.0, True)])
def test_the_cost_of_loading_says_when_it_counts_slowed_steps(of_a_script, busy_cpus, is_said):
    workload = of_a_script.workload.but(step_seconds=1e-4, step_cores=1.0)
    machine = replace(of_a_script.machine, cpus=8.0, busy_cpus=busy_cpus)
    text = limit.limit_of(replace(of_a_script, workload=workload, machine=machine))
    assert text.startswith("Loading costs")
    assert ("`watch` does not" in text) is is_said


def test_the_training_loader_is_called_so():
    assert "The training loader stays as it is." in words(replace(KEPT, other_loaders=(LINUX,)))


@pytest.mark.parametrize(
    ("cpus", "limited_by", "is_said"),
    [(2.0, "the machine", True), (512.0, "the machine", False), (2.0, "the cgroup's CPU quota", False)],
)
def test_torchs_warning_of_too_many_workers_is_foretold(cpus, limited_by, is_said):
    machine = replace(LINUX.machine, cpus=cpus, cpus_limited_by=limited_by)
    assert ("on 2 cores, but that count was timed here." in words(replace(LINUX, machine=machine))) is is_said


def test_a_remedy_in_the_table_is_explained():
    rival = replace(LINUX.estimates[0], settings=Settings(remedies=("kept-memory",)), real_steps=True)
    assert "kept-memory keeps freed memory" in words(replace(LINUX, estimates=(rival,)), details=True)


def test_a_huge_file_gives_a_bounded_screen():
    many = tuple(replace(LINUX.estimates[0], settings=Settings(n, "fork")) for n in range(2, 20_002))
    result = replace(LINUX, estimates=many, workload=replace(LINUX.workload, target="x" * 10_000_000))
    assert len(screen(result, details=True)) < 100_000
