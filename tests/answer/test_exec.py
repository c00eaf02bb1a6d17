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


def test_another_machine_is_named_and_what_is_unsafe_here_is_left_out(monkeypatch):
    result = result_for(Settings(2, "fork"))
    assert list(command.warnings_about(result, answers_of(result))) == []
    result = replace(result, machine=replace(result.machine, platform="freebsd", cpus=999))
    monkeypatch.setattr("multiprocessing.get_all_start_methods", lambda: ["spawn"])
    machine, unsafe = command.warnings_about(result, answers_of(result))
    assert ("not freebsd" in machine, "not 999" in machine, "fork is not safe here" in unsafe) == (
        True,
        True,
        True,
    )


@pytest.mark.parametrize("is_a_task", [True, False])
def test_a_slurm_task_with_its_share_of_the_node_is_no_other_machine(is_a_task, monkeypatch):
    result = result_for(Settings())
    task = result.machine
    node = replace(task, cpus=4 * task.cpus, memory_total=4 * task.memory_total)
    result = replace(result, machine=node, nodes=(Node("node0", (0, 1, 2, 3), node),))
    monkeypatch.setenv("SLURM_PROCID" if is_a_task else "OTHER", "0")
    assert len(list(command.warnings_about(result, answers_of(result)))) == (not is_a_task)
