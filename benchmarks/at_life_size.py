"""What an answer really does where the run is too long to time whole: its pace, and its peak memory."""

import contextlib
import time
from pathlib import Path

import psutil
from whole_run import WHOLE_RUN, run_script, script_of

# From the end of the first wave, since a start is not a cost of each batch.
PACE = """\
    wave, used = max(1, loader.num_workers), []
    for batch in loader:
        step(batch)
        used.append(time.perf_counter())
        if len(used) % wave == 0 and len(used) > 3 * wave and used[-1] - used[wave - 1] > {seconds}:
            break
    print((used[-1] - used[wave - 1]) / (len(used) - wave))
"""
# Samples that wait take no more memory than samples that do not.
UNHURRIED = "    {case.module}.time = type('Time', (), dict(sleep=lambda seconds: None))\n"


def seconds_a_batch(case, snippet, seconds=30):
    return float(run_script(script_of(case, snippet, PACE, seconds=seconds), timeout=400))


def _kilobytes(path, *names):
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0][:-1] in names)


def peak_bytes(case, snippet, skips_waits=False):
    """Every process's share of its pages, and all shared memory: a batch in a queue is mapped by no one."""
    shared_before, readings = _kilobytes("/proc/meminfo", "Shmem"), []

    def watch(child):
        root = psutil.Process(child.pid)
        while child.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):
                family = [root, *root.children(recursive=True)]
                own = sum(_kilobytes(f"/proc/{p.pid}/smaps_rollup", "Pss_Anon", "Pss_File") for p in family)
                readings.append(own + _kilobytes("/proc/meminfo", "Shmem") - shared_before)
            time.sleep(0.5 if skips_waits else 0.01)

    assert run_script(script_of(case, snippet, UNHURRIED * skips_waits + WHOLE_RUN), watch=watch)
    return max(readings) * 1024
