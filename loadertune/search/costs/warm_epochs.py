"""Says whether later epochs are cheaper than the first, because something has kept their samples.

That may be the operating system's page cache, a container on the dataset, or a remedy.
"""

from loadertune import remedies
from loadertune.results import Settings, Workload


def is_warmed_by_a_remedy(settings: Settings, workload: Workload) -> bool:
    """Returns True if these settings add a cache of ours that serves samples after the first epoch."""
    return remedies.warm_share(settings, workload) > 0


def may_warm_up(settings: Settings, workload: Workload) -> bool:
    """Returns True if a sample may be quicker to load the second time."""
    return bool(workload.cache or workload.shared_cache) or is_warmed_by_a_remedy(settings, workload)


def cold_epochs(settings: Settings, workload: Workload) -> float:
    """Returns how many epochs' worth of samples the run must load in full, because no cache holds them."""
    workers = settings.num_workers
    epochs = workload.epochs
    warm_share = remedies.warm_share(settings, workload)
    if warm_share:
        return 1 + (epochs - 1) * (1 - warm_share)
    if workload.shared_cache == "fits":
        return 1.0
    if not workload.cache or settings.workers_restart:
        return epochs
    if workers > 0 and workload.shuffled:
        # Each worker fills a cache of its own, and every shuffle deals it some samples that it has not seen.
        share_never_seen = (1 - 1 / workers) ** epochs
        return workers * (1 - share_never_seen)
    return 1.0
