"""Measures the time for each batch of a run that is too long to time whole, and the peak memory of a run."""

import contextlib
import time
from pathlib import Path

import psutil
from whole_run import WHOLE_RUN, run_script, script_of

# This loop prints the mean seconds for each batch. A wave is one batch from each worker. The timing starts at
# the end of the first wave, because starting the workers is not a cost of each batch.
TIME_SOME_BATCHES = """\
    wave = max(1, loader.num_workers)
    step_ends = []
    for batch in loader:
        step(batch)
        step_ends.append(time.perf_counter())
        if len(step_ends) % wave == 0 and len(step_ends) > 3 * wave:
            elapsed = step_ends[-1] - step_ends[wave - 1]
            if elapsed > {seconds}:
                break
    elapsed = step_ends[-1] - step_ends[wave - 1]
    print(elapsed / (len(step_ends) - wave))
"""
# This line turns the workload's `time.sleep` into a call that does nothing. The run is then much shorter, and
# takes the same memory.
SKIP_SLEEPS = "    {case.module}.time = type('Time', (), dict(sleep=lambda seconds: None))\n"


def seconds_per_batch(case, snippet, seconds=30):
    """Runs the case with the snippet for at least `seconds`, and returns the mean time for each batch."""
    script = script_of(case, snippet, TIME_SOME_BATCHES, seconds=seconds)
    return float(run_script(script, timeout=400))


def _sum_of_kilobytes(path, *field_names):
    """Adds up the named fields of a file such as /proc/meminfo, whose lines look like "Shmem: 120 kB"."""
    total = 0
    for line in Path(path).read_text().splitlines():
        words = line.split()
        if words[0].removesuffix(":") in field_names:
            total += int(words[1])
    return total


def _shared_kilobytes():
    """Returns the amount of shared memory that is in use on the whole machine."""
    return _sum_of_kilobytes("/proc/meminfo", "Shmem")


def _kilobytes_of_process_tree(root):
    """Returns the proportional set size of a process and its descendants, without shared memory."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        total += _sum_of_kilobytes(f"/proc/{process.pid}/smaps_rollup", "Pss_Anon", "Pss_File")
    return total


def peak_bytes(case, snippet, skips_sleeps=False):
    """Runs the case with the snippet, and returns the most memory that its processes used at one time.

    Shared memory is counted for the whole machine, because no process maps a batch that waits in a queue.
    """
    shared_before = _shared_kilobytes()
    poll_seconds = 0.5 if skips_sleeps else 0.01
    readings = []

    def record_memory_until_exit(child):
        root = psutil.Process(child.pid)
        while child.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):  # A process may end while it is being read.
                private = _kilobytes_of_process_tree(root)
                readings.append(private + _shared_kilobytes() - shared_before)
            time.sleep(poll_seconds)

    loop = WHOLE_RUN
    if skips_sleeps:
        loop = SKIP_SLEEPS + loop
    printed = run_script(script_of(case, snippet, loop), watch=record_memory_until_exit)
    assert printed, "The script failed."
    return max(readings) * 1024
