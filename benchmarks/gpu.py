"""Times loadertune's answer against common settings, with every batch copied to a GPU.

It needs CUDA and torchvision.
"""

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
# This is the training loop. It moves `began` forward so that the time to start CUDA is not counted.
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


def snippets_to_time(result):
    """Returns by name the snippets of the answer, the answer with pinning reversed, and two common rules."""
    answer = result.recommendation.settings
    other_pinning = answer.but(pin_memory=not answer.pin_memory)
    cores = len(os.sched_getaffinity(0))
    one_for_each_core = {"num_workers": cores, "pin_memory": True, "persistent_workers": True}
    return {
        f"ours: {answer}": result.recommendation.snippet,
        f"ours, but pin_memory={other_pinning.pin_memory}": snippet_for(other_pinning, result.workload),
        "one a core, pinned, persistent": as_snippet(one_for_each_core),
        "4 workers, pinned": as_snippet({"num_workers": 4, "pin_memory": True}),
    }


def main():
    sys.path.insert(0, str(CASES))
    target = f"workloads:{CASE.call}"
    result = loadertune.tune(target, batch_size=CASE.batch_size, epochs=CASE.epochs, step_time=CASE.step)
    print_result(stderr_console(), result, details=True)

    snippets = snippets_to_time(result)
    times_by_name = {name: [] for name in snippets}
    for _ in range(ROUNDS):
        for name, snippet in snippets.items():
            printed = run_script(script_of(CASE, snippet, ON_THE_GPU))
            times_by_name[name].append(float(printed))
            print(name, times_by_name[name], file=sys.stderr, flush=True)

    projected = result.recommendation.projected_seconds
    print(f"Tuned in {result.tuning_seconds:.0f} s; projected {projected:.1f} s")
    for name, times in times_by_name.items():
        print(f"{statistics.median(times):5.1f} s  {name}")


if __name__ == "__main__":
    main()
