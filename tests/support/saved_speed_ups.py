"""A saved result whose answer has the given speed-ups."""

from dataclasses import replace

from helpers import FIXTURES

from loadertune.report import files
from loadertune.results import BatchShape

LARGE = {"batch": BatchShape(80 << 20, 80 << 20, 1, 0)}


def saved_with(settings, **facts):
    """Returns a saved result, changed to allow wrappers and to recommend these settings.

    `facts` are set on its workload.
    """
    saved = files.load(FIXTURES / "result-1.json")
    workload = replace(saved.workload, wraps=True, **facts)
    recommendation = replace(saved.recommendation, settings=settings)
    return replace(saved, workload=workload, recommendation=recommendation)
