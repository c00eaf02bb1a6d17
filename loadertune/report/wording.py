"""The sentences and rows that every kind of report shares."""

from dataclasses import replace

from loadertune.model.options import ALLOWABLE
from loadertune.model.units import counted, format_bytes, format_number, format_seconds, listed
from loadertune.remedies import could_change_the_data
from loadertune.results import CONTEXTS, Estimate, Finding, Machine, Result, Settings
from loadertune.results.trial import rank_timings_of

COLUMNS = ("Start", "Epoch", "Shutdown", "Memory", "Run")
PARTS = ("start", "load", "shutdown")
_PLATFORMS = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}
_MOST_ROWS = 6


def platform_name(platform: str) -> str:
    return _PLATFORMS.get(platform, platform)


def place(machine: Machine) -> str:
    real = platform_name(machine.platform)
    return f"{platform_name(machine.rules_of)} rules, emulated on {real}" if machine.like else real


def machine_line(machine: Machine) -> str:
    held = "" if machine.cpus_limited_by == "the machine" else f" (by {machine.cpus_limited_by})"
    cores = f"{machine.cpus:g} core{'s' * (machine.cpus != 1)}{held}"
    versions = f"Python {machine.python}, torch {machine.torch}"
    return f"{place(machine)}, {cores}, {format_bytes(machine.memory_total)}, {versions}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 1.2 else f"{format_number(ratio)}×"


def against_baseline(result: Result) -> list[Finding]:
    return [finding for finding in result.findings if finding.rules_out(result.baseline.settings)]


def against_every_worker(result: Result) -> list[Finding]:
    """Notes that ask nothing on Linux, which can fork, but leave macOS and Windows no workers."""
    cannot_fork = result.machine.rules_of in ("darwin", "win32")
    return [f for f in result.findings if cannot_fork and f.code in ("defined-in-main", "no-main-guard")]


def role(other: Result) -> str:
    return f"{'second training' if other.workload.also_trains else 'validation'} loader"


def waiting(result: Result) -> str | None:
    """For a script, how much of its run goes to loading."""
    workload, ours, theirs = result.workload, result.recommendation, result.baseline
    if not (workload.site and workload.step_seconds and ours.projected_seconds and theirs.projected_seconds):
        return None
    runs = theirs.projected_seconds, ours.projected_seconds
    training = min(workload.training_seconds, *runs)
    now, then = (1 - training / seconds for seconds in runs)
    waits = f"Training waits for data {now:.0%} of the time now"
    if ours.settings == theirs.settings or any(other.workload.also_trains for other in result.other_loaders):
        return f"{waits}."
    return f"{waits}, and would wait {then:.0%}."


def by_urgency(result: Result) -> list[Finding]:
    """What rules the user's own settings out comes first."""
    own = sorted(
        result.findings, key=lambda f: (not f.rules_out(result.baseline.settings), f.level != "problem")
    )
    leading = len(against_baseline(result))
    return [*own[:leading], *_problems_of_other_loaders(result), *own[leading:]]


def _problems_of_other_loaders(result: Result) -> list[Finding]:
    return [
        replace(finding, message=f"In the {role(other)}: {finding.message}")
        for other in result.other_loaders
        for finding in other.findings
        if finding.level == "problem"
        and finding not in result.findings
        and not finding.code.startswith(("busy", "budget"))
    ]


NODE_COLUMNS = ("Ranks", "Cores", "Free", "Batch alone", "Waits")


def node_rows(result: Result) -> list[tuple[str, list[str]]]:
    """A batch's loading time without workers, and the share of time spent waiting for other ranks."""
    alone, chosen = (rank_timings_of(result.trials, s) for s in (Settings(), result.recommendation.settings))
    rows = []
    for number, node in enumerate(result.nodes):
        own = [timing for rank, timing in enumerate(alone) if rank in node.ranks]
        loading = [timing.loading_seconds(result.workload.step_seconds) for timing in own]
        waits = [pace.waiting_share for rank, pace in enumerate(chosen) if rank in node.ranks]
        cells = [
            str(len(node.ranks)),
            f"{node.machine.cpus:g}",
            format_bytes(node.machine.memory_free),
            format_seconds(max(loading)) if loading else "-",
            f"{min(waits):.0%}" if waits else "-",
        ]
        rows.append((f"{number} ({node.name})", cells))
    return rows


def worth_comparing(result: Result) -> list[Estimate]:
    """The answer, the baseline, the fastest, the best of each start method, then other worker counts."""
    ranked = sorted(result.estimates, key=lambda estimate: estimate.projected_seconds)
    if real := [estimate for estimate in ranked if estimate.real_steps]:
        return real  # a stand-in's figures do not compare with these
    eligible = [
        estimate
        for estimate in ranked
        if estimate.eligible and estimate.trials and not _is_a_probe(estimate, result)
    ]
    choices = result.recommendation, result.baseline
    rows = [*(result.estimate_of(choice.settings) for choice in choices), *eligible[:1]]
    kept = [row for row in dict.fromkeys(rows) if row]
    most = result.recommendation.settings.num_workers
    for aspect in ("multiprocessing_context", "num_workers"):
        for estimate in sorted(eligible, key=lambda e: e.settings.num_workers > most):
            if len(kept) < _MOST_ROWS and all(
                getattr(estimate.settings, aspect) != getattr(row.settings, aspect) for row in kept
            ):
                kept.append(estimate)
    return sorted(kept, key=lambda estimate: estimate.projected_seconds)


def _is_a_probe(estimate: Estimate, result: Result) -> bool:
    """Files from 299a835 timed one worker of each start method, to learn what a start costs."""
    return estimate.settings.num_workers == 1 and all(
        trial.purpose == "probe" for trial in result.trials if trial.settings == estimate.settings
    )


