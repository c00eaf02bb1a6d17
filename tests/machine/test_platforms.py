"""What differs between platforms and launchers, on made-up systems."""

import ctypes
import struct
import sys

import psutil
import pytest
from helpers import linux_only

from loadertune.machine import footprint, processes, resources
from loadertune.machine.cgroups import Cgroups
from loadertune.machine.rules import incomplete_launch, torchrun_ranks


@linux_only
@pytest.mark.parametrize(("platform", "metric"), [("darwin", "footprint"), ("win32", "uss")])
def test_limits_that_a_platform_lacks_are_unknown(platform, metric, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.delattr(psutil.Process, "cpu_affinity")
    machine = resources.Resources().machine("spawn", None)
    assert machine.memory_metric == metric
    assert machine.shared_memory_free is None
    assert (machine.descriptor_limit is None) == (platform == "win32")
    assert processes.memory_of([psutil.Process().pid]) > 0
    assert processes.read_offsets() == {}


def test_on_a_mac_a_workers_memory_is_its_physical_footprint(monkeypatch):
    def proc_pid_rusage(pid, version, usage):
        resident_size = 900
        physical_footprint = 200
        record = struct.pack("16s10Q", b"", *[0] * 6, resident_size, physical_footprint, 0, 0)
        ctypes.memmove(usage, record, len(record))
        return 0

    pid = psutil.Process().pid
    monkeypatch.setattr(processes, "memory_metric", lambda: "footprint")
    monkeypatch.setattr(footprint, "_proc_pid_rusage", lambda: proc_pid_rusage)
    assert processes.memory_of([pid]) == 200
    assert processes.private_memory_of(pid) == 200


def test_a_process_older_than_its_supposed_parent_is_not_in_the_family(monkeypatch):
    def process(pid, parent, born):
        about = {"pid": pid, "ppid": lambda _: parent, "create_time": lambda _: born}
        return type("Process", (), about)()

    everyone = [process(11, 10, 100.5), process(12, 10, 99.9), process(13, 11, 100.2), process(14, 11, 101)]
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(psutil, "process_iter", lambda: everyone)
    monkeypatch.setattr(processes, "is_running", bool)
    assert [member.pid for member in processes.family(10, 100)] == [11, 14]


@pytest.mark.parametrize(("size", "torchrun", "ranks"), [("1", False, None), ("1", True, 1), ("8", False, 8)])
def test_one_task_with_torchruns_variables_is_no_rank(size, torchrun, ranks, monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "0")
    if torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")
    monkeypatch.setenv("WORLD_SIZE", size)
    assert torchrun_ranks() == ranks


ALL_BUT_ONE = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("variables", "to_set"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2"}, "RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT"),
        (ALL_BUT_ONE, "LOCAL_RANK"),
        ({**ALL_BUT_ONE, "LOCAL_RANK": "0", "SLURM_STEP_NUM_TASKS": "2"}, None),
        ({"SLURM_NTASKS": "2", "WORLD_SIZE": "2"}, None),
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
    ],
)
def test_tasks_that_cannot_join_as_ranks_are_told_what_to_set(variables, to_set, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    warning = incomplete_launch()
    if to_set is None:
        assert warning is None
    else:
        assert f"set {to_set} (" in warning


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize(("tasks", "cpus"), [(8, 64), (1, 8)])
def test_ranks_that_are_slurm_tasks_each_bring_their_cores(tasks, cpus, is_bound, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda: 128)
    shares = []
    for rank in range(8):
        task = rank % tasks
        cores = range(128)
        if is_bound:
            cores = range(8 * task, 8 * task + 8)
        shares.append(resources.Share(str(task), list(cores)))
    node = resources.Resources(
        Cgroups(tmp_path), {"SLURM_CPUS_PER_TASK": "8", "SLURM_MEM_PER_CPU": "1"}, shares
    )
    assert node.cpus()[0] == cpus
    assert node.memory()[0] == cpus << 20
