"""Times a snippet the way a training script pays for it: pasted, in a fresh process, from start to exit."""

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
LONG_RUN = 3.0  # a contender this slow and far behind is not repeated

# Every page of each batch is read, as a copy to a device would.
READ = """\
def read(batch):
    if isinstance(batch, torch.Tensor):
        if batch.nbytes > 16384:
            torch.empty(0, dtype=torch.uint8).set_(batch.untyped_storage()).numpy()[::4096].sum()
    elif isinstance(batch, (dict, list, tuple)):
        for part in batch.values() if isinstance(batch, dict) else batch:
            read(part)
"""
SCRIPT = """\
import itertools, time, torch, {case.module}
make_loader, wrap_dataset = torch.utils.data.DataLoader, lambda dataset: dataset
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
WHOLE_RUN = """\
    for epoch in range({case.epochs}):
        for batch in loader:
            step(batch)
    del loader
    print(pasting + time.perf_counter() - began)
"""


@dataclass(frozen=True)
class Case:
    call: str
    batch_size: int = 32
    epochs: int = 3
    step: float = 0.0
    module: str = "workloads"
    like: str | None = None
    max_workers: int | None = None

    @property
    def name(self):
        return self.call.removesuffix("()")


def script_of(case, snippet, body=WHOLE_RUN, **more):
    return (SCRIPT + body).format(read=READ, case=case, snippet=snippet, **more)


def run_script(source, timeout=150, watch=lambda child: None):
    """What the script printed last, or None if it failed. `watch` is given the process as it starts."""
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
    return printed.splitlines()[-1] if child.returncode == 0 else None


def seconds_of(case, snippet, timeout=150):
    return float(run_script(script_of(case, snippet), timeout) or math.inf)


def race(case, snippets, rounds=3):
    """Median seconds of each snippet, over rounds in rotating order."""
    runs = {snippet: [] for snippet in snippets}
    order = list(runs)
    for number in range(rounds):
        fastest = min(min(seconds, default=math.inf) for seconds in runs.values())
        for snippet in order:
            if number == 0 or runs[snippet][0] < max(LONG_RUN, 1.5 * fastest):
                runs[snippet].append(seconds_of(case, snippet))
        order.append(order.pop(0))
    return {snippet: statistics.median(seconds) for snippet, seconds in runs.items()}