def probes(result: Result) -> str | None:
    found = {context: result.estimate_of(Settings(1, context)) for context in CONTEXTS}
    costs = [
        f"{format_seconds(probe.start_seconds)} and {format_seconds(probe.shutdown_seconds)} with {context}"
        for context, probe in found.items()
        if probe
    ]
    return f"One worker's start and shutdown take {'; '.join(costs)}." if costs else None


def label(estimate: Estimate, result: Result) -> str:
    applies = {
        "baseline": estimate.settings == result.baseline.settings,
        "ruled out": not estimate.eligible,
        "predicted": estimate.predicted,
    }
    tags = [tag for tag, is_so in applies.items() if is_so]
    return f"{estimate.settings} ({', '.join(tags)})" if tags else str(estimate.settings)


def figures(estimate: Estimate) -> list[str]:
    """One for each of COLUMNS."""
    return [
        format_seconds(estimate.start_seconds),
        format_seconds(estimate.epoch_seconds),
        format_seconds(estimate.shutdown_seconds) if estimate.settings.num_workers else "-",
        format_bytes(estimate.memory_bytes) if estimate.memory_bytes else "-",
        format_seconds(estimate.projected_seconds),
    ]


def parts(estimate: Estimate) -> tuple[float, float, float]:
    """The run's seconds in each of PARTS."""
    start = estimate.run_start_seconds if estimate.settings.num_workers else 0.0
    shutdown = estimate.run_shutdown_seconds
    return start, max(0.0, estimate.projected_seconds - start - shutdown), shutdown


def finding_text(finding: Finding, details: bool = True) -> str:
    parts = [finding.message, finding.details * details]
    if (speedup := finding.speedup_if_fixed) is not None:
        gain = f"Fixed, the run could be {times(speedup)} faster."
        parts.append(gain if speedup > 1.1 else "Fixing it would gain little speed.")
    return " ".join(filter(None, parts))


def assumptions_in_brief(result: Result) -> str:
    """Only what the user did not give, and a script did not show."""
    workload = result.workload
    step = f"a {format_seconds(workload.step_seconds)}" if workload.step_seconds else "no"
    assumed = {
        f"{counted(workload.epochs, 'epoch')} (--epochs)": not workload.epochs_from,
        f"{counted(workload.batches, 'batch')} an epoch (--batches)": workload.batches_from == "assumed",
        f"batches of {workload.batch_size} (--batch-size)": workload.batch_size and not workload.own_settings,
        f"{step} training step (--step-time)": not workload.step_batches,
        f"{workload.ranks} ranks": workload.ranks > 1,
    }
    named = [text for text, is_so in assumed.items() if is_so]
    return " ".join(filter(None, (f"Assumed {listed(named)}." * bool(named), _data_check(result))))


def _data_check(result: Result) -> str:
    """Beside a fault in the data, a bare "passed" would read as a clean bill for the dataset."""
    loaders = [
        own for own in (result, *result.other_loaders) if could_change_the_data(own.recommendation.settings)
    ]
    if not loaders or any(own.data_check != "passed" for own in loaders):
        return ""
    faults = [finding for own in loaders for finding in own.findings if finding.code in ALLOWABLE]
    if not faults:
        return "Data check passed."
    return f"These settings avoid {listed(list(dict.fromkeys(f.code for f in faults)))}." * all(
        f.bans for f in faults
    )


def assumptions(result: Result) -> str:
    workload = result.workload
    how = {"assumed": ", a guess", "counted": ", counted"}.get(workload.batches_from, "")
    size = f"of {workload.batch_size}" if workload.batch_size else "as the dataset gives them"
    size += "" if workload.own_settings else " (--batch-size)"
    step = f"{f'a {format_seconds(workload.step_seconds)}' if workload.step_seconds else 'no'} training step"
    if workload.step_batches:
        busy = f" that keeps {workload.step_cores:.1f} cores busy" * (workload.step_cores >= 0.05)
        step += f"{busy}, measured over {counted(workload.step_batches, 'batch')}"
    source = f"from {workload.epochs_from}; " if workload.epochs_from else ""
    text = (
        f"Assumed {counted(workload.epochs, 'epoch')} ({source}--epochs)"
        f" of {counted(workload.batches, 'batch')}{how}"
        f" (--batches) {size}, and {step} (--step-time)."
    )
    if workload.ranks > 1:
        text += f" Batches, workers and memory are for each of {workload.ranks} ranks (--ranks)"
        text += ", split by a DistributedSampler." if workload.sampler_added else "."
    return text


def method(result: Result) -> str:
    chosen, gain, machine = result.estimate_of(result.recommendation.settings), result.gain, result.machine
    parts = [f"{counted(len(result.trials), 'trial')} in {format_seconds(result.tuning_seconds)}"]
    if chosen:
        timed = "timed whole" if chosen.timed_whole else "sampled and projected"
        how = "predicted" if chosen.predicted else timed
        parts.append(f"the run was {how}")
    if gain:
        parts.append(
            f"the 90% interval rests on {counted(gain.rounds, 'interleaved round')}"
            if gain.interleaved
            else "the interval assumes usual noise, for want of interleaved rounds"
        )
    text = "; ".join(parts) + "."
    text = f"{text} {_data_check(result)}".rstrip()
    if device := machine.device or machine.accelerator:
        text += f" Times include the copy to {device}."
    return text + " pin_memory was not searched: no device that was used can pin." * (not machine.accelerator)


def sizing(result: Result) -> list[tuple[str, str]]:
    rows = [(format_seconds(step), str(workers)) for step, workers in result.sizing]
    return rows if len(rows) > 1 else []
