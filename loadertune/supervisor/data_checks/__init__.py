"""Decides which readings the data checks need, and takes them.

A *reading* is a few short passes over the dataset in which every sample is hashed. A *reference* is a reading
without workers, which the others are compared with. A reading costs seconds of the budget, so only those that
could change the answer are taken. base.py has the order of the readings. What differs between the two kinds
of dataset is in map_style.py and stream.py.
"""

from collections.abc import Callable

from loadertune.search.runner import TrialRunner
from loadertune.supervisor.data_checks.base import DataChecks
from loadertune.supervisor.data_checks.map_style import MapStyleChecks
from loadertune.supervisor.data_checks.stream import StreamChecks
from loadertune.supervisor.processes.pool import ProcessPool

__all__ = ["DataChecks", "data_checks_for"]


def data_checks_for(runner: TrialRunner, pool: ProcessPool, announce: Callable[[str], None]) -> DataChecks:
    """Returns the data checks for this kind of dataset: an iterable one (a stream), or a map-style one."""
    if runner.log.workload.stream:
        return StreamChecks(runner, pool, announce)
    return MapStyleChecks(runner, pool, announce)
