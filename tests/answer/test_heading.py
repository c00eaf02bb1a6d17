"""The comment at the top of an answer says where it came from, and can be nothing but a comment."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
from edited_scripts import ANSWERS, CALLS, enter_empty_project, write
from helpers import FIXTURES
from recorded_results import LINUX, MAC, compared, recommending
from script_results import result_for

from loadertune.answer.apply.change import change_for
from loadertune.answer.heading import heading_of
from loadertune.answer.set_up import WIDTH
from loadertune.report import files

SCRIPT = files.load(FIXTURES / "result-1-script.json")


def text_of(result):
    """Returns the heading with its wrapped lines joined."""
    return heading_of(result).replace("\n#   ", " ")


def of_target(target, result=LINUX):
    return replace(result, workload=result.workload.but(target=target))


def test_it_has_the_versions_the_machine_the_ranks_the_command_and_the_gain():
    result = replace(LINUX, options=("--batch-size", "64"), gain=replace(LINUX.gain, ratio=3.24))
    result = replace(result, version="1.2.3")
    assert heading_of(result).splitlines() == [
        f"# Tuned by loadertune 1.2.3, with torch {LINUX.machine.torch} and Python {LINUX.machine.python}.",
        "# Machine: Linux x86_64, 2 cores, 24 GB, no GPU used; 1 rank.",
        "# Command: loadertune workloads:Remote --batch-size 64",
        "# Speed: 3.2x that of PyTorch's defaults, measured.",
        "",
    ]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("result-*.json")), ids=lambda path: path.name)
def test_every_released_result_has_one_without_the_names_of_its_hosts(path):
    result = files.load(path)
    heading = heading_of(result)
    assert f"{result.workload.ranks} rank" in text_of(result)
    assert not any(node.name in heading for node in result.nodes)


def test_an_emulation_is_named():
    assert "Linux x86_64 emulating macOS" in text_of(MAC)


def test_a_scripts_command_has_our_options_before_it_and_hides_its_own():
    result = replace(of_target("pkg.train ...", SCRIPT), options=("--epochs", "3", "-m"))
    assert "# Command: loadertune run --epochs 3 -m pkg.train ...\n" in text_of(result)


def test_a_live_object_is_named_in_a_call():
    assert "# Command: loadertune.tune(DataLoader)\n" in text_of(of_target("DataLoader"))


@pytest.mark.parametrize("side", ["baseline", "recommendation"])
def test_a_gain_with_a_predicted_side_is_not_called_measured(side):
    settings = getattr(LINUX, side).settings
    estimates = [replace(estimate, predicted=estimate.settings == settings) for estimate in LINUX.estimates]
    text = text_of(replace(LINUX, estimates=tuple(estimates)))
    assert "predicted" in text
    assert "measured" not in text


@pytest.mark.parametrize(("real_steps", "basis"), [(True, "measured on the"), (False, "projected")])
def test_a_scripts_gain_is_measured_only_on_its_own_steps(real_steps, basis):
    gain = replace(SCRIPT.gain, real_steps=real_steps)
    assert basis in text_of(replace(SCRIPT, gain=gain, whole_run=None))


def test_kept_settings_claim_no_gain():
    assert "# Speed: unchanged" in text_of(recommending(LINUX, LINUX.baseline.settings))


@pytest.mark.parametrize(
    "path",
    ["/home/ada/x.py", "C:\\Users\\ada\\x.py", "../../ada/x.py", "/mnt/ada lovelace/x.py", "~ada/x.py"],
)
def test_no_folder_outside_the_project_is_named(path):
    options = ("--collate-fn", f"{path}:pad", "--cache-dir", path.removesuffix("x.py"))
    text = text_of(replace(of_target(f"{path}:Rows(8 / 2)"), options=options))
    assert "ada" not in text
    assert "x.py:Rows(8 / 2)" in text
    assert "ada" not in text_of(of_target(f"{path} ...", SCRIPT))


@pytest.mark.parametrize(
    "text",
    ["\nboom()", "\rboom()", "\x0c\x00\u2028\udc80", "coding: utf-16", "encoding=None", "é" * 40],
    ids=ascii,
)
def test_any_text_stays_a_comment(text):
    machine = replace(LINUX.machine, torch=text, processor=text)
    result = replace(of_target(f"data:{text}"), version=text, machine=machine, options=("--device", text))
    heading = heading_of(result)
    assert ast.parse(heading.encode("ascii")).body == []
    assert max(len(line) for line in heading.splitlines()) <= WIDTH


def test_it_heads_the_snippet_of_a_result():
    assert LINUX.recommendation.snippet.startswith(heading_of(LINUX))


def test_the_snippet_of_compare_names_each_platforms_tuning():
    snippet = compared(linux=LINUX, mac=MAC).snippet
    assert snippet.startswith(heading_of(LINUX).rstrip())
    assert heading_of(MAC) in snippet


def test_it_heads_the_module_that_apply_writes(tmp_path, monkeypatch):
    folder = enter_empty_project(tmp_path, monkeypatch)
    write(CALLS["bare"])
    result = result_for(ANSWERS["code"])
    files.write_together(change_for(result, folder).files)
    assert Path("loader_settings.py").read_text().startswith(heading_of(result))
    assert not change_for(replace(result, version="another"), folder).files
