"""Says what limits the loader now, and how many workers a given training step needs.

`explain` goes through the possible limits in a fixed order, and names the first that fits: the training step,
a run too short for workers, the sampler, the cost of having workers, and last the cost of the samples.
"""

import math
from dataclasses import dataclass, replace

from loadertune.findings.bottlenecks import (
    LIMITED_BY_CPU,
    LIMITED_BY_HANDOVER,
    LIMITED_BY_SAMPLER,
    LIMITED_BY_START_UP,
    LIMITED_BY_STEP,
    LIMITED_BY_STORAGE,
    LIMITED_BY_STRAGGLERS,
)
from loadertune.protocol.reading import TimeSpent
from loadertune.remedies import cache_of, wraps
from loadertune.remedies.costs import LARGE_BATCH, Costs
from loadertune.results import Estimate, Finding, Workload, is_busy
from loadertune.units import counted, format_bytes, format_seconds, quoted

_IN_THE_USERS_CODE = (LIMITED_BY_CPU, LIMITED_BY_STORAGE, LIMITED_BY_STRAGGLERS)

# Loading is hidden behind the step if training waits for less than this share of the run.
_HIDDEN_SHARE = 0.05
# Taking a batch costs about this many seconds whatever the settings, which shows beside a very short step.
_UNAVOIDABLE_SECONDS = 0.0002
# If training waits for this share of the run though workers keep up, their start or the hand-over is named.
_NOTABLE_SHARE = 0.2
# No worker can repay its start in a run of fewer seconds than this.
_TOO_SHORT_FOR_WORKERS = 0.1
# Start-up is the limit if starting and stopping the workers takes more than this share of their run.
_START_UP_SHARE = 0.4
# Receiving a batch is cheap if it takes less than this share of the time between batches.
_CHEAP_RECEIVING_SHARE = 0.35
# CPU is the limit if a batch computes this many times as long as it waits, or uses this share of the cores.
_MOSTLY_COMPUTING_RATIO = 1.5
_FULL_CORES_SHARE = 0.8
_MOST_SIZING_ROWS = 5
_SIZING_HEADROOM = 1.1  # Workers keep up with a step that is this many times their time between batches.
_CLEARLY_SHORTER_STEP = 0.75


@dataclass(frozen=True)
class Facts:
    """The figures from which `explain` names the bottleneck. All times are for one batch."""

    workload: Workload
    costs: Costs
    cpus: float
    busy_cpus: float
    chosen: Estimate
    with_workers: Estimate | None  # The best setting that has workers.
    making_seconds: float  # The CPU time that making a batch takes.
    handover_seconds: float  # The CPU time that workers add, in sending and in receiving.
    receive_seconds: float
    straggler_share: float
    keeps_up: bool  # True if the chosen workers supply batches faster than the step uses them.


def explain(facts: Facts) -> Finding | None:
    """Returns the finding that names what limits the run with the chosen settings, or None if unclear.

    It names the first of these that fits: the training step, a run too short for workers, the sampler,
    starting workers, sending batches from them, a few slow batches, CPU, and storage.
    """
    workload = facts.workload
    run_seconds = facts.chosen.projected_seconds
    waiting_share = 1 - workload.training_seconds / run_seconds

    if workload.step_seconds:
        unavoidable_share = min(0.1, _UNAVOIDABLE_SECONDS / workload.step_seconds)
        if waiting_share < _HIDDEN_SHARE + unavoidable_share:
            return LIMITED_BY_STEP.finding(
                "The training step is the limit, and loading is no problem: it adds"
                f" {max(waiting_share, 0):.0%} to the run."
            )

    if facts.keeps_up and waiting_share < _NOTABLE_SHARE:
        return LIMITED_BY_STEP.finding(
            "The training step is the limit: these workers keep up with it. Starting them and receiving"
            f" their batches adds {waiting_share:.0%} to the run."
        )

    if facts.chosen.settings.num_workers == 0 and run_seconds < _TOO_SHORT_FOR_WORKERS:
        return LIMITED_BY_START_UP.finding(
            f"Start-up is the limit: all the loading takes {format_seconds(run_seconds)}, which"
            " is too little to make up for starting a worker."
        )

    waiting_seconds = waiting_share * run_seconds
    if workload.epochs * workload.sampler_seconds > waiting_seconds / 2:
        return LIMITED_BY_SAMPLER.finding(
            f"The sampler is the limit: it takes {format_seconds(workload.sampler_seconds)} an epoch."
        )

    for find_limit in (_start_up, _handover, _stragglers, _cpu, _storage):
        finding = find_limit(facts)
        if finding:
            return finding
    return None


