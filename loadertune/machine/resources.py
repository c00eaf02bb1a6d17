"""What this process may really use, after affinity, control groups, NUMA, SLURM and other programs."""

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

_LOOK_SECONDS = 0.1  # ten of the kernel's ticks
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # From here on, SLURM's step numbers name a batch script or salloc's shell.


class Share(NamedTuple):
    """What a launcher may have given one rank alone."""

    task: str | None  # SLURM's
    cores: list[int]
    memory_nodes: tuple[int, ...] = ()


def own_share() -> Share:
    return Share(os.environ.get("SLURM_PROCID"), processes.allowed_cores() or [], tuple(Numa().allowed()))


class Resources:
    def __init__(
        self,
        cgroups: Cgroups | None = None,
        environment: Mapping[str, str] = os.environ,
        ranks: Sequence[Share] = (),
        numa: Numa | None = None,
    ) -> None:
        """With the shares of a node's `ranks`, the limits are what they have together."""
        self._cgroups = cgroups or Cgroups()
        self._environment = environment
        self._ranks = ranks
        self._numa = numa or Numa()

    def _slurm(self, name: str) -> int | None:
        value = self._environment.get(f"SLURM_{name}", "")
        return int(value) or None if value.isdigit() else None

    def _slurm_cpus(self) -> int | None:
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
        step = self._environment.get("SLURM_STEP_ID", "")
        return step.isdigit() and int(step) < _FIRST_SPECIAL_STEP

    @functools.cached_property
    def _memory_nodes(self) -> set[int]:
        if not self._ranks:
            return self._numa.allowed()
        return {node for share in self._ranks for node in share.memory_nodes}

    def cpus(self) -> tuple[float, str]:
        limits = {
            "the machine": psutil.cpu_count() or 1,
            "CPU affinity": len({core for share in self._ranks or [own_share()] for core in share.cores}),
            "the cgroup's CPU quota": self._cgroups.cpus(),
            "SLURM": self._slurm_cpus(),
        }
        return min(((float(n), name) for name, n in limits.items() if n), key=lambda pair: pair[0])

    def memory(self) -> tuple[int, int, str]:
        """Total bytes, bytes free now, and what sets them."""
        limits = [(*_system_memory(), "the machine")]
        if bound := self._numa.memory(self._memory_nodes):
            limits.append((*bound, "the NUMA binding"))
        if group := self._cgroups.memory():
            limits.append((*group, "the cgroup's limit"))
        by_cpus = (self._slurm("MEM_PER_CPU") or 0) * (self._slurm_cpus() or 1)
        megabytes = self._slurm("MEM_PER_NODE") or by_cpus
        if megabytes:
            limits.append((megabytes << 20, megabytes << 20, "SLURM"))
        return min(limits, key=lambda limit: limit[1])

    def machine(self, default_context: Context, like: Like | None) -> Machine:
        cpus, cpus_limited_by = self.cpus()
        total, free, memory_limited_by = self.memory()
        return Machine(
            platform=sys.platform,
            system=f"{platform.system()} {platform.mac_ver()[0] or platform.release()}",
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
    if sys.platform != "linux" or not processes.SHARED_MEMORY.is_dir():
        return None
    usage = shutil.disk_usage(processes.SHARED_MEMORY)
    return usage.free if usage.total else None  # a tmpfs of size 0 has no limit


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
    if like == "macos" and sys.platform != "darwin":
        return descriptors.MAC_LIMIT
    return descriptors.limit()


def _idle_seconds(cores: list[int] | None) -> list[float]:
    times = psutil.cpu_times(percpu=True)
    ours = [core for number, core in enumerate(times) if cores is None or number in cores] or times
    return [core.idle + getattr(core, "iowait", 0.0) for core in ours]


def busy_cpus(allowed: float) -> float:
    """Call it while our own processes are idle. Under a quota, load counts once it leaves less than that."""
    with processes.ignore_if_gone:
        return _watch_the_cpus(allowed)
    return 0.0


def _watch_the_cpus(allowed: float) -> float:
    cores, us = processes.allowed_cores(), psutil.Process()
    pids = [process.pid for process in (us, *us.children(recursive=True))]
    own = processes.cpu_seconds_of(pids)
    idle = _idle_seconds(cores)
    began = time.monotonic()
    time.sleep(_LOOK_SECONDS)
    free = sum(_idle_seconds(cores)) - sum(idle)
    seconds = time.monotonic() - began
    free += max(0.0, processes.cpu_seconds_of(pids) - own)
    return max(0.0, min(allowed, len(idle)) - free / seconds)  # other ranks may have cores of their own
