"""How each tool or rule answers, as a snippet."""

import json
import os

from other_loaders import LOADERS, at_its_best_count
from whole_run import READ, run_script

from loadertune.answer.snippet import snippet_for
from loadertune.results import Settings, Workload

# What release 299a835 answered, where that was not to use no workers.
RELEASED = {
    "Jpeg": Settings(2, "fork", True),
    "Remote": Settings(32, "fork", True),
    "Stragglers": Settings(18, "fork", True, prefetch_factor=8),
    "Fragments": Settings(6, "fork", True, remedies=("by-value",)),
    "Shards": Settings(6, "fork", True),
    "Annotations": Settings(16, "fork", True),
}

# One process, and a newly built dataset for each point. A point is dropped once it is behind the best.
GRID = """\
import json, time, torch, workloads

{read}
def seconds(kwargs, limit):
    dataset = workloads.{case.call}
    shuffle = not isinstance(dataset, torch.utils.data.IterableDataset)
    began = time.perf_counter()
    loader = torch.utils.data.DataLoader(dataset, {case.batch_size}, shuffle, **kwargs)
    for epoch in range({case.epochs}):
        for batch in loader:
            read(batch)
            if {case.step}:
                time.sleep({case.step})
            if time.perf_counter() - began > limit:
                return float("inf")
    del loader
    return time.perf_counter() - began

if __name__ == "__main__":
    best, answer = 20.0, {{}}
    def attempt(**kwargs):
        global best, answer
        if (taken := seconds(kwargs, best)) < best:
            best, answer = taken, kwargs
    for workers in (16, 0, 8, 2, 4, 6, 32, 64):
        if workers <= {most_workers}:
            attempt(num_workers=workers, persistent_workers=workers > 0)
    if workers := answer["num_workers"]:
        attempt(num_workers=workers, persistent_workers=True, prefetch_factor=8)
        attempt(num_workers=workers // 2, persistent_workers=True, prefetch_factor=8)
        attempt(**answer | {{"persistent_workers": False}})
    print(json.dumps(answer))
"""

LOADTUNE = """\
import json, time, loadtune, torch, workloads

def step(model, optimizer, batch, device):
    if {case.step}:
        time.sleep({case.step})
    return torch.zeros(())

if __name__ == "__main__":
    workload = loadtune.Workload(
        "case", lambda: workloads.{case.call}, lambda: torch.nn.Linear(1, 1), step,
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1), {case.batch_size},
    )
    found = loadtune.tune(workload, verbose=False)
    assert not found.baseline.error
    print(json.dumps(found.best.knobs.loader_kwargs() if found.speedup > 1 else {{"num_workers": 0}}))
"""


def as_snippet(kwargs):
    """Normalised, so that equal answers are timed once."""
    defaults = {
        "pin_memory": False,
        "prefetch_factor": 2,
        "persistent_workers": False,
        "multiprocessing_context": "fork",
    }
    kept = {
        key: value for key, value in sorted(kwargs.items()) if key not in defaults or defaults[key] != value
    }
    return f"loader_kwargs = {kept}"


def released(case):
    if case.name in ("image_folder", "Tutorial"):
        return None  # it was not run on these
    settings = RELEASED.get(case.name, Settings())
    return (
        snippet_for(settings, Workload(case.name, 1, 1))
        if settings.remedies
        else as_snippet(settings.keywords)
    )


def _answer(script):
    printed = run_script(script)
    return printed and as_snippet(json.loads(printed))


def others(case):
    """None where a tool fails."""
    cores = len(os.sched_getaffinity(0))
    is_a_stream = case.name == "Shards"  # which the other loaders cannot spread over threads
    most_workers = 8 if case.name == "Frames" else 64  # its batches are 88 MB, and a grid knows no limits
    return {
        "grid": _answer(GRID.format(read=READ, case=case, most_workers=most_workers)),
        # loadtune does not finish on a dataset smaller than one batch.
        "loadtune": None if case.name == "Tiny" else _answer(LOADTUNE.format(case=case)),
        **{name: None if is_a_stream else at_its_best_count(name, case) for name in LOADERS},
        "Lightning": as_snippet({"num_workers": max(1, cores - 1)}),
        "one a core": as_snippet({"num_workers": cores}),
        "default": as_snippet({"num_workers": 0}),
    }
