"""What this process may really use, after affinity, control groups, SLURM and other programs."""

import os
import platform
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from loadertune.machine import processes
from loadertune.machine.cgroups import Cgroups
from loadertune.results import Context, Like, Machine

_LOOK_SECONDS = 0.1  # ten of the kernel's ticks


class Share(NamedTuple):
    """What a launcher may have given one rank alone."""

    task: str | None  # SLURM's
    cores: list[int]


def own_share() -> Share:
    return Share(os.environ.get("SLURM_PROCID"), processes.allowed_cores() or [])


class Resources:
    def __init__(
        self,
        cgroups: Cgroups | None = None,
        environment: Mapping[str, str] = os.environ,
        ranks: Sequence[Share] = (),
    ) -> None:
        """With the shares of a node's `ranks`, the limits are what they have together."""
        self._cgroups = cgroups or Cgroups()
        self._environment = environment
        self._ranks = ranks

    def _slurm(self, name: str) -> int | None:
        value = self._environment.get(f"SLURM_{name}", "")
        return int(value) or None if value.isdigit() else None

    def _slurm_cpus(self) -> int | None:
        tasks = len({share.task for share in self._ranks}) or 1
        return tasks * (self._slurm("CPUS_PER_TASK") or 0) or self._slurm("CPUS_ON_NODE")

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
        system = psutil.virtual_memory()
        limits = [(system.total, system.available, "the machine")]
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
            descriptor_limit=_descriptor_limit(),
            memory_metric=processes.memory_metric(),
            default_context=default_context,
            like=like,
        )


def shared_memory_free() -> int | None:
    if sys.platform != "linux" or not processes.SHARED_MEMORY.is_dir():
        return None
    usage = shutil.disk_usage(processes.SHARED_MEMORY)
    return usage.free if usage.total else None  # a tmpfs of size 0 has no limit


def _descriptor_limit() -> int | None:
    if sys.platform == "win32":
        return None
    else:  # noqa: RET505 (mypy needs the branch)
        import resource

        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return None if soft == resource.RLIM_INFINITY else soft


def _idle_seconds(cores: list[int] | None) -> list[float]:
    times = psutil.cpu_times(percpu=True)
    ours = [core for number, core in enumerate(times) if cores is None or number in cores] or times
    return [core.idle + getattr(core, "iowait", 0.0) for core in ours]


def busy_cpus(allowed: float) -> float:
    """Call it while our own processes are idle. Under a quota, load counts once it leaves less than that."""
    cores, us = processes.allowed_cores(), psutil.Process()
    pids = [process.pid for process in (us, *us.children(recursive=True))]
    own, idle, began = processes.cpu_seconds_of(pids), _idle_seconds(cores), time.monotonic()
    time.sleep(_LOOK_SECONDS)
    free = sum(_idle_seconds(cores)) - sum(idle)
    seconds = time.monotonic() - began
    free += max(0.0, processes.cpu_seconds_of(pids) - own)
    return max(0.0, min(allowed, len(idle)) - free / seconds)  # other ranks may have cores of their own
