"""Undoes a CPU affinity that a runtime gave every worker."""

from loadertune.findings.data import WORKER_AFFINITY
from loadertune.remedies.base import Remedy
from loadertune.results import Settings


class AllCores(Remedy):
    """Resets each worker's CPU affinity, where a library such as OpenMP bound them all to one core."""

    name = "all-cores"
    does = "gives each worker all the cores back, where a library held it to one"
    changes = "loading"
    cures = WORKER_AFFINITY.code

    def is_safe(self, settings: Settings, platform: str) -> bool:
        return platform == "linux"
