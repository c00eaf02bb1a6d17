"""Times a snippet of loader settings as a training script would run it.

The snippet is pasted into a small script, which runs in a fresh process. The time covers the snippet's own
lines, every epoch and the workers' exit. It leaves out importing torch and building the dataset.
"""

import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

CASES = Path(__file__).parents[1] / "tests" / "cases"
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(CASES), "PYTHONWARNINGS": "ignore"}
# A snippet is timed only once if its run takes both this many seconds and this many times the fastest run.
LONG_RUN_SECONDS = 3.0
FAR_BEHIND = 1.5

# This function reads one byte of every memory page of a large tensor, to page it in as a copy to a GPU would.
READ = """\
def read(batch):
    if isinstance(batch, torch.Tensor):
        if batch.nbytes > 16384:
            torch.empty(0, dtype=torch.uint8).set_(batch.untyped_storage()).numpy()[::4096].sum()
    elif isinstance(batch, (dict, list, tuple)):
        for part in batch.values() if isinstance(batch, dict) else batch:
            read(part)
"""
# This is the script up to its training loop. A snippet sets `loader_kwargs`, and may replace `make_loader`
# and `wrap_dataset`.
SCRIPT = """\
import itertools, time, torch, {case.module}
make_loader = torch.utils.data.DataLoader
wrap_dataset = lambda dataset: dataset
began = time.perf_counter()
{snippet}
pasting = time.perf_counter() - began

{read}
def step(batch):
    read(batch)
    if {case.step}:
        time.sleep({case.step})

if __name__ == "__main__":
    dataset = {case.module}.{case.call}
    shuffle = not isinstance(dataset, torch.utils.data.IterableDataset)
    began = time.perf_counter()
    loader = make_loader(wrap_dataset(dataset), {case.batch_size}, shuffle, **loader_kwargs)
"""
# This is the usual training loop, which prints the seconds of the whole run.
WHOLE_RUN = """\
    for epoch in range({case.epochs}):
        for batch in loader:
            step(batch)
    del loader
    print(pasting + time.perf_counter() - began)
"""


@dataclass(frozen=True)
class Case:
    """A dataset from tests/cases, and the training run that reads it."""

    call: str  # This code builds the dataset, such as "Jpeg(n=7500)".
    batch_size: int = 32
    epochs: int = 3
    step: float = 0.0  # The training step sleeps for this many seconds.
    module: str = "workloads"  # This module defines the dataset.
    like: str | None = None  # This is passed to loadertune's --like.
    max_workers: int | None = None

    @property
    def name(self):
        return self.call.removesuffix("()")


def script_of(case, snippet, loop=WHOLE_RUN, **loop_fields):
    """Returns the source of a script that builds the case's loader with the snippet, and then runs `loop`."""
    template = SCRIPT + loop
    return template.format(read=READ, case=case, snippet=snippet, **loop_fields)


def run_script(source, timeout=150, watch=lambda child: None):
    """Runs Python source in a fresh process, and returns the last line that it printed.

    Returns None if the script fails or times out. `watch` is called with the process as soon as it has
    started.
    """
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(source)
        child = subprocess.Popen(
            [sys.executable, script],
            cwd=folder,
            env=ENVIRONMENT,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            watch(child)
            printed, _ = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            return None
    if child.returncode != 0:
        return None
    return printed.splitlines()[-1]


def seconds_of(case, snippet, timeout=150):
    """Returns the time of one whole run with the snippet, or infinity if the run fails or times out."""
    printed = run_script(script_of(case, snippet), timeout)
    if not printed:
        return math.inf
    return float(printed)


def race(case, snippets, rounds=3):
    """Times each distinct snippet once in each round, and returns its median seconds, by snippet.

    The order rotates between rounds, so that a drift in the machine's speed favours no snippet. A snippet
    whose first run was both long and far behind the fastest is not run again.
    """
    times_by_snippet = {snippet: [] for snippet in snippets}
    order = list(times_by_snippet)
    fastest = math.inf
    for _ in range(rounds):
        repeat_below = max(LONG_RUN_SECONDS, FAR_BEHIND * fastest)
        for snippet in order:
            times = times_by_snippet[snippet]
            if not times or times[0] < repeat_below:
                times.append(seconds_of(case, snippet))
                fastest = min(fastest, times[-1])
        order = order[1:] + order[:1]
    return {snippet: statistics.median(times) for snippet, times in times_by_snippet.items()}
