"""The sentences and rows that every kind of report shares."""

import math
import re
from dataclasses import replace

from loadertune.model.units import counted, format_bytes, format_number, format_seconds, listed
from loadertune.remedies import could_change_the_data, wraps
from loadertune.results import Estimate, Finding, Machine, Result, Settings
from loadertune.results.trial import rank_timings_of
from loadertune.snippet import variables_of

COLUMNS = ("Start", "Epoch", "Shutdown", "Memory", "Run")
PARTS = ("start", "load", "shutdown")
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLATFORMS = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}
_MOST_ROWS = 6


def printable(text: str) -> str:
    """Control characters are spelled out, so that a name cannot move the cursor or recolour the screen."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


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


def _is_unsettled(result: Result) -> bool:
    problems = {finding.code for finding in result.findings if finding.level == "problem"}
    return result.interrupted or bool(problems & {"budget-too-small", "unsupported"})


def _role(other: Result) -> str:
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
    if _is_unsettled(result) or any(other.workload.also_trains for other in result.other_loaders):
        return f"{waits}."
    if ours.settings == theirs.settings:
        return f"{waits}, and no safe setting clearly shortens that."
    return f"{waits}, and would wait {then:.0%} afterwards."


def where_to_paste(result: Result) -> str | None:
    """A paragraph for each line of the script that builds a tuned loader."""
    lines = {result.workload.site: _where(result, "loader_kwargs", "The loader")}
    for name, other in zip(variables_of(result), result.other_loaders, strict=True):
        lines.setdefault(other.workload.site, _where(other, name, f"The {_role(other)}"))
    return "\n".join(filter(None, lines.values())) or None


def _where(result: Result, name: str | None, which: str) -> str | None:
    site = result.workload.site
    if site is None:
        return None
    call = f"{site.call}(...)" if site.call else "the call"
    verb = "set up" if result.workload.trainer_keywords else "built"
    built = f"{which} is {verb} by {call} at {site.place}."
    if all(own.recommendation.settings == own.baseline.settings for own in _on_its_line(result)):
        return built if _is_unsettled(result) else f"{built} It needs no change."
    named = [argument for argument in site.arguments if not argument.startswith("**")]
    what = f"Replace {listed(named)} there with **{name}." if named else f"Add **{name} there."
    if wraps(result.recommendation.settings):
        prefix = (name or "").removesuffix("loader_kwargs")
        what += f" Give it {prefix}wrap_dataset(dataset) in place of the dataset."
    if spread := [argument for argument in site.arguments if argument.startswith("**")]:
        what += f" Keep {listed(spread)}, less any of the arguments that the snippet's comment names."
    return f"{built} {what}"


def _on_its_line(result: Result) -> list[Result]:
    return [result, *(other for other in result.other_loaders if other.workload.site == result.workload.site)]


def other_loaders(result: Result) -> list[str]:
    """A paragraph for each, and one for the sum."""
    paragraphs = []
    for other in result.other_loaders:
        site = other.workload.site
        where = (
            "built by the same line" if site == result.workload.site else f"at {site.place if site else '?'}"
        )
        paragraphs.append(f"The {_role(other)} {where}: {verdict(other, 'pass')}")
    everyone = result, *result.other_loaders
    now, then = (
        [getattr(own, name).projected_seconds or math.nan for own in everyone]
        for name in ("baseline", "recommendation")
    )
    adds_up = not any(other.workload.also_trains for other in result.other_loaders)
    if paragraphs and adds_up and sum(now) > sum(then):
        paragraphs.append(f"Together: {format_seconds(sum(then))}, not {format_seconds(sum(now))}.")
    return paragraphs


def problems_of_other_loaders(result: Result) -> list[Finding]:
    return [
        replace(finding, message=f"In the {_role(other)}: {finding.message}")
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


def verdict(result: Result, each: str = "epoch") -> str:
    ours, theirs, gain = result.recommendation, result.baseline, result.gain
    whose = "your settings" if result.workload.own_settings else "PyTorch's defaults"
    epochs = counted(result.workload.epochs, each)
    run = "" if ours.projected_seconds is None else f"{format_seconds(ours.projected_seconds)} for {epochs}"
    chosen = result.estimate_of(ours.settings)
    lead = "Interrupted; this is the best so far. " if result.interrupted else ""
    if ours.settings != theirs.settings and chosen and chosen.predicted:
        lead += "Predicted, not timed in full. "
    if ours.settings == theirs.settings:
        if _is_unsettled(result):
            return f"{lead}Keep {whose} ({theirs.settings}) for now: nothing better was verified."
        if result.workload.training_seconds > 0.95 * (ours.projected_seconds or math.inf):
            return f"Keep {whose} ({theirs.settings}): loading is already hidden behind the step. {run}."
        return f"Keep {whose} ({theirs.settings}): nothing safe was clearly faster. {run}."
    use = f"Use {ours.settings}{': ' if run else ''}{run}"
    if reasons := against_baseline(result):
        now = theirs.projected_seconds if run else None
        cost = f", against {format_seconds(now)} now" if now else ""
        return f"{lead}Do not keep {whose} ({theirs.settings}): {reasons[0].code}. {use}{cost}."
    if gain is None or theirs.projected_seconds is None:
        return f"{lead}{use}. Your own settings are outside the limits given."
    before = format_seconds(theirs.projected_seconds)
    if gain.low <= 1 and result.workload.site:  # for the sake of another loader
        return f"{lead}{use}, against {before} now."
    how = " on the script's own steps" if gain.real_steps else ", projected" if result.workload.site else ""
    interval = f"{times(gain.low)} to {times(gain.high)}"
    return f"{lead}{times(gain.ratio)} faster than {whose}{how} ({interval}): {run}, not {before}."


def worth_comparing(result: Result) -> list[Estimate]:
    """The answer, the baseline, the fastest, the best of each start method, then other worker counts."""
    ranked = sorted(result.estimates, key=lambda estimate: estimate.projected_seconds)
    if real := [estimate for estimate in ranked if estimate.real_steps]:
        return real  # a stand-in's figures do not compare with these
    eligible = [estimate for estimate in ranked if estimate.eligible and estimate.trials]
    choices = result.recommendation, result.baseline
    rows = [*(result.estimate_of(choice.settings) for choice in choices), *eligible[:1]]
    kept = [row for row in dict.fromkeys(rows) if row]
    most = result.recommendation.settings.num_workers
    for aspect in ("multiprocessing_context", "num_workers"):
        for estimate in sorted(eligible, key=lambda e: e.settings.num_workers > most):
            if all(getattr(estimate.settings, aspect) != getattr(row.settings, aspect) for row in kept):
                kept.append(estimate)
    return sorted(kept[:_MOST_ROWS], key=lambda estimate: estimate.projected_seconds)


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


def finding_text(finding: Finding) -> str:
    speedup = finding.speedup_if_fixed
    if speedup is None:
        return finding.message
    gain = f"Fixed, the run could be {times(speedup)} faster."
    return f"{finding.message} {gain if speedup > 1.1 else 'Fixing it would gain little speed.'}"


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
            else "there was no interleaved race, so the interval assumes usual noise"
        )
    text = "; ".join(parts) + "."
    if result.data_check == "passed" and could_change_the_data(result.recommendation.settings):
        text += " Data check passed."
    if device := machine.device or machine.accelerator:
        text += f" Times include the copy to {device}."
    return text + " pin_memory was not searched: no device that was used can pin." * (not machine.accelerator)


def sizing(result: Result) -> list[tuple[str, str]]:
    rows = [(format_seconds(step), str(workers)) for step, workers in result.sizing]
    return rows if len(rows) > 1 else []
