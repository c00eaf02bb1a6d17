"""How much of our share of the cores other programs are using."""

import time

import psutil

from loadertune.system import processes

_LOOK_SECONDS = 0.1  # ten of the kernel's ticks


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
    return max(0.0, allowed - free / seconds)
