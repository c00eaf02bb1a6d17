"""A remedy that has run only on Linux reaches no other platform, by any route."""

import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from edited_scripts import enter_empty_project
from recorded_results import LINUX, MAC
from remedy_examples import LARGE
from script_results import result_for

from loadertune.answer.apply.change import change_for
from loadertune.answer.calls import answers_for_the_script
from loadertune.answer.exec.command import plan_for
from loadertune.remedies import REMEDIES, by_value, printed_handover, usable
from loadertune.remedies.by_value.printed import BLOCK_BYTES
from loadertune.report.portable import portable_snippet
from loadertune.results import Settings

CLASSES = {"by-value": "SmallTensorPacker", "reused-buffers": "BufferPool"}
each_remedy = pytest.mark.parametrize("name", CLASSES)
elsewhere = pytest.mark.parametrize("platform", ["darwin", "win32"])


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Moves into an empty project, and writes a train.py with one loader."""
    enter_empty_project(tmp_path, monkeypatch)
    Path("train.py").write_text("from torch.utils.data import DataLoader\nloader = DataLoader(range(8), 8)\n")


@each_remedy
@elsewhere
def test_a_linux_only_remedy_is_not_offered_elsewhere(name, platform):
    assert usable(name, Settings(2, "spawn"), LARGE, "linux")
    assert not usable(name, Settings(2, "spawn"), LARGE, platform)


@each_remedy
def test_a_remedy_and_its_printed_code_name_the_same_platforms(name):
    assert REMEDIES[name].tested_platforms == printed_handover.TESTED_PLATFORMS


def test_the_memory_model_knows_the_size_of_a_block():
    assert by_value.BLOCK_BYTES == BLOCK_BYTES


@each_remedy
@pytest.mark.parametrize(("platform", "is_carried"), [("linux", True), ("darwin", False), ("win32", False)])
def test_exec_and_apply_use_a_linux_only_remedy_only_there(name, platform, is_carried, script, monkeypatch):
    result = result_for(Settings(2, "spawn", remedies=(name,)))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        plan = plan_for(answers_for_the_script(result))
        change = change_for(result, Path.cwd())
    assert (CLASSES[name] in plan.module) == is_carried
    assert (CLASSES[name].encode() in change.diff()) == is_carried
    assert (name in change.left_out) != is_carried


@each_remedy
def test_compare_keeps_a_linux_only_remedy_in_the_branch_for_linux(name):
    settings = Settings(2, "spawn", remedies=(name,))
    snippet = portable_snippet({"linux": (settings, LINUX), "darwin": (settings, MAC)})
    for_linux, for_a_mac = snippet.split('elif sys.platform == "darwin"')
    assert CLASSES[name] in for_linux
    assert CLASSES[name] not in for_a_mac


@pytest.mark.parametrize(
    ("platform", "has_mps", "tested", "is_on"),
    [
        ("linux", False, ("linux",), True),
        ("linux", True, ("linux",), False),
        ("darwin", False, ("linux",), False),
        ("win32", False, ("linux",), False),
        ("darwin", True, ("linux", "darwin"), True),
    ],
)
def test_the_printed_code_patches_nothing_where_it_is_untested(platform, has_mps, tested, is_on, monkeypatch):
    registered = []
    monkeypatch.setattr(ForkingPickler, "register", lambda *arguments: registered.append(arguments))
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", torch.UntypedStorage._new_shared)
    monkeypatch.setattr(printed_handover, "collate_allocates_as_expected", lambda: True)
    monkeypatch.setattr(printed_handover, "TESTED_PLATFORMS", tested)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    handover = printed_handover.Handover()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        handover.install()
    assert bool(registered) == is_on
    assert (torch.UntypedStorage._new_shared == handover.on_allocate) == is_on
