"""What `exec` says about a result from another machine."""

from dataclasses import replace
from pathlib import Path

import pytest
from script_results import result_for

from loadertune.answer.calls import answers_of
from loadertune.answer.exec import command
from loadertune.results import Node, Settings


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(
        "from torch.utils.data import DataLoader\nloader = DataLoader(range(64), 8)\n"
    )


def warnings_for(result):
    return list(command.warnings_about(result, answers_of(result)))


def test_a_result_from_this_machine_gets_no_warning():
    assert warnings_for(result_for(Settings(2, "fork"))) == []


def test_another_machine_is_named_and_what_is_unsafe_here_is_left_out(monkeypatch):
    result = result_for(Settings(2, "fork"))
    other_machine = replace(result.machine, platform="freebsd", cpus=999)
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: ["spawn"])

    about_the_machine, about_the_answer = warnings_for(replace(result, machine=other_machine))

    assert "not freebsd" in about_the_machine
    assert "not 999" in about_the_machine
    assert "fork is not safe here" in about_the_answer


def result_from_a_node_four_times_as_large():
    """Returns a result for four ranks, each of which had as many cores and as much memory as we have."""
    result = result_for(Settings())
    here = result.machine
    node = replace(here, cpus=4 * here.cpus, memory_total=4 * here.memory_total)
    return replace(result, machine=node, nodes=(Node("node0", (0, 1, 2, 3), node),))


def test_a_slurm_task_with_its_share_of_the_node_is_no_other_machine(monkeypatch):
    result = result_from_a_node_four_times_as_large()
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert warnings_for(result) == []


def test_outside_slurm_a_share_of_the_node_is_another_machine():
    assert len(warnings_for(result_from_a_node_four_times_as_large())) == 1
