"""The sentences and table cells that every kind of report shares."""

from loadertune.findings import table
from loadertune.findings.data import UNVERIFIED
from loadertune.results import CONTEXTS, Estimate, Finding, Machine, Result, Settings, Workload
from loadertune.results.trial import rank_timings_of
from loadertune.units import counted, format_bytes, format_number, format_seconds, listed

COLUMNS = ("Start", "Epoch", "Shutdown", "Memory", "Run")
NODE_COLUMNS = ("Ranks", "Cores", "Free", "Batch alone", "Waits")
PARTS = ("start", "load", "shutdown")
_PLATFORMS = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}
_FOR_AN_ANSWER = ("search", "confirm", "race")  # Trials with these purposes time a possible answer.
_MOST_ROWS = 6
_NOTABLE_REST = 1.02  # A whole run is split into its parts if it is this many times its main loop.
_FEW_STEPS = 3  # A step that was timed over fewer batches than this is named as an assumption.
# A fix that would make the run faster by less than this ratio is said to gain little.
NOTABLE_SPEEDUP = 1.1


def joined(*texts: str | None, separator: str = " ") -> str:
    """Joins the texts that are not empty."""
    return separator.join(text for text in texts if text)


def times(ratio: float) -> str:
    """Such as "1.05×" or "3.2×". A ratio near one needs two decimals to say anything."""
    if ratio < 1.2:
        return f"{ratio:.2f}×"
    return f"{format_number(ratio)}×"


def platform_name(platform: str) -> str:
    return _PLATFORMS.get(platform, platform)


def place(machine: Machine) -> str:
    """The operating system, and the one whose rules were followed if that is another."""
    real = platform_name(machine.platform)
    if machine.like:
        return f"{platform_name(machine.rules_of)} rules, emulated on {real}"
    return real


def machine_line(machine: Machine) -> str:
    cores = "1 core" if machine.cpus == 1 else f"{machine.cpus:g} cores"
    if machine.cpus_limited_by != "the machine":
        cores += f" (by {machine.cpus_limited_by})"
    memory = format_bytes(machine.memory_total)
    return f"{place(machine)}, {cores}, {memory}, Python {machine.python}, torch {machine.torch}"


def role(other: Result) -> str:
    """What to call one of a script's other loaders."""
    if not other.workload.learns:
        return "further loader"
    return "second training loader" if other.workload.also_trains else "validation loader"


def parts_of_the_whole_run(result: Result) -> str | None:
    """Says why the verdict's times are longer than the training loader's own, where they are."""
    whole = result.whole_run
    before = result.baseline.projected_seconds
    after = result.recommendation.projected_seconds
    if whole is None or not before or not after or whole.baseline_seconds < _NOTABLE_REST * before:
        return None
    text = f"Of the whole run, the main loop takes {format_seconds(after)}"
    if result.recommendation.settings != result.baseline.settings:
        text += f", not {format_seconds(before)}"
    if whole.outside_seconds >= (_NOTABLE_REST - 1) * before:
        text += f", and work that no tuned loader feeds takes {format_seconds(whole.outside_seconds)}"
    return f"{text}."


def against_baseline(result: Result) -> list[Finding]:
    """The findings that rule out the settings that the user has now."""
    return [finding for finding in result.findings if finding.rules_out(result.baseline.settings)]


def against_every_worker(result: Result) -> list[Finding]:
    """Notes that ask nothing on Linux, which can fork, but leave macOS and Windows no workers."""
    if result.machine.rules_of not in ("darwin", "win32"):
        return []
    return [finding for finding in result.findings if table.kind_of(finding).leaves_only_fork]


def finding_text(finding: Finding, details: bool = True) -> str:
    sentences: list[str | None] = [finding.message]
    if details:
        sentences.append(finding.details)
    sentences.append(cost_of_a_ban(finding))
    return joined(*sentences)


def cost_of_a_ban(finding: Finding) -> str | None:
    """Says what the run would gain if this finding ruled nothing out."""
    if finding.speedup_if_fixed is None:
        return None
    once = "With `--allow unverified`" if UNVERIFIED.matches(finding) else "Fixed"
    if finding.speedup_if_fixed > NOTABLE_SPEEDUP:
        return f"{once}, the run could be {times(finding.speedup_if_fixed)} faster."
    return f"{once}, the run would gain little speed."