def _start_up(facts: Facts) -> Finding | None:
    """Returns a finding if starting and stopping workers takes a large part of the run, or else None.

    It looks at the chosen settings, or at the best with workers if the chosen ones have none. `costs.cold` is
    the cost of a batch that has not been read before.
    """
    best = facts.with_workers
    if best is None:
        return None
    starts = facts.workload.epochs
    if best.settings.persistent_workers:
        starts = 1
    # A start lasts until the first batch, whose loading is no cost of having workers.
    first_batches = starts * facts.costs.cold.seconds
    fixed_seconds = max(0.0, best.run_start_seconds - first_batches) + best.run_shutdown_seconds
    if fixed_seconds <= _START_UP_SHARE * best.projected_seconds:
        return None
    return LIMITED_BY_START_UP.finding(
        f"Start-up is the limit: starting and stopping {counted(best.settings.num_workers, 'worker')}"
        f" takes {format_seconds(fixed_seconds)} of a {format_seconds(best.projected_seconds)} run."
        " A longer run would repay more workers."
    )


def _handover(facts: Facts) -> Finding | None:
    """Returns a finding if sending batches from the workers to the training process is the main cost.

    The result is None if making a batch, or waiting on storage, matters more. `costs.cold` is the cost of a
    batch that has not been read before.
    """
    best = facts.with_workers
    if best is None:
        return None
    wait_seconds = best.batch_seconds - facts.workload.step_seconds
    if facts.handover_seconds < max(facts.making_seconds, wait_seconds) / 2:
        return None
    receiving_is_cheap = facts.receive_seconds < _CHEAP_RECEIVING_SHARE * best.batch_seconds
    if receiving_is_cheap and facts.costs.cold.storage_wait > facts.costs.cold.cpu:
        return None

    batch = facts.workload.batch
    if batch.bytes < LARGE_BATCH:
        advice = "To go faster, return fewer tensors, or use larger batches."
    else:
        advice = "To go faster, send less: smaller types, or crops."
    return LIMITED_BY_HANDOVER.finding(
        f"The hand-over is the limit: with workers a batch ({counted(batch.tensors, 'tensor')},"
        f" {format_bytes(batch.bytes)}) costs {format_seconds(facts.handover_seconds)} of extra CPU,"
        f" and making it {format_seconds(facts.making_seconds)}. {advice}"
        " `loadertune handoff` times each way."
    )


def _stragglers(facts: Facts) -> Finding | None:
    """Returns a finding if an IterableDataset's pauses, or a few very slow batches, hold the loader up."""
    if facts.workload.stream and facts.costs.pause:
        return LIMITED_BY_STRAGGLERS.finding(
            f"The stream is the limit: it pauses for {format_seconds(facts.costs.pause)} every"
            f" {counted(round(facts.costs.pause_every), 'batch')}. To go faster, read smaller blocks, or read"
            " the next one ahead."
        )
    if facts.straggler_share:
        advice = "Speed those samples up."
        if facts.chosen.settings.in_order:
            advice = "Speed those samples up, or try --out-of-order."
        return LIMITED_BY_STRAGGLERS.finding(
            f"Stragglers are the limit: a few slow batches take {facts.straggler_share:.0%} of the loading"
            f" time, and later ones wait for them. {advice}"
        )
    return None


def _cpu(facts: Facts) -> Finding | None:
    """Returns a finding if making a batch is mostly computation, or if the workers keep the cores full.

    `costs.cold` is the cost of a batch that has not been read before, split into CPU time and waiting.
    """
    cost = facts.costs.cold
    mostly_computes = cost.cpu >= _MOSTLY_COMPUTING_RATIO * cost.storage_wait
    cores_used = cost.cpu * facts.workload.batches / max(facts.chosen.epoch_seconds, 1e-9)
    fills_the_cores = cores_used > _FULL_CORES_SHARE * facts.cpus
    if not (mostly_computes or fills_the_cores):
        return None
    cores = "cores"
    if facts.cpus == 1:
        cores = "core"
    batch = "a batch"
    advice = "To go faster, do less for each sample: precompute it, or move it to the GPU."
    if cache_of(facts.chosen.settings):
        batch = "a batch that is not cached yet"
        advice = "To go faster, move the work that the cache cannot keep to the GPU."
    return LIMITED_BY_CPU.finding(
        f"CPU is the limit: {batch} takes {format_seconds(facts.making_seconds)} of CPU time, and the"
        f" run has {round(facts.cpus, 2):g} {cores}. {advice}"
    )


