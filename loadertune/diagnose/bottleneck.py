"""What limits the loader now, and how many workers a given training step needs."""

import math
from dataclasses import dataclass

from loadertune.model.costs import LARGE_BATCH, Costs
from loadertune.model.reading import TimeSpent
from loadertune.model.units import counted, format_bytes, format_seconds, quoted
from loadertune.remedies import wraps
from loadertune.results import Estimate, Finding, Workload, is_busy

OWN_CODE = ("limited-by-cpu", "limited-by-storage", "limited-by-stragglers")
WORTH_A_PROFILE = (*OWN_CODE, "limited-by-handover")
_HIDDEN = 0.05
_KEEPS_UP = 0.2  # of the run; past this, the starts or the hand-over are worth naming


@dataclass(frozen=True)
class Facts:
    """Seconds are for one batch."""

    workload: Workload
    costs: Costs
    cpus: float
    busy_cpus: float
    chosen: Estimate
    with_workers: Estimate | None  # the best that has any
    making_seconds: float  # of CPU
    handover_seconds: float  # the CPU that workers add, on both sides
    receive_seconds: float
    straggler_share: float
    keeps_up: bool  # the chosen workers supply batches faster than the step uses them


def explain(facts: Facts) -> Finding | None:
    workload, chosen = facts.workload, facts.chosen
    waiting = 1 - workload.training_seconds / chosen.projected_seconds
    if workload.step_seconds and waiting < _HIDDEN + min(0.1, 0.0002 / workload.step_seconds):
        added = f"it adds {max(waiting, 0):.0%} to the run"
        message = f"The training step is the limit, and loading is no problem: {added}."
        return Finding("limited-by-step", message)
    if facts.keeps_up and waiting < _KEEPS_UP:
        message = (
            "The training step is the limit: these workers keep up with it. Starting them and taking their"
            f" batches over adds {waiting:.0%} to the run."
        )
        return Finding("limited-by-step", message)
    if not chosen.settings.num_workers and chosen.projected_seconds < 0.1:
        message = (
            f"Start-up is the limit: all the loading takes {format_seconds(chosen.projected_seconds)}, which"
            " no worker could repay."
        )
        return Finding("limited-by-start-up", message)
    if workload.epochs * workload.sampler_seconds > waiting * chosen.projected_seconds / 2:
        message = f"The sampler is the limit: it takes {format_seconds(workload.sampler_seconds)} an epoch."
        return Finding("limited-by-sampler", message)
    return _cost_of_workers(facts) or _cost_of_samples(facts)


def _cost_of_samples(facts: Facts) -> Finding | None:
    cost, cpus = facts.costs.cold, facts.cpus
    if facts.workload.stream and facts.costs.pause:
        message = (
            f"The stream is the limit: it pauses for {format_seconds(facts.costs.pause)} every"
            f" {counted(round(facts.costs.pause_every), 'batch')}. Next, read smaller blocks, or read"
            " the next one ahead."
        )
        return Finding("limited-by-stragglers", message)
    if share := facts.straggler_share:
        message = (
            f"Stragglers are the limit: a few slow batches take {share:.0%} of the loading time, and later"
            " ones wait for them. "
        )
        return Finding("limited-by-stragglers", message + "Speed those samples up, or try --out-of-order.")
    cores_used = cost.cpu * facts.workload.batches / max(facts.chosen.epoch_seconds, 1e-9)
    if cost.cpu >= 1.5 * cost.storage_wait or cores_used > 0.8 * cpus:
        message = (
            f"CPU is the limit: a batch takes {format_seconds(facts.making_seconds)} of it, with"
            f" {round(cpus, 2):g} core{'s' * (cpus != 1)} to share. "
        )
        advice = "Next, do less for each sample: precompute it, or move it to the GPU."
        return Finding("limited-by-cpu", message + advice)
    if is_busy(facts.busy_cpus, cpus) and not cost.core_wait and cost.storage_wait < 10 * cost.cpu:
        return None  # off Linux, waiting for a core looks just the same
    message = (
        f"Waiting on storage is the limit: a batch takes {format_seconds(cost.seconds)},"
        f" {cost.storage_wait / cost.seconds:.0%} of it idle. "
    )
    together = "fetch a batch's samples together (`__getitems__`), or " * (not wraps(facts.chosen.settings))
    advice = f"Next, {together}keep a local copy."
    return Finding("limited-by-storage", message + advice)