def node_rows(result: Result) -> list[tuple[str, list[str]]]:
    """Each node's name, and a cell for each of NODE_COLUMNS.

    The last two are the time to load a batch without workers, and the share of the time that the node waits
    for other ranks under the recommended settings.
    """
    without_workers = rank_timings_of(result.trials, Settings())
    with_the_answer = rank_timings_of(result.trials, result.recommendation.settings)
    step_seconds = result.workload.step_seconds
    rows = []
    for number, node in enumerate(result.nodes):
        loading = []
        for rank, timing in enumerate(without_workers):
            if rank in node.ranks:
                loading.append(timing.loading_seconds(step_seconds))
        waits = []
        for rank, timing in enumerate(with_the_answer):
            if rank in node.ranks:
                waits.append(timing.waiting_share)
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
    """The few estimates that a table shows, fastest first.

    They are the answer, the best keywords, the baseline and the fastest. While there is room, the best of
    each other start method follows, and then the best of each other worker count.
    """
    ranked = _fastest_first(list(result.estimates))
    on_real_steps = [estimate for estimate in ranked if estimate.real_steps]
    if on_real_steps:
        # Figures from a stand-in step do not compare with these.
        return on_real_steps

    contenders = {trial.settings for trial in result.trials if trial.ok and trial.purpose in _FOR_AN_ANSWER}
    candidates = [estimate for estimate in ranked if estimate.eligible and estimate.settings in contenders]
    rows = main_estimates(result)
    if candidates and candidates[0] not in rows:
        rows.append(candidates[0])

    # Settings with more workers than the answer are of the least interest, so they come last.
    answer_workers = result.recommendation.settings.num_workers
    candidates.sort(key=lambda estimate: estimate.settings.num_workers > answer_workers)
    for keyword in ("multiprocessing_context", "num_workers"):
        for candidate in candidates:
            shown = {getattr(row.settings, keyword) for row in rows}
            if len(rows) < _MOST_ROWS and getattr(candidate.settings, keyword) not in shown:
                rows.append(candidate)
    return _fastest_first(rows)


def main_estimates(result: Result) -> list[Estimate]:
    """Returns the estimates of the answer, the best keywords and the baseline, fastest first."""
    estimates = []
    for choice in (result.recommendation, result.keywords_only, result.baseline):
        estimate = result.estimate_of(choice.settings) if choice else None
        if estimate is not None and estimate not in estimates:
            estimates.append(estimate)
    return _fastest_first(estimates)


def _fastest_first(estimates: list[Estimate]) -> list[Estimate]:
    return sorted(estimates, key=lambda estimate: estimate.projected_seconds)


def probes(result: Result) -> str | None:
    """What starting and stopping one worker costs under each start method."""
    costs = []
    for context in CONTEXTS:
        probe = result.estimate_of(Settings(1, context))
        if probe:
            start = format_seconds(probe.start_seconds)
            shutdown = format_seconds(probe.shutdown_seconds)
            costs.append(f"{start} and {shutdown} with {context}")
    if not costs:
        return None
    return f"One worker's start and shutdown take {'; '.join(costs)}."


def label(estimate: Estimate, result: Result) -> str:
    tags = []
    if estimate.settings == result.baseline.settings:
        tags.append("baseline")
    if result.keywords_only is not None and estimate.settings == result.keywords_only.settings:
        tags.append("keywords alone")
    if not estimate.eligible:
        tags.append("ruled out")
    if estimate.predicted:
        tags.append("predicted")
    if not tags:
        return str(estimate.settings)
    return f"{estimate.settings} ({', '.join(tags)})"


def figures(estimate: Estimate) -> list[str]:
    """A cell for each of COLUMNS."""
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
    load = max(0.0, estimate.projected_seconds - start - shutdown)
    return start, load, shutdown


def sizing(result: Result) -> list[tuple[str, str]]:
    """Training steps, each with the workers that are enough for it. A single one is not worth a table."""
    if len(result.sizing) < 2:
        return []
    return [(format_seconds(step), str(workers)) for step, workers in result.sizing]


