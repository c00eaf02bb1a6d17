"""What this process may really use: affinity, control groups, SLURM, shared memory, descriptors."""

import os
import platform
import shutil
import sys
from collections.abc import Mapping

import psutil

from loadertune.model.machine import Like, Machine
from loadertune.model.settings import Context
from loadertune.system.cgroups import Cgroups
from loadertune.system.processes import SHARED_MEMORY, allowed_cores, memory_metric


class Allowance:
    def __init__(self, cgroups: Cgroups | None = None, environment: Mapping[str, str] = os.environ) -> None:
        self._cgroups = cgroups or Cgroups()
        self._environment = environment

    def _slurm(self, name: str) -> int | None:
        value = self._environment.get(f"SLURM_{name}", "")
        return int(value) or None if value.isdigit() else None

    def _slurm_cpus(self) -> int | None:
        return self._slurm("CPUS_PER_TASK") or self._slurm("CPUS_ON_NODE")

    def cpus(self) -> tuple[float, str]:
        limits = {
            "the machine": psutil.cpu_count() or 1,
            "CPU affinity": len(allowed_cores() or ()),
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
        megabytes = self._slurm("MEM_PER_NODE") or (self._slurm("MEM_PER_CPU") or 0) * (
            self._slurm_cpus() or 1
        )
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
            memory_metric=memory_metric(),
            default_context=default_context,
            like=like,
        )


def shared_memory_free() -> int | None:
    if sys.platform != "linux" or not SHARED_MEMORY.is_dir():
        return None
    usage = shutil.disk_usage(SHARED_MEMORY)
    return usage.free if usage.total else None  # a tmpfs of size 0 has no limit


def _descriptor_limit() -> int | None:
    if sys.platform == "win32":
        return None
    else:  # noqa: RET505 (mypy needs the branch)
        import resource

        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return None if soft == resource.RLIM_INFINITY else soft
