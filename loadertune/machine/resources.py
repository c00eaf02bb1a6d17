"""Works out the cores and the memory that this process may really use.

The machine's totals are only the upper limit. CPU affinity, control groups, a NUMA binding, SLURM and other
programs may each leave less, and the tightest of them counts.
"""

import contextlib
import functools
import os
import platform
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from loadertune.errors import LoadertuneError
from loadertune.machine import descriptors, processes
from loadertune.machine.cgroups import Cgroups
from loadertune.machine.numa import Numa
from loadertune.results import Context, Like, Machine

_LOOK_SECONDS = 0.1  # The cores' load is watched for this long, which is ten of the kernel's ticks.
_MEGABYTE = 1 << 20
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # From here on, SLURM's step numbers name a batch script or salloc's shell.


class Share(NamedTuple):
    """The part of a machine that a launcher may have given to one rank alone."""

    task: str | None  # The number of the SLURM task that the rank runs in, if any.
    cores: list[int]
    memory_nodes: tuple[int, ...] = ()  # The NUMA nodes from which it may take memory.


def own_share() -> Share:
    """Returns the part of the machine that this rank was given: its SLURM task, cores and NUMA nodes."""
    return Share(
        task=os.environ.get("SLURM_PROCID"),
        cores=processes.allowed_cores() or [],
        memory_nodes=tuple(Numa().allowed()),
    )


class Resources:
    """The cores and the memory that are available to this process, or to all the ranks on its machine."""

    def __init__(
        self,
        cgroups: Cgroups | None = None,
        environment: Mapping[str, str] = os.environ,
        ranks: Sequence[Share] = (),
        numa: Numa | None = None,
    ) -> None:
        """`ranks` has the cores and NUMA nodes of each rank here. Without it, only this process counts."""
        self._cgroups = cgroups or Cgroups()
        self._environment = environment
        self._ranks = ranks
        self._numa = numa or Numa()

    def _slurm(self, name: str) -> int | None:
        """Returns the number in the variable SLURM_`name`, or None if that is unset, zero or no number."""
        value = self._environment.get(f"SLURM_{name}", "")
        if not value.isdigit() or int(value) == 0:
            return None
        return int(value)

    def _slurm_cpus(self) -> int | None:
        """Returns how many cores SLURM has given our ranks on this node, or None outside a SLURM job."""
        for_a_task = self._slurm("CPUS_PER_TASK")
        on_the_node = self._slurm("CPUS_ON_NODE")
        if for_a_task is None:
            return on_the_node
        if on_the_node and not self._was_started_by_srun():
            # A batch script counts as one task, yet it may use the cores of all. Each rank stands for a task.
            return min(on_the_node, for_a_task * max(1, len(self._ranks)))
        tasks = {share.task for share in self._ranks}
        return for_a_task * max(1, len(tasks))

    def _was_started_by_srun(self) -> bool:
        """Returns True in a job step of srun's, and False in a batch script or in salloc's shell."""
        step = self._environment.get("SLURM_STEP_ID", "")
        return step.isdigit() and int(step) < _FIRST_SPECIAL_STEP

    @functools.cached_property
    def _memory_nodes(self) -> set[int]:
        """The NUMA nodes from which this process, or any of the ranks, may take memory."""
        if not self._ranks:
            return self._numa.allowed()
        nodes: set[int] = set()
        for share in self._ranks:
            nodes.update(share.memory_nodes)
        return nodes

    def cpus(self) -> tuple[float, str]:
        """Returns how many cores may be used, and the name of the tightest limit on them."""
        cores: set[int] = set()
        for share in self._ranks or [own_share()]:
            cores.update(share.cores)
        limits = {
            "the machine": psutil.cpu_count() or 1,
            "CPU affinity": len(cores),
            "the cgroup's CPU quota": self._cgroups.cpus(),
            "SLURM": self._slurm_cpus(),
        }
        known = {name: float(count) for name, count in limits.items() if count}
        tightest = min(known, key=lambda name: known[name])
        return known[tightest], tightest

    def memory(self) -> tuple[int, int, str]:
        """Returns the total bytes, the free bytes and the name of the limit that leaves the least free."""
        limits = [(*_system_memory(), "the machine")]
        of_the_nodes = self._numa.memory(self._memory_nodes)
        if of_the_nodes is not None:
            limits.append((*of_the_nodes, "the NUMA binding"))
        of_the_group = self._cgroups.memory()
        if of_the_group is not None:
            limits.append((*of_the_group, "the cgroup's limit"))
        of_the_job = self._slurm_bytes()
        if of_the_job is not None:
            limits.append((of_the_job, of_the_job, "SLURM"))
        return min(limits, key=lambda limit: limit[1])

    def _slurm_bytes(self) -> int | None:
        """Returns the memory that SLURM has given the job on this node, or None if it names no amount."""
        for_the_node = self._slurm("MEM_PER_NODE")
        if for_the_node is not None:
            return for_the_node * _MEGABYTE
        for_a_cpu = self._slurm("MEM_PER_CPU")
        if for_a_cpu is None:
            return None
        cpus = self._slurm_cpus() or 1
        return for_a_cpu * cpus * _MEGABYTE

    def machine(self, default_context: Context, like: Like | None) -> Machine:
        """Returns the description of this machine and its limits that a result file keeps.

        `default_context` is the default start method, and `like` is the platform that `--like` imitates.
        """
        cpus, cpus_limited_by = self.cpus()
        total, free, memory_limited_by = self.memory()
        macos_release, _, _ = platform.mac_ver()
        release = macos_release or platform.release()
        return Machine(
            platform=sys.platform,
            system=f"{platform.system()} {release}",
            processor=platform.machine(),
            python=platform.python_version(),
            cpus=cpus,
            cpus_limited_by=cpus_limited_by,
            memory_total=total,
            memory_free=free,
            memory_limited_by=memory_limited_by,
            shared_memory_free=shared_memory_free(),
            descriptor_limit=_descriptor_limit(like),
            memory_metric=processes.memory_metric(),
            default_context=default_context,
            like=like,
        )