def assumptions_in_brief(result: Result) -> str:
    """Returns the assumptions that were not read from a script or a loader."""
    workload = result.workload
    assumed = []
    if not workload.epochs_from:
        assumed.append(f"{counted(workload.epochs, 'epoch')} (--epochs)")
    if workload.batches_from == "assumed":
        assumed.append(f"{counted(workload.batches, 'batch')} an epoch (--batches)")
    if workload.batch_size and not workload.own_settings:
        assumed.append(f"batches of {workload.batch_size} (--batch-size)")
    if not workload.step_batches:
        assumed.append(f"{_training_step(workload)} (--step-time)")
    elif workload.step_batches < _FEW_STEPS:
        timed = counted(workload.step_batches, "batch")
        assumed.append(f"{_training_step(workload)}, timed over only {timed} (--step-time)")
    if workload.ranks > 1:
        assumed.append(f"{workload.ranks} ranks")
    if not assumed:
        return ""
    return joined(f"Assumed {listed(assumed)}.", _upper_bound(result))


def _upper_bound(result: Result) -> str | None:
    """A step that was only given as a time is slept, but a real one on a GPU may hide in-process loading."""
    workload = result.workload
    before = result.baseline.projected_seconds
    if workload.step_batches or result.baseline.settings.num_workers > 0 or not before:
        return None
    loading_seconds = before - workload.training_seconds
    at_least = max(workload.training_seconds, loading_seconds)
    if before < NOTABLE_SPEEDUP * at_least:
        return None
    return (
        f"{format_seconds(before)} without workers is an upper bound: a GPU that steps while the next batch"
        f" loads could make it {format_seconds(at_least)}."
    )


def assumptions(result: Result) -> str:
    """The whole run that the figures are for, with the flag that changes each part of it."""
    workload = result.workload
    epochs = counted(workload.epochs, "epoch")
    if workload.epochs_from:
        epochs += f" (from {workload.epochs_from}; --epochs)"
    else:
        epochs += " (--epochs)"

    batches = counted(workload.batches, "batch")
    if workload.batches_from == "assumed":
        batches += ", a guess"
    elif workload.batches_from == "counted":
        batches += ", counted"

    size = f"of {workload.batch_size}" if workload.batch_size else "as the dataset gives them"
    if not workload.own_settings:
        size += " (--batch-size)"

    step = _training_step(workload)
    if workload.step_batches:
        if workload.step_cores >= 0.05:
            step += f" that keeps {workload.step_cores:.1f} cores busy"
        if workload.step_overlap_seconds >= 0.05 * workload.step_seconds:
            step += f", of which {format_seconds(workload.step_overlap_seconds)} overlaps the next fetch"
        step += f", measured over {counted(workload.step_batches, 'batch')}"

    text = f"Assumed {epochs} of {batches} (--batches) {size}, and {step} (--step-time)."
    if workload.ranks > 1:
        text += f" Batches, workers and memory are for each of {workload.ranks} ranks (--ranks)"
        if workload.sampler_added:
            text += ", split by a DistributedSampler"
        text += "."
    return joined(text, _upper_bound(result))


def _training_step(workload: Workload) -> str:
    if not workload.step_seconds:
        return "no training step"
    return f"a {format_seconds(workload.step_seconds)} training step"


def method(result: Result) -> str:
    """How the figures were measured."""
    clauses = [f"{counted(len(result.trials), 'trial')} in {format_seconds(result.tuning_seconds)}"]

    chosen = result.estimate_of(result.recommendation.settings)
    if chosen is not None:
        if chosen.predicted:
            clauses.append("the run was predicted")
        elif chosen.timed_whole:
            clauses.append("the run was timed whole")
        else:
            clauses.append("the run was sampled and projected")

    if result.gain is not None:
        if result.gain.interleaved:
            clauses.append(f"the 90% interval rests on {counted(result.gain.rounds, 'interleaved round')}")
        else:
            clauses.append("the two were not timed side by side, so the interval assumes typical noise")

    sentences = [f"{'; '.join(clauses)}."]
    device = result.machine.device or result.machine.accelerator
    if device:
        sentences.append(f"Times include the copy to {device}.")
    if not result.machine.accelerator:
        sentences.append("pin_memory was not searched: no device that was used can pin.")
    return joined(*sentences)
