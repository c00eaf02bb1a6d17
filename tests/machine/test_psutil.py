"""psutil as it fails on macOS, and as its version 8 names things."""

import os
from types import SimpleNamespace

import psutil
import pytest
from helpers import linux_only

from loadertune.machine import processes, resources
from loadertune.script.files import undoing


def raising(error):
    """Returns a function that raises this error, whatever its arguments."""

    def call(*_, **__):
        raise error

    return call


def test_a_process_whose_command_line_cannot_be_read_is_not_a_cleanup_process():
    assert not processes.is_cleanup_process(SimpleNamespace(cmdline=raising(SystemError)))


@linux_only
def test_memory_is_guessed_where_psutil_cannot_read_it(monkeypatch):
    total = psutil.virtual_memory().total
    monkeypatch.setattr(psutil, "virtual_memory", raising(RuntimeError))
    assert resources._system_memory() == (total, total // 4)


def test_cores_whose_load_cannot_be_read_count_as_idle(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_times", raising(RuntimeError))
    assert resources.busy_cpus(2) == 0


@pytest.mark.parametrize("error", [SystemError, RuntimeError])
def test_undoing_passes_over_a_process_whose_files_cannot_be_listed(error, monkeypatch):
    monkeypatch.setattr(psutil, "process_iter", lambda: [SimpleNamespace(open_files=raising(error))])
    assert undoing._files_open_for_writing() == set()


def test_a_child_that_died_at_once_still_gets_a_creation_time(monkeypatch):
    own_birth = psutil.Process().create_time()
    monkeypatch.setattr(psutil, "Process", raising(psutil.ZombieProcess(1)))
    assert processes.creation_time_of(1) >= own_birth


@linux_only
def test_the_names_of_psutil_8_are_used(monkeypatch):
    process = SimpleNamespace(
        memory_footprint=lambda: SimpleNamespace(pss=7, uss=5),
        ctx_switches=lambda: SimpleNamespace(voluntary=3),
    )
    monkeypatch.setattr(psutil, "Process", lambda _: process)
    pid = os.getpid()
    assert processes.memory_of([pid]) == 7
    assert processes.private_memory_of(pid) == 5
    assert processes.wakeups_of([pid]) == 3


@linux_only
def test_like_macos_reports_a_macs_limit_on_open_files():
    assert resources.Resources().machine("spawn", "macos").descriptor_limit == 256
