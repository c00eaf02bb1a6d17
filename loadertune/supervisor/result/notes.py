"""Notes on what the recommendation changes, and on what its figures assume.

Each note appears only where it applies.
"""

import statistics
from collections.abc import Iterator

from loadertune.findings.data import DROPPED_TAIL
from loadertune.findings.machine import BUSY_MACHINE
from loadertune.findings.notes import (
    CHECKPOINT_WORKERS,
    COLD_READS,
    OUT_OF_ORDER,
    OWN_CACHE,
    SEEDED_ORDER,
    SLOW_SAMPLER,
    UNEVEN_EPOCH,
)
from loadertune.findings.ranks import LAGGING_RANK
from loadertune.remedies.costs import Costs
from loadertune.results import Finding, Machine, Node, Settings, Trial, Workload, is_busy
from loadertune.results.trial import rank_timings_of
from loadertune.units import format_number, format_seconds

# A sampler that takes this many seconds an epoch is always worth a note.
_SLOW_SAMPLER_SECONDS = 0.5
# A faster one is worth a note if it takes at least these seconds an epoch, and this share of the run.
_NOTICEABLE_SAMPLER_SECONDS = 0.05
_NOTICEABLE_SAMPLER_SHARE = 0.1
# A rank lags if it takes this many times as long for a batch as the fastest, and these seconds more.
_LAG_RATIO = 1.3
_LAG_SECONDS = 0.001


def side_effects(chosen: Settings, workload: Workload) -> Iterator[Finding]:
    """Yields a note for each thing that the chosen settings change about training, apart from its speed."""
    baseline = workload.baseline
    changes_workers = chosen.num_workers != baseline.num_workers
    changes_persistence = chosen.persistent_workers != baseline.persistent_workers

    is_seeded_shuffle = workload.seeded and workload.shuffled
    if is_seeded_shuffle and workload.epochs > 1 and changes_persistence:
        yield SEEDED_ORDER.finding(
            "Changing `persistent_workers` changes a seeded run's order from its second epoch on. It stays"
            " repeatable."
        )

    if workload.checkpoints and changes_workers:
        yield CHECKPOINT_WORKERS.finding(
            "This loader's `state_dict` may load only under the count it was saved with,"
            f" {baseline.num_workers} workers. Switch between runs."
        )

    each_worker_drops = workload.stream and workload.drop_last and chosen.num_workers > 1
    if each_worker_drops and changes_workers and workload.batch_size:
        most = chosen.num_workers * (workload.batch_size - 1)
        yield DROPPED_TAIL.finding(
            f"With `drop_last`, each worker drops its own short batch: up to {most:,} samples an epoch."
        )

    if baseline.in_order and not chosen.in_order:
        yield OUT_OF_ORDER.finding(
            "With `in_order=False` the order of batches depends on timing, so a seeded run is not repeatable."
        )

    if workload.cache and workload.epochs > 1:
        yield OWN_CACHE.finding(
            f"The dataset keeps what it loads in `{workload.cache}`, and each worker fills its"
            " own. Later epochs assume that all of it is kept."
        )


def conditions(
    machine: Machine, workload: Workload, costs: Costs | None, run_seconds: float | None
) -> Iterator[Finding]:
    """Yields notes on what affected the measurements: a busy machine, caches, uneven data, a slow sampler."""
    if is_busy(machine.busy_cpus, machine.cpus):
        yield BUSY_MACHINE.finding(
            f"Other programs kept {machine.busy_cpus:g} of the {machine.cpus:g} cores busy, so these times"
            " are slower and noisier than an idle machine's. If training will not share it, tune again when"
            " it is idle."
        )

    if workload.shared_cache and costs:
        yield _cold_reads(workload, costs)

    if workload.drifts:
        yield UNEVEN_EPOCH.finding(
            "Samples cost more in one part of the epoch than in another, so trials drew batches from all"
            " over it. The projection is rougher than usual."
        )

    if _sampler_is_slow(workload, run_seconds):
        yield _slow_sampler(workload)


def _cold_reads(workload: Workload, costs: Costs) -> Finding:
    """Returns the note that data loads faster once it has been read, and which epochs count on that.

    "Cold" is a first read, and "warm" a later one from a cache that all processes share, such as the system's
    file cache.
    """
    message = (
        f"A batch takes {format_seconds(costs.cold.seconds)} cold, and"
        f" {format_seconds(costs.warm.seconds)} once it has been read. The first epoch is projected from"
        " cold reads."
    )
    if workload.epochs > 1:
        if workload.shared_cache == "fits":
            message += " Later ones are projected warm, since the data fits in the cache."
        else:
            message += " So are later ones, since they would not find their data in memory."
    return COLD_READS.finding(message)


def _sampler_is_slow(workload: Workload, run_seconds: float | None) -> bool:
    """Returns True if drawing an epoch's indices takes long, in seconds or as a share of the run."""
    seconds = workload.sampler_seconds
    if seconds > _SLOW_SAMPLER_SECONDS:
        return True
    if not run_seconds or seconds <= _NOTICEABLE_SAMPLER_SECONDS:
        return False
    return workload.epochs * seconds > _NOTICEABLE_SAMPLER_SHARE * run_seconds


def _slow_sampler(workload: Workload) -> Finding:
    """Returns the note on how long the sampler takes in each epoch, which workers cannot shorten."""
    seconds = workload.sampler_seconds
    is_spread = seconds > 2 * workload.shuffle_seconds
    when = "once an epoch"
    if is_spread:
        when = "an epoch, spread over its batches"
    return SLOW_SAMPLER.finding(
        f"The sampler, {workload.sampler}, takes {format_seconds(seconds)} {when}. It runs in the"
        " training process, where no worker can help."
    )


def lagging_rank(
    trials: list[Trial], chosen: Settings, nodes: tuple[Node, ...], workload: Workload
) -> Finding | None:
    """Returns a finding that names a node that loads much more slowly than another, or None.

    On a single node, it names the slow rank instead. The comparison uses the trial without workers.
    """
    without_workers = rank_timings_of(trials, Settings())
    rank_seconds = [timing.loading_seconds(workload.step_seconds) for timing in without_workers]
    if not rank_seconds or max(rank_seconds) < _LAG_RATIO * min(rank_seconds) + _LAG_SECONDS:
        return None

    seconds_by_name: dict[str, float] = {}
    if len(nodes) > 1:
        for number, node in enumerate(nodes):
            own_seconds = [rank_seconds[rank] for rank in node.ranks]
            seconds_by_name[f"Node {number} ({node.name})"] = statistics.fmean(own_seconds)
    else:
        for rank, seconds in enumerate(rank_seconds):
            seconds_by_name[f"Rank {rank}"] = seconds

    laggard = max(seconds_by_name, key=lambda name: seconds_by_name[name])
    slowest = seconds_by_name[laggard]
    fastest = min(seconds_by_name.values())
    if slowest < _LAG_RATIO * fastest:
        return None

    ratio = slowest / max(fastest, 1e-6)
    message = (
        f"{laggard} lags: without workers it loads a batch in {format_seconds(slowest)},"
        f" {format_number(ratio)} times as long as the fastest."
    )
    with_chosen = rank_timings_of(trials, chosen)
    if with_chosen:
        longest_wait = max(timing.waiting_share for timing in with_chosen)
        message += f" With these settings, others wait for up to {longest_wait:.0%} of the time."
    message += " Look at its storage, its share of the data and what else it runs."
    return LAGGING_RANK.finding(message)
