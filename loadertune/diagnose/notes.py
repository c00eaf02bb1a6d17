"""What the recommendation changes, and what its figures rest on. Each note appears only where it applies."""

from collections.abc import Iterator

from loadertune.model.costs import Costs
from loadertune.model.units import format_number, format_seconds
from loadertune.results import Finding, Machine, Node, Settings, Trial, Workload, is_busy
from loadertune.results.trial import rank_timings_of

_SLOW_SAMPLER = 0.5  # seconds an epoch
_LAGS = 1.3


def side_effects(chosen: Settings, workload: Workload) -> Iterator[Finding]:
    baseline, batch_size = workload.baseline, workload.batch_size
    other_count = chosen.num_workers != baseline.num_workers
    is_seeded_shuffle = workload.seeded and workload.shuffled
    if is_seeded_shuffle and workload.epochs > 1 and chosen.persistent_workers != baseline.persistent_workers:
        message = (
            "Changing `persistent_workers` changes a seeded run's order from its second epoch on. It stays"
            " repeatable."
        )
        yield Finding("seeded-order", message)
    if workload.checkpoints and other_count:
        message = (
            "This loader's `state_dict` may load only under the count it was saved with,"
            f" {baseline.num_workers} workers. Switch between runs."
        )
        yield Finding("checkpoint-workers", message)
    if workload.stream and workload.drop_last and batch_size and other_count and chosen.num_workers > 1:
        most = chosen.num_workers * (batch_size - 1)
        message = f"With `drop_last`, each worker drops its own short batch: up to {most:,} samples an epoch."
        yield Finding("dropped-tail", message)
    if not chosen.in_order and baseline.in_order:
        message = "the order of batches depends on timing, so a seeded run is not repeatable"
        yield Finding("out-of-order", f"With `in_order=False` {message}.")
    if workload.cache and workload.epochs > 1:
        message = (
            f"The dataset keeps what it loads in `{workload.cache}`, and each worker fills its"
            " own. Later epochs assume that all of it is kept."
        )
        yield Finding("own-cache", message)


def conditions(
    machine: Machine, workload: Workload, costs: Costs | None, run_seconds: float | None
) -> Iterator[Finding]:
    if is_busy(machine.busy_cpus, machine.cpus):
        message = (
            f"Other programs kept {machine.busy_cpus:g} of the {machine.cpus:g} cores busy, so these times"
            " are slower and noisier than an idle machine's. If training will not share it, tune again when"
            " it is idle."
        )
        yield Finding("busy-machine", message, "problem")
    if workload.shared_cache and costs:
        later = {
            "fits": " Later ones are projected warm, since the data fits in the cache.",
            "too-large": " So are later ones, since they would not find their data in memory.",
        }[workload.shared_cache]
        message = (
            f"A batch takes {format_seconds(costs.cold.seconds)} cold, and"
            f" {format_seconds(costs.warm.seconds)} once it has been read. The first epoch is projected from"
            " cold reads."
        )
        yield Finding("cold-reads", message + later * (workload.epochs > 1))
    if workload.drifts:
        message = (
            "Samples cost more in one part of the epoch than in another, so trials drew batches from all"
            " over it. The projection is rougher than usual."
        )
        yield Finding("uneven-epoch", message)
    seconds = workload.sampler_seconds
    is_much_of_the_run = run_seconds and seconds > 0.05 and workload.epochs * seconds > 0.1 * run_seconds
    if seconds > _SLOW_SAMPLER or is_much_of_the_run:
        is_spread = seconds > 2 * workload.shuffle_seconds
        when = "an epoch, spread over its batches" if is_spread else "once an epoch"
        message = (
            f"The sampler, {workload.sampler}, takes {format_seconds(seconds)} {when}. It runs in the"
            " training process, where no worker can help."
        )
        yield Finding("slow-sampler", message)


def lagging_rank(
    trials: list[Trial], chosen: Settings, nodes: tuple[Node, ...], workload: Workload
) -> Finding | None:
    alone = [pace.loading_seconds(workload.step_seconds) for pace in rank_timings_of(trials, Settings())]
    if not alone or max(alone) < _LAGS * min(alone) + 0.001:
        return None
    by_node = len(nodes) > 1
    groups = [node.ranks for node in nodes] if by_node else [(rank,) for rank in range(len(alone))]
    seconds = [sum(alone[rank] for rank in group) / len(group) for group in groups]
    slow = seconds.index(max(seconds))
    if seconds[slow] < _LAGS * min(seconds):
        return None
    who = f"Node {slow} ({nodes[slow].name})" if by_node else f"Rank {slow}"
    message = (
        f"{who} lags: without workers it loads a batch in {format_seconds(seconds[slow])},"
        f" {format_number(seconds[slow] / max(min(seconds), 1e-6))} times as long as the fastest."
    )
    if paces := rank_timings_of(trials, chosen):
        most = max(rank.waiting_share for rank in paces)
        message += f" With these settings, others wait for up to {most:.0%} of the time."
    advice = "Look at its storage, its share of the data and what else it runs."
    return Finding("lagging-rank", f"{message} {advice}")
