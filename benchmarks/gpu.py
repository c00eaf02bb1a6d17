"""Races our answer against the usual ones, with every batch copied to a GPU. Needs CUDA and torchvision."""

import os
import statistics
import sys

from contenders import as_snippet
from whole_run import CASES, Case, run_script, script_of

import loadertune
from loadertune.answer.snippet import snippet_for
from loadertune.report.screen import print_result
from loadertune.report.terminal import stderr_console

CASE = Case("image_folder(12_800)", batch_size=128, step=0.02)
ROUNDS = 3
ON_THE_GPU = """\
    ready = time.perf_counter()
    torch.zeros(1).cuda()
    began += time.perf_counter() - ready
    for epoch in range({case.epochs}):
        for images, labels in loader:
            images.cuda(non_blocking=True)
            time.sleep({case.step})
            torch.cuda.synchronize()
    del loader
    print(pasting + time.perf_counter() - began)
"""


def main():
    sys.path.insert(0, str(CASES))
    result = loadertune.tune(
        f"workloads:{CASE.call}", batch_size=128, epochs=CASE.epochs, step_time=CASE.step
    )
    print_result(stderr_console(), result, details=True)
    ours, cores = result.recommendation.settings, len(os.sched_getaffinity(0))
    flipped = ours.but(pin_memory=not ours.pin_memory)
    snippets = {
        f"ours: {ours}": result.recommendation.snippet,
        f"ours, but pin_memory={flipped.pin_memory}": snippet_for(flipped, result.workload),
        "one a core, pinned, persistent": as_snippet(
            {"num_workers": cores, "pin_memory": True, "persistent_workers": True}
        ),
        "4 workers, pinned": as_snippet({"num_workers": 4, "pin_memory": True}),
    }
    runs = {name: [] for name in snippets}
    for _ in range(ROUNDS):
        for name, snippet in snippets.items():
            runs[name].append(float(run_script(script_of(CASE, snippet, ON_THE_GPU))))
            print(name, runs[name], file=sys.stderr, flush=True)
    print(
        f"Tuned in {result.tuning_seconds:.0f} s; projected {result.recommendation.projected_seconds:.1f} s"
    )
    for name, seconds in runs.items():
        print(f"{statistics.median(seconds):5.1f} s  {name}")


if __name__ == "__main__":
    main()
