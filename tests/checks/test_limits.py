"""Tests how the machine's limits are read, and which settings would exceed them."""

from dataclasses import replace

import pytest
from helpers import workload_with

from loadertune.checks.judging import memory
from loadertune.machine.cgroups import Cgroups
from loadertune.machine.resources import Resources
from loadertune.results import BatchShape, MemoryInUse, Node, Settings

MB = 1 << 20
GB = 1 << 30
MACHINE = replace(
    Resources().machine("fork", None),
    platform="linux",
    memory_free=16 * GB,
    shared_memory_free=8 * GB,
    descriptor_limit=1024,
)


def cgroups_with(folder, files):
    """Writes these files under `folder`, and returns the cgroups of a file system with that root."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return Cgroups(folder)


def test_cgroup_v2_limits_may_sit_on_an_ancestor(tmp_path):
    groups = cgroups_with(
        tmp_path,
        {
            "proc/self/cgroup": "0::/job/step\n",
            "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
            "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": f"{100 * MB}\n",
            "sys/fs/cgroup/job/memory.current": f"{90 * MB}\n",
            "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {50 * MB}\n",
        },
    )
    assert Resources(groups, {}).cpus() == (0.5, "the cgroup's CPU quota")
    assert Resources(groups, {}).memory() == (100 * MB, 60 * MB, "the cgroup's limit")


def test_cgroup_v1_inside_a_container(tmp_path):
    groups = cgroups_with(
        tmp_path,
        {
            "proc/self/cgroup": "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x\n",
            "proc/self/mountinfo": "1 0 0:1 /docker/x /cg/memory rw - cgroup cgroup rw,memory\n"
            "2 0 0:2 /docker/x /cg/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n",
            "cg/cpu/cpu.cfs_quota_us": "25000\n",
            "cg/cpu/cpu.cfs_period_us": "100000\n",
            "cg/memory/memory.limit_in_bytes": f"{64 * MB}\n",
            "cg/memory/memory.usage_in_bytes": f"{4 * MB}\n",
        },
    )
    assert groups.cpus() == 0.25
    assert groups.memory() == (64 * MB, 60 * MB)


def test_slurm_limits_count_where_no_cgroup_enforces_them(tmp_path):
    resources = Resources(Cgroups(tmp_path), {"SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_CPU": "100"})
    assert resources.cpus()[0] == 1
    assert resources.memory() == (100 * MB, 100 * MB, "SLURM")


def exceeded_limit(settings, machine=MACHINE, max_memory=None, **facts):
    """Returns the code of the limit that these settings would exceed in a long run, or None."""
    workload = workload_with(10, 100_000, shuffled=True, **facts)
    node = Node("", (0,), machine)
    finding = memory.exceeded(settings, workload, node, max_memory, [])
    if finding is None:
        return None
    return finding.code


def test_shared_memory_is_counted_with_full_queues():
    batch = BatchShape(100 * MB, 100 * MB, 1)
    assert exceeded_limit(Settings(16, "fork"), batch=batch) is None
    assert exceeded_limit(Settings(16, "fork", prefetch_factor=5), batch=batch) == "shared-memory-limit"


def test_a_worker_that_makes_many_large_batches_keeps_freed_samples():
    def peak(batches):
        workload = workload_with(1, batches, batch=BatchShape(84 * MB, 84 * MB, 1))
        return memory.footprint(Settings(2, "fork"), workload, [], "linux").memory

    # Six batches are queued, and each of the two workers keeps three.
    assert 11 * 84 * MB < peak(1000) < 13 * 84 * MB
    assert peak(2) < 6 * 84 * MB


def test_descriptors_are_counted_for_each_tensor_unless_it_goes_by_value():
    batch = BatchShape(30_000, 30_000, 60, 60)
    assert exceeded_limit(Settings(16, "fork"), batch=batch) == "descriptor-limit"
    assert exceeded_limit(Settings(16, "fork", remedies=("by-value",)), batch=batch) is None


@pytest.mark.parametrize(
    ("context", "residence", "code"),
    [
        ("fork", MemoryInUse(dataset=4 * GB, python_objects=4 * GB), "memory-limit"),
        ("fork", MemoryInUse(dataset=4 * GB), None),
        ("spawn", MemoryInUse(dataset=4 * GB), "memory-limit"),
    ],
)
def test_workers_copy_python_objects_and_spawned_ones_copy_everything(context, residence, code):
    assert exceeded_limit(Settings(8, context, True), residence=residence) == code


def test_max_memory_binds_but_never_rules_out_loading_in_process():
    residence = MemoryInUse(imports=300 * MB)
    assert exceeded_limit(Settings(32, "fork"), max_memory=400 * MB, residence=residence) == "memory-limit"
    assert exceeded_limit(Settings(), max_memory=1, residence=residence) is None
