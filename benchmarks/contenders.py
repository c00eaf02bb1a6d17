"""Finds the settings that other tools and rules of thumb recommend, each as a snippet of code to paste."""

import json
import os

from other_loaders import LOADERS, snippet_with_best_thread_count
from whole_run import READ, run_script

# This script prints the best keywords from a grid search. It runs in one process, and builds the dataset anew
# for each point of the grid. It abandons a point as soon as the point has taken longer than the best so far.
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
    best = 20.0
    answer = {{}}
    def attempt(**kwargs):
        global best, answer
        taken = seconds(kwargs, best)
        if taken < best:
            best = taken
            answer = kwargs
    for workers in (16, 0, 8, 2, 4, 6, 32, 64):
        if workers <= {most_workers}:
            attempt(num_workers=workers, persistent_workers=workers > 0)
    workers = answer["num_workers"]
    if workers:
        attempt(num_workers=workers, persistent_workers=True, prefetch_factor=8)
        attempt(num_workers=workers // 2, persistent_workers=True, prefetch_factor=8)
        attempt(**answer | {{"persistent_workers": False}})
    print(json.dumps(answer))
"""

# This script prints the keywords that loadtune, another tuner, recommends.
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
    """Returns a line of code that sets `loader_kwargs` to these DataLoader keywords.

    The keywords are sorted, and those at their default are left out. Equal settings thus give equal text, and
    are timed only once.
    """
    defaults = {
        "pin_memory": False,
        "prefetch_factor": 2,
        "persistent_workers": False,
        "multiprocessing_context": "fork",
    }
    kept = {}
    for key, value in sorted(kwargs.items()):
        is_default = key in defaults and defaults[key] == value
        if not is_default:
            kept[key] = value
    return f"loader_kwargs = {kept}"


def _snippet_from_script(script):
    """Runs a script that prints DataLoader keywords as JSON. Returns their snippet, or None if it fails."""
    printed = run_script(script)
    if not printed:
        return None
    return as_snippet(json.loads(printed))


def rival_snippets(case):
    """Returns the snippet of each contender other than loadertune, by name. One that fails has None."""
    snippets = {}

    most_workers = 64
    if case.name == "Frames":
        most_workers = 8  # Its batches take 88 MB each, and the grid search does not watch memory.
    snippets["grid"] = _snippet_from_script(GRID.format(read=READ, case=case, most_workers=most_workers))

    snippets["loadtune"] = None
    if case.name != "Tiny":  # loadtune does not finish on a dataset that is smaller than one batch.
        snippets["loadtune"] = _snippet_from_script(LOADTUNE.format(case=case))

    for library in LOADERS:
        snippets[library] = None
        if case.name != "Shards":  # It is a stream, which these libraries cannot spread over threads.
            snippets[library] = snippet_with_best_thread_count(library, case)

    cores = len(os.sched_getaffinity(0))
    snippets["Lightning"] = as_snippet({"num_workers": max(1, cores - 1)})
    snippets["one a core"] = as_snippet({"num_workers": cores})
    snippets["default"] = as_snippet({"num_workers": 0})
    return snippets
