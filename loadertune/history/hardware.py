"""Tells one machine from another, which matters when several of them share a home folder.

A host name cannot do that. A container gets a new one each time that it starts, and a cluster's job runs on
any of many identical nodes. So two machines count as the same if their hardware is the same.
"""

import math
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

# The memory that a kernel reports changes a little from one boot to the next.
_MEMORY_TOLERANCE = 0.05


@dataclass(frozen=True)
class Hardware:
    """A whole machine, whatever share of it a container or a scheduler allows this process."""

    platform: str  # This is `sys.platform`.
    architecture: str
    processor_model: str  # This is empty on a Mac.
    cores: int
    memory_bytes: int  # This is 0 if it is not known.
    gpu_models: tuple[str, ...]

    def is_the_same_as(self, other: "Hardware") -> bool:
        """Return True if a tuning on one of these two machines holds for the other."""
        return (
            self.platform == other.platform
            and self.architecture == other.architecture
            and self.processor_model == other.processor_model
            and self.cores == other.cores
            and self.gpu_models == other.gpu_models
            and math.isclose(self.memory_bytes, other.memory_bytes, rel_tol=_MEMORY_TOLERANCE)
        )


def this_machine() -> Hardware:
    """Describe the hardware that this process runs on."""
    return Hardware(
        platform=sys.platform,
        architecture=platform.machine(),
        processor_model=_processor_model(),
        cores=psutil.cpu_count() or 1,
        memory_bytes=_memory_bytes(),
        gpu_models=_gpu_models(),
    )


def _processor_model() -> str:
    """Return the processor's name, as Windows or Linux gives it."""
    on_windows = os.environ.get("PROCESSOR_IDENTIFIER")
    if on_windows:
        return on_windows
    return _value_in(Path("/proc/cpuinfo"), "model name")


def _memory_bytes() -> int:
    """Return the machine's physical memory, or 0 where psutil cannot read it, as on a very new macOS."""
    try:
        return psutil.virtual_memory().total
    except (RuntimeError, SystemError):
        return 0


def _gpu_models() -> tuple[str, ...]:
    """Return each model of GPU that NVIDIA's Linux driver lists. Asking torch would take seconds."""
    models = set()
    for description in Path("/proc/driver/nvidia/gpus").glob("*/information"):
        models.add(_value_in(description, "Model"))
    return tuple(sorted(models))


def _value_in(path: Path, key: str) -> str:
    """Return the first value of a key in a file of `key: value` lines, or "" if the file has none."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            for line in file:
                name, _, value = line.partition(":")
                if name.strip() == key:
                    return value.strip()
    except OSError:
        pass
    return ""
