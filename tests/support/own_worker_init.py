"""Results for a user who has a worker_init_fn of their own."""

from dataclasses import replace

from helpers import FIXTURES, workload_with

from loadertune.answer.snippet import choice_of
from loadertune.report import files
from loadertune.results import Settings

SAVED = files.load(FIXTURES / "result-1.json")


def calling(function, **facts):
    return workload_with(has_worker_init=True, worker_init=function, **facts)


def result_with(settings, workload):
    return replace(
        SAVED,
        workload=workload,
        baseline=choice_of(Settings(), workload, 2.0),
        recommendation=choice_of(settings, workload, 1.0),
    )


def own_function(name):
    return f"def {name}(worker_id):\n    print('mine ran', flush=True)\n"
