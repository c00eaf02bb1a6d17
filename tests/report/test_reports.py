"""Tests the screen, comparisons and the page, using recorded results."""

import importlib
import io
import sys
from dataclasses import replace

import pytest
from recorded_results import LINUX, MAC, NASTY, compared, nasty, recommending
from rich.console import Console

from loadertune.privacy import arguments_hash, public_name
from loadertune.remedies import REMEDIES
from loadertune.report import layout
from loadertune.report.markdown import render as as_markdown
from loadertune.report.screen import print_comparison, print_result
from loadertune.results import Ban, Finding, Settings
from loadertune.target import parse_target


def screen(show, thing):
    """Return what a printing function writes to a terminal of 80 columns."""
    console = Console(file=io.StringIO(), width=80)
    show(console, thing)
    return console.file.getvalue()


def kwargs_on(platform, snippet, monkeypatch):
    """Run a snippet as if `sys.platform` were `platform`, and return its plain DataLoader keywords."""
    importlib.import_module("torch")  # It could not be imported under a false platform.
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr("multiprocessing.set_forkserver_preload", lambda modules: None, raising=False)
        pasted = {}
        exec(snippet, pasted)
    return {key: value for key, value in pasted["loader_kwargs"].items() if key != "worker_init_fn"}


def test_one_snippet_picks_by_platform_and_falls_back_to_no_workers(monkeypatch):
    snippet = compared(linux=LINUX, mac=MAC).snippet
    # The saved files have `pin_memory`, which the snippet leaves out because it was not measured.
    unpinned = {"pin_memory": False}
    assert kwargs_on("linux", snippet, monkeypatch) | unpinned == LINUX.recommendation.kwargs
    assert kwargs_on("darwin", snippet, monkeypatch) | unpinned == MAC.recommendation.kwargs
    assert "pin_memory" not in snippet
    assert kwargs_on("win32", snippet, monkeypatch) == {"num_workers": 0}
    assert "file_system" not in snippet


def test_pinning_that_one_platform_replaces_is_given_back_on_another(monkeypatch):
    with_a_gpu = replace(LINUX, machine=replace(LINUX.machine, accelerator="cuda"))
    pinning = replace(MAC, workload=MAC.workload.but(pins_untimed=True))
    snippet = compared(linux=with_a_gpu, mac=pinning).snippet
    assert kwargs_on("linux", snippet, monkeypatch)["pin_memory"] is False
    assert kwargs_on("darwin", snippet, monkeypatch)["pin_memory"] is True


def test_a_comparison_explains_the_gap_and_tries_each_answer_on_the_other_machine():
    comparison = compared(linux=LINUX, mac=MAC)
    assert comparison.warnings == []
    assert "torch_shm_manager" in " ".join(comparison.explanation)
    assert "7.0 s more, with 4 workers against 32" in " ".join(comparison.explanation)
    assert dict(comparison.rows)["Run with linux's best"][1] == "unsafe: fork on macOS"
    assert dict(comparison.rows)["Run with mac's best"][0] == "not measured"


def test_two_machines_of_one_platform_get_settings_that_neither_rules_out(monkeypatch):
    unsharded = Finding("duplicated-samples", "", "problem", bans=(Ban(min_workers=2),))
    comparison = compared(before=LINUX, after=recommending(LINUX, Settings(1, "fork"), findings=(unsharded,)))
    assert kwargs_on("linux", comparison.snippet, monkeypatch)["num_workers"] == 1
    assert "cannot tell before from after" in comparison.explanation[-1]


def test_each_platforms_default_and_best_are_rows_even_if_unmeasured():
    rows = dict(compared(linux=LINUX, mac=replace(MAC, estimates=())).rows)
    assert rows["1 spawn worker"][1] == "not measured (default)"
    assert rows["Default settings"][1] == str(MAC.baseline.settings)
    assert rows["Best settings"][1] == str(MAC.recommendation.settings)


@pytest.mark.parametrize("name", REMEDIES)
def test_a_remedy_that_is_printed_is_explained(name):
    settings = Settings(2, "forkserver", remedies=(name,))
    explanation = compared(a=recommending(LINUX, settings), b=MAC).explanation
    assert f"The remedy {name} {REMEDIES[name].does}." in explanation


def test_two_runs_on_one_machine_do_not_blame_its_hardware():
    slower = tuple(replace(each, batch_seconds=2 * each.batch_seconds) for each in LINUX.estimates)
    said = " ".join(compared(a=LINUX, b=replace(LINUX, estimates=slower)).explanation)
    assert "one machine" in said
    assert "processor" not in said


def test_busy_machines_get_one_warning_and_their_times_are_not_compared():
    linux, mac = [replace(each, machine=replace(each.machine, busy_cpus=1.5)) for each in (LINUX, MAC)]
    comparison = compared(linux=linux, mac=mac)
    (warning,) = comparison.warnings
    assert "do not compare" in warning
    assert "as long as" not in " ".join(comparison.explanation)
    assert "You can paste the snippet now" in screen(print_comparison, comparison)


def test_an_interrupted_tuning_is_to_be_finished_before_pasting():
    assert "before you paste" in compared(a=LINUX, b=replace(MAC, interrupted=True)).advice


def test_a_slow_shutdown_that_the_snippet_avoids_is_said_to_be_avoided():
    assert "The snippet already avoids this wait." in " ".join(compared(linux=LINUX, mac=MAC).explanation)


def test_no_cell_of_a_comparison_is_blank():
    for name, cells in compared(linux=LINUX, mac=MAC).rows:
        assert all(cells), name


def test_a_comparison_warns_when_workloads_differ():
    (warning,) = compared(a=LINUX, b=replace(LINUX, workload=replace(LINUX.workload, batch_size=8))).warnings
    assert "--batch-size (32 against 8)" in warning


def test_a_comparison_warns_when_only_a_hidden_argument_differs():
    def result_on(split):
        target = parse_target(f"data:Photos({split!r})")
        workload = replace(LINUX.workload, target=public_name(target), arguments_hash=arguments_hash(target))
        return replace(LINUX, workload=workload)

    assert compared(a=result_on("train"), b=result_on("train")).warnings == []
    assert "arguments" in compared(a=result_on("train"), b=result_on("val")).warnings[0]


def test_names_stay_text_in_the_terminal_and_in_markdown():
    comparison = compared(linux=LINUX, **{NASTY: nasty()})
    for text in (screen(print_result, nasty()), screen(print_comparison, comparison)):
        assert "[red]" in text
        assert "\x1b" not in text
    markdown = as_markdown(layout.comparison_for_a_bug_report(comparison))
    assert "<img" not in markdown.replace("\\<", "")
    table_lines = [line for line in markdown.splitlines() if line.startswith("|")]
    unescaped_bars = {line.replace("\\|", "").count("|") for line in table_lines}
    assert unescaped_bars == {4}  # Every row has just the three columns.
