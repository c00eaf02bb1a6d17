"""SLURM's batch scripts and NUMA bindings, on made-up servers."""

import psutil
import pytest

from loadertune.machine.cgroups import Cgroups
from loadertune.machine.numa import Numa
from loadertune.machine.resources import Resources, Share

MB = 1 << 20
EIGHT_TASKS = {"SLURM_CPUS_PER_TASK": "8", "SLURM_CPUS_ON_NODE": "64", "SLURM_MEM_PER_CPU": "1"}


@pytest.mark.parametrize(
    ("variables", "ranks", "cpus"),
    [
        (EIGHT_TASKS, 8, 64),
        (EIGHT_TASKS, 1, 8),
        (EIGHT_TASKS | {"SLURM_STEP_ID": "4294967290"}, 8, 64),
        (EIGHT_TASKS | {"SLURM_STEP_ID": "0"}, 8, 8),
        (EIGHT_TASKS | {"SLURM_CPUS_PER_TASK": "64"}, 8, 64),
    ],
)
def test_ranks_in_a_batch_script_have_the_cores_of_its_tasks(variables, ranks, cpus, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda: 128)
    node = Resources(Cgroups(tmp_path), variables, [Share("0", list(range(128)))] * ranks)
    assert node.cpus()[0] == cpus
    assert node.memory()[0] == cpus * MB


def two_sockets(root, cpuset="0-1", policy="default"):
    """Writes the /proc and /sys files of a server with two NUMA nodes under `root`, and returns its Numa."""
    files = {
        "proc/self/status": f"Name:\tpython\nMems_allowed_list:\t{cpuset}\n",
        "proc/self/numa_maps": f"00400000 {policy} file=/usr/bin/python mapped=9 N0=9\n",
        "sys/devices/system/node/has_memory": "0-1\n",
    }
    for node in (0, 1):
        megabytes = {"MemTotal": 100, "MemFree": 10 + node, "Active(file)": 5, "Active(anon)": 70}
        lines = [f"Node {node} {name}:   {size * 1024} kB\n" for name, size in megabytes.items()]
        files[f"sys/devices/system/node/node{node}/meminfo"] = "".join(lines)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Numa(root)


@pytest.mark.parametrize("binding", [{"cpuset": "1"}, {"policy": "bind:1"}, {"policy": "bind=static:1"}])
def test_a_bound_process_has_only_its_nodes_memory(binding, tmp_path):
    resources = Resources(Cgroups(tmp_path), {}, numa=two_sockets(tmp_path, **binding))
    assert resources.memory() == (100 * MB, 16 * MB, "the NUMA binding")


@pytest.mark.parametrize("policy", ["default", "prefer:1", "interleave:1", "bind:0-1"])
def test_a_policy_that_may_use_every_node_limits_nothing(policy, tmp_path):
    resources = Resources(Cgroups(tmp_path), {}, numa=two_sockets(tmp_path, policy=policy))
    assert resources.memory()[2] == "the machine"


def test_ranks_that_are_bound_to_different_nodes_have_both(tmp_path):
    ranks = [Share(None, [0], (0,)), Share(None, [1], (1,))]
    resources = Resources(Cgroups(tmp_path), {}, ranks, two_sockets(tmp_path, policy="bind:0"))
    assert resources.memory()[2] == "the machine"