def _cost_of_workers(facts: Facts) -> Finding | None:
    best, workload = facts.with_workers, facts.workload
    if best is None:
        return None
    starts = 1 if best.settings.persistent_workers else workload.epochs
    fixed = max(0.0, best.run_start_seconds - starts * facts.costs.cold.seconds) + best.run_shutdown_seconds
    if fixed > 0.4 * best.projected_seconds:
        message = (
            f"Start-up is the limit: starting and stopping {counted(best.settings.num_workers, 'worker')}"
            f" takes {format_seconds(fixed)} of a {format_seconds(best.projected_seconds)} run. "
        )
        return Finding("limited-by-start-up", message + "A longer run would repay more workers.")
    if facts.handover_seconds < max(facts.making_seconds, best.batch_seconds - workload.step_seconds) / 2:
        return None
    cold = facts.costs.cold
    if facts.receive_seconds < 0.35 * best.batch_seconds and cold.storage_wait > cold.cpu:
        return None
    batch = workload.batch
    advice = "Next, send less: smaller types, or crops."
    if batch.bytes < LARGE_BATCH:
        advice = "Next, return fewer tensors, or use larger batches."
    message = (
        f"The hand-over is the limit: with workers a batch ({counted(batch.tensors, 'tensor')},"
        f" {format_bytes(batch.bytes)}) costs {format_seconds(facts.handover_seconds)} of extra CPU,"
        f" and making it {format_seconds(facts.making_seconds)}. "
    )
    return Finding("limited-by-handover", f"{message}{advice} `loadertune handoff` times each way.")


def with_details(finding: Finding, spent: TimeSpent, workload: Workload) -> Finding:
    message, sentences = finding.message, []
    if spent.functions and finding.code in OWN_CODE:
        sentences.append(f"Most time: {', '.join(f'{f.function} {f.share:.0%}' for f in spent.functions)}.")
    if spent.transforms and finding.code in OWN_CODE:
        each = (f"{name} {format_seconds(seconds)}" for name, seconds in spent.transforms)
        sentences.append(f"Transforms, for a sample: {', '.join(each)}.")
    size, saved = workload.batch.bytes, sum(saved for _, saved in spent.widened)
    if size > saved > LARGE_BATCH:
        fields, smaller = quoted([field for field, _ in spent.widened]), format_bytes(size - saved)
        message += (
            f" {fields} has only 8 bits a value: sent as uint8 and converted on the device, a batch would be"
            f" {smaller}, not {format_bytes(size)}."
        )
    return Finding(finding.code, message, details=" ".join(sentences))


def sizing(estimates: list[Estimate]) -> tuple[tuple[float, int], ...]:
    """Steps, longest first, with the fewest workers that keep up with each."""
    rates: dict[int, float] = {}
    for estimate in estimates:
        workers = estimate.settings.num_workers
        if estimate.eligible and estimate.batch_seconds and (estimate.trials or workers != 1):
            rates[workers] = min(rates.get(workers, math.inf), estimate.batch_seconds)
    alone = rates.get(0, 0.0)  # a short epoch has too few waves to show that nothing beats linear
    rates = {workers: max(rate, alone / max(1, workers)) for workers, rate in rates.items()}
    for workers, rate in list(rates.items()):
        for fewer in (1 << power for power in range(workers.bit_length())):
            rates.setdefault(fewer, rate * workers / fewer)  # each of fewer workers does at least as much
    rows: list[tuple[float, int]] = []
    for workers, rate in sorted(rates.items()):
        step = _rounded_up(rate * 1.1 if workers else rate / _HIDDEN)  # without workers, nothing overlaps
        if not rows or step < 0.75 * rows[-1][0]:
            rows.append((step, workers))
    return tuple(rows if len(rows) <= 5 else [rows[0], *rows[:0:-2][:4][::-1]])


def _rounded_up(seconds: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return math.ceil(seconds / unit) * unit
