"""What limits the loader now, and how many workers a given training step needs."""

import math

from loadertune.diagnose import symptoms
from loadertune.model.finding import Finding
from loadertune.model.reading import Hotspot
from loadertune.model.result import Estimate
from loadertune.model.trial import Trial
from loadertune.model.units import counted, format_bytes, format_seconds
from loadertune.model.workload import Workload

OWN_CODE = ("limited-by-cpu", "limited-by-storage", "limited-by-stragglers")
_HIDDEN = 0.05


def explain(
    chosen: Estimate, estimates: list[Estimate], trials: list[Trial], workload: Workload, cpus: float
) -> Finding | None:
    def trial_of(estimate: Estimate) -> Trial:
        own = [t for t in trials if t.ok and t.settings == estimate.settings]
        return max(own, key=lambda trial: (trial.usage is not None, trial.epochs[0].batches))

    waiting = 1 - workload.training_seconds / chosen.projected_seconds
    if workload.step_seconds and waiting < _HIDDEN + min(0.1, 0.0002 / workload.step_seconds):
        message = (
            f"The training step is the limit, and loading is no problem: it adds {max(waiting, 0):.0%} to the"
            " run."
        )
        return Finding("limited-by-step", message)
    in_process = next((estimate for estimate in estimates if not estimate.settings.num_workers), None)
    if in_process is None:
        return None
    alone = trial_of(in_process)
    loading = max(in_process.batch_seconds - workload.step_seconds, 1e-9)
    searched = {trial.settings for trial in trials if trial.purpose == "search"}
    with_workers = [e for e in estimates if e.settings.num_workers and e.eligible and e.settings in searched]
    best = (
        chosen
        if chosen.settings.num_workers
        else min(with_workers, key=lambda e: e.projected_seconds, default=None)
    )
    if best is None and chosen.projected_seconds < 0.1:
        message = (
            f"Start-up is the limit: all the loading takes {format_seconds(chosen.projected_seconds)}, which"
            " no worker could repay."
        )
        return Finding("limited-by-start-up", message)
    busy = symptoms.cores_busy(alone, workload)
    busy = busy if workload.threaded else min(busy, 1.0)  # torch's idle threads spin
    if best and (finding := _cost_of_workers(best, trial_of(best), loading, busy, workload)):
        return finding
    if share := symptoms.straggler_share(alone):
        message = (
            f"Stragglers are the limit: a few slow batches take {share:.0%} of the loading time, and later"
            " ones wait for them. "
        )
        return Finding("limited-by-stragglers", message + "Speed those samples up, or try --out-of-order.")
    used = sum(symptoms.cpu_per_batch(trial_of(chosen))) / max(chosen.batch_seconds, 1e-9)
    if busy >= 0.6 or (chosen.settings.multiprocessing_context == "fork" and used > 0.8 * cpus):
        message = (
            f"CPU is the limit: a batch takes {format_seconds(loading * busy)} of it, with"
            f" {round(cpus, 2):g} core{'s' * (cpus != 1)} to share. "
        )
        return Finding(
            "limited-by-cpu", message + "Next, do less for each sample: precompute it, or move it to the GPU."
        )
    message = (
        f"Waiting on storage is the limit: a batch takes {format_seconds(loading)}, {1 - busy:.0%} of it"
        " idle. "
    )
    return Finding(
        "limited-by-storage",
        message + "Next, fetch a batch's samples together (`__getitems__`), or keep a local copy.",
    )


def _cost_of_workers(
    best: Estimate, trial: Trial, loading: float, busy: float, workload: Workload
) -> Finding | None:
    starts = 1 if best.settings.persistent_workers else workload.epochs
    fixed = max(0.0, best.run_start_seconds - starts * loading) + best.run_shutdown_seconds
    if fixed > 0.4 * best.projected_seconds:
        message = (
            f"Start-up is the limit: starting and stopping {counted(best.settings.num_workers, 'worker')}"
            f" takes {format_seconds(fixed)} of a {format_seconds(best.projected_seconds)} run. "
        )
        return Finding("limited-by-start-up", message + "A longer run would repay more workers.")
    receiving, in_workers = symptoms.cpu_per_batch(trial)
    forked = best.settings.multiprocessing_context == "fork"  # others' CPU time includes their imports
    extra = receiving + max(0.0, in_workers - loading * busy if forked else 0.0)
    slower = (
        best.batch_seconds - workload.step_seconds > 0.7 * loading
        and busy > 0.6
        and "one-thread" not in best.settings.remedies
    )
    if (symptoms.handover_bound(trial) and extra > loading * busy / 2) or (
        slower and workload.batch.bytes > 1 << 23
    ):
        batch = workload.batch
        advice = (
            "Next, return fewer tensors, or use larger batches."
            if batch.bytes < 1 << 20
            else "Next, send smaller types (uint8) and convert on the device."
        )
        message = (
            f"The hand-over is the limit: with workers a batch ({counted(batch.tensors, 'tensor')},"
            f" {format_bytes(batch.bytes)}) costs {format_seconds(extra)} of extra CPU, and making it"
            f" {format_seconds(loading * busy)}. "
        )
        return Finding("limited-by-handover", f"{message}{advice} `loadertune handoff` times each way.")
    return None


def with_hotspots(finding: Finding, hotspots: list[Hotspot]) -> Finding:
    listed = ", ".join(f"{spot.function} {spot.share:.0%}" for spot in hotspots)
    return Finding(finding.code, f"{finding.message} Most time: {listed}.") if listed else finding


def sizing(estimates: list[Estimate]) -> tuple[tuple[float, int], ...]:
    """Steps, longest first, with the fewest workers that keep up with each."""
    rates: dict[int, float] = {}
    for estimate in estimates:
        if estimate.eligible and estimate.batch_seconds:
            workers = estimate.settings.num_workers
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