def shared_memory_free() -> int | None:
    """Returns the free bytes in /dev/shm, or None where shared memory has no limit of its own."""
    if sys.platform != "linux" or not processes.SHARED_MEMORY.is_dir():
        return None
    usage = shutil.disk_usage(processes.SHARED_MEMORY)
    if usage.total == 0:
        return None  # A tmpfs of size 0 has no limit.
    return usage.free


def _system_memory() -> tuple[int, int]:
    """Returns the machine's total and available bytes.

    On a macOS that is newer than psutil, it may fail to tell. A quarter of the total is then taken to be
    available, which is what a Mac in use commonly has.
    """
    for _ in range(2):
        with contextlib.suppress(RuntimeError, SystemError):
            system = psutil.virtual_memory()
            return system.total, system.available
    if sys.platform == "win32":
        raise LoadertuneError("psutil cannot read this machine's memory. Upgrade it: pip install -U psutil")
    else:  # noqa: RET506 (mypy needs the branch)
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return total, total // 4


def _descriptor_limit(like: Like | None) -> int | None:
    """Returns the limit on open files for timed loaders. It is a Mac's if `--like macos` imitates one."""
    if like == "macos" and sys.platform != "darwin":
        return descriptors.MAC_LIMIT
    return descriptors.limit()


def _idle_seconds(cores: list[int] | None) -> list[float]:
    """Returns how long each of these cores has been idle since boot. None stands for all the cores."""
    all_times = psutil.cpu_times(percpu=True)
    chosen = []
    if cores is not None:
        chosen = [times for number, times in enumerate(all_times) if number in cores]
    if not chosen:
        chosen = all_times
    return [times.idle + getattr(times, "iowait", 0.0) for times in chosen]


def busy_cpus(allowed: float) -> float:
    """Returns how many of the `allowed` cores other programs are using, or 0 if that cannot be read.

    `allowed` is the number of cores that we may use. Call this while our own processes are idle. Under a CPU
    quota, other programs count only as far as they leave less than the quota free.
    """
    with processes.ignore_if_gone:
        return _watch_the_cpus(allowed)
    return 0.0


def _watch_the_cpus(allowed: float) -> float:
    """Watches our cores for a moment, and returns by how much the free ones fall short of `allowed`."""
    cores = processes.allowed_cores()
    this_process = psutil.Process()
    children = this_process.children(recursive=True)
    pids = [process.pid for process in (this_process, *children)]

    own_before = processes.cpu_seconds_of(pids)
    idle_before = _idle_seconds(cores)
    began = time.monotonic()
    time.sleep(_LOOK_SECONDS)
    idle_seconds = sum(_idle_seconds(cores)) - sum(idle_before)
    elapsed = time.monotonic() - began
    own_seconds = max(0.0, processes.cpu_seconds_of(pids) - own_before)

    # The time that our own processes took is ours to use, so it counts as free.
    free_cores = (idle_seconds + own_seconds) / elapsed
    # `allowed` may include cores that belong to other ranks, which were not watched.
    expected_cores = min(allowed, len(idle_before))
    return max(0.0, expected_cores - free_cores)
