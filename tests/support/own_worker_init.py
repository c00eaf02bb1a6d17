"""Builds workloads and results for a user whose loader has its own `worker_init_fn`."""

from dataclasses import replace

from helpers import FIXTURES, workload_with

from loadertune.answer.snippet import choice_of
from loadertune.report import files
from loadertune.results import Settings

SAVED = files.load(FIXTURES / "result-1.json")


def calling(function, **facts):
    """Returns a Workload whose loader has its own `worker_init_fn`, which `function` identifies."""
    return workload_with(has_worker_init=True, worker_init=function, **facts)


def result_with(settings, workload):
    """Returns a saved result, changed to recommend these settings for this workload at twice the speed."""
    return replace(
        SAVED,
        workload=workload,
        baseline=choice_of(Settings(), workload, 2.0),
        recommendation=choice_of(settings, workload, 1.0),
    )


def own_function(name):
    """Returns the source of a `worker_init_fn` with this name, which prints that it ran."""
    return f"def {name}(worker_id):\n    print('mine ran', flush=True)\n"