def _storage(facts: Facts) -> Finding | None:
    """Returns the finding that loading waits on storage, unless a busy machine could explain the waiting.

    It is the last resort, once CPU and the other limits have been excluded. `costs.cold` is the cost of a
    batch that has not been read before, and its `core_wait` is the time spent waiting for a free core.
    """
    cost = facts.costs.cold
    # Only Linux tells waiting for a core from waiting on storage, so on a busy machine it may be either.
    may_wait_for_cores = is_busy(facts.busy_cpus, facts.cpus) and not cost.core_wait
    if may_wait_for_cores and cost.storage_wait < 10 * cost.cpu:
        return None

    if wraps(facts.chosen.settings):
        advice = "To go faster, keep a local copy."
    else:
        advice = "To go faster, fetch a batch's samples together (`__getitems__`), or keep a local copy."
    return LIMITED_BY_STORAGE.finding(
        f"Waiting on storage is the limit: a batch takes {format_seconds(cost.seconds)},"
        f" {cost.storage_wait / cost.seconds:.0%} of it idle. {advice}"
    )


def is_worth_a_profile(finding: Finding) -> bool:
    """Returns True if this bottleneck is one about which a profile of the dataset could say more."""
    return _is_in_the_users_code(finding) or LIMITED_BY_HANDOVER.matches(finding)


def _is_in_the_users_code(finding: Finding) -> bool:
    """Returns True if this bottleneck lies in the dataset's own code: CPU, storage or slow samples."""
    return any(kind.matches(finding) for kind in _IN_THE_USERS_CODE)


def with_details(finding: Finding, spent: TimeSpent, workload: Workload) -> Finding:
    """Returns the finding about the bottleneck, with what a profile of the dataset showed.

    That is the slowest functions and transforms, and any fields of a batch whose values would fit in uint8
    (`widened`).
    """
    details = []
    if spent.functions and _is_in_the_users_code(finding):
        functions = [f"{hotspot.function} {hotspot.share:.0%}" for hotspot in spent.functions]
        function_list = ", ".join(functions)
        details.append(f"Most time: {function_list}.")
    if spent.transforms and _is_in_the_users_code(finding):
        transforms = [f"{name} {format_seconds(seconds)}" for name, seconds in spent.transforms]
        transform_list = ", ".join(transforms)
        details.append(f"Transforms, for a sample: {transform_list}.")

    batch_bytes = workload.batch.bytes
    saved_bytes = sum(saved for _, saved in spent.widened)
    if LARGE_BATCH < saved_bytes < batch_bytes:
        fields = quoted([field for field, _ in spent.widened])
        details.append(
            f"The values in {fields} would fit in uint8. Send them so, and convert them on the device, to"
            f" shrink a batch from {format_bytes(batch_bytes)} to {format_bytes(batch_bytes - saved_bytes)}."
        )
    return replace(finding, details=" ".join(details))


def sizing(estimates: list[Estimate]) -> tuple[tuple[float, int], ...]:
    """Returns the table that tells a user who gave no step time how many workers a given step needs.

    Each row has a training step's seconds and the fewest workers that keep up with it, longest step first.
    """
    rows: list[tuple[float, int]] = []
    previous_step = math.inf
    for workers, batch_seconds in sorted(_batch_seconds_by_workers(estimates).items()):
        if workers == 0:
            # Without workers nothing overlaps, so the step has to dwarf the loading.
            step = _rounded_up(batch_seconds / _HIDDEN_SHARE)
        else:
            step = _rounded_up(batch_seconds * _SIZING_HEADROOM)
        # More workers earn a row only if they serve a clearly shorter step.
        if step < _CLEARLY_SHORTER_STEP * previous_step:
            rows.append((step, workers))
            previous_step = step

    if len(rows) <= _MOST_SIZING_ROWS:
        return tuple(rows)
    # Keep the first row, and every second one counting back from the last.
    first, *rest = rows
    every_second_from_the_last = rest[::-2]
    kept = every_second_from_the_last[: _MOST_SIZING_ROWS - 1]
    return (first, *reversed(kept))


def _batch_seconds_by_workers(estimates: list[Estimate]) -> dict[int, float]:
    """Returns the time between batches for each worker count, measured or inferred from a larger one."""
    fastest: dict[int, float] = {}
    for estimate in estimates:
        workers = estimate.settings.num_workers
        # One worker without a trial is only the calibration of a start.
        is_calibration = workers == 1 and not estimate.trials
        if estimate.eligible and estimate.batch_seconds and not is_calibration:
            fastest[workers] = min(fastest.get(workers, math.inf), estimate.batch_seconds)

    # Nothing scales better than linearly, though an epoch with few batches can make it look so.
    without_workers = fastest.get(0, 0.0)
    for workers, seconds in fastest.items():
        fastest[workers] = max(seconds, without_workers / max(1, workers))

    # Fill in the smaller powers of two. A worker is taken to be no slower when there are fewer of them.
    for workers, seconds in list(fastest.items()):
        fewer = 1
        while fewer < workers:
            fastest.setdefault(fewer, seconds * workers / fewer)
            fewer *= 2
    return fastest


def _rounded_up(seconds: float) -> float:
    """Rounds up to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return math.ceil(seconds / unit) * unit
