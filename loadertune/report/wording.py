"""Builds the sentences and table cells that every kind of report shares."""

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
# torch counts the cores that it may run on, and knows nothing of a CPU quota.
_LIMITS_THAT_TORCH_SEES = ("the machine", "CPU affinity")
_NOTABLE_REST = 1.02  # A whole run is split into its parts if it is this many times its main loop.
_FEW_STEPS = 3  # A step that was timed over fewer batches than this is named as an assumption.
_NOTABLE_CORES = 0.05  # A report mentions the cores that a step uses from this many up.
_NOTABLE_OVERLAP = 0.05  # It mentions the part of a step that overlaps loading from this share up.
# A fix that would make the run faster by less than this ratio is said to gain little.
NOTABLE_SPEEDUP = 1.1


def joined(*texts: str | None, separator: str = " ") -> str:
    """Join the texts, skipping those that are None or empty."""
    return separator.join(text for text in texts if text)


def times(ratio: float) -> str:
    """Format a ratio, as in "1.05×" or "3.2×". One near 1 needs two decimals to say anything."""
    if ratio < 1.2:
        return f"{ratio:.2f}×"
    return f"{format_number(ratio)}×"


def platform_name(platform: str) -> str:
    """Return the usual name for a value of `sys.platform`, such as "macOS" for "darwin"."""
    return _PLATFORMS.get(platform, platform)


def place(machine: Machine) -> str:
    """Return the name of the operating system, and of the one that `--like` emulated on it, if any."""
    real = platform_name(machine.platform)
    if machine.like:
        return f"{platform_name(machine.rules_of)} rules, emulated on {real}"
    return real


def machine_line(machine: Machine) -> str:
    """Return one line with the operating system, cores, memory, and versions of Python and torch."""
    cores = "1 core" if machine.cpus == 1 else f"{machine.cpus:g} cores"
    if machine.cpus_limited_by != "the machine":
        cores += f" (by {machine.cpus_limited_by})"
    memory = format_bytes(machine.memory_total)
    return f"{place(machine)}, {cores}, {memory}, Python {machine.python}, torch {machine.torch}"


def role(other: Result) -> str:
    """Return what a report calls a loader that a script has besides its main one.

    `learns` is False if the script does not train at all. `also_trains` is True if this loader is not for
    validation.
    """
    if not other.workload.learns:
        return "further loader"
    if other.workload.also_trains:
        return "second training loader"
    return "validation loader"


def parts_of_the_whole_run(result: Result) -> str | None:
    """Say how much of a script's whole run is its main loop, and how much is other work.

    This explains why the verdict's times exceed the training loader's own. Return None if they hardly differ.
    """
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
    """Return the findings that rule out the settings that the user has now."""
    return [finding for finding in result.findings if finding.rules_out(result.baseline.settings)]


def against_every_worker(result: Result) -> list[Finding]:
    """Return the findings that leave macOS or Windows without any workers.

    They rule out every start method but fork. That does no harm on Linux, so the list is empty there.
    """
    if result.machine.rules_of not in ("darwin", "win32"):
        return []
    return [finding for finding in result.findings if table.kind_of(finding).leaves_only_fork]


def finding_text(finding: Finding, details: bool = True) -> str:
    """Return a finding's message, its details if they are wanted, and what fixing it would gain."""
    sentences: list[str | None] = [finding.message]
    if details:
        sentences.append(finding.details)
    sentences.append(cost_of_a_ban(finding))
    return joined(*sentences)


def cost_of_a_ban(finding: Finding) -> str | None:
    """Say how much faster the run could be if this finding ruled nothing out, if that is known."""
    if finding.speedup_if_fixed is None:
        return None
    once = "Once that is fixed"
    if UNVERIFIED.matches(finding):
        once = "With `--allow unverified`"
    if finding.speedup_if_fixed > NOTABLE_SPEEDUP:
        return f"{once}, the run could be {times(finding.speedup_if_fixed)} faster."
    return f"{once}, the run would gain little speed."


def about_torchs_warning(result: Result) -> str | None:
    """Say that torch will warn of more workers than cores, if the answer brings that warning."""
    machine = result.machine
    if machine.cpus_limited_by not in _LIMITS_THAT_TORCH_SEES:
        return None
    for loader in result.loaders:
        settings = loader.recommendation.settings
        is_new = settings.num_workers != loader.baseline.settings.num_workers
        if not is_new or settings.num_workers <= machine.cpus:
            continue
        estimate = loader.estimate_of(settings)
        was_timed = estimate is not None and not estimate.predicted
        evidence = "was timed here" if was_timed else "is predicted to pay"
        workers = counted(settings.num_workers, "worker")
        cores = counted(int(machine.cpus), "core")
        return f"torch will warn of {workers} on {cores}, but that count {evidence}."
    return None


def node_rows(result: Result) -> list[tuple[str, list[str]]]:
    """Return a table row for each machine of a distributed run: its name, and cells for NODE_COLUMNS.

    The last two cells are the time to load a batch without workers, and the share of the time that the node
    waits for other ranks under the recommended settings.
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
    """Return the few settings, with their times, that a report's table shows, fastest first.

    If any were timed in a script's own training loop, just those are shown. Otherwise they are the answer,
    the best settings without extra code, the user's own and the fastest. While there is room, the best of
    each other start method follows, and then the best of each other worker count.
    """
    ranked = _fastest_first(list(result.estimates))
    on_real_steps = [estimate for estimate in ranked if estimate.real_steps]
    if on_real_steps:
        # The other estimates used a simulated training step, so their times cannot be compared with these.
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
    """Return the times of the answer, the best keywords alone and the user's own settings, fastest first."""
    estimates = []
    for choice in (result.recommendation, result.keywords_only, result.baseline):
        if choice is None:
            continue
        estimate = result.estimate_of(choice.settings)
        if estimate is not None and estimate not in estimates:
            estimates.append(estimate)
    return _fastest_first(estimates)


def _fastest_first(estimates: list[Estimate]) -> list[Estimate]:
    return sorted(estimates, key=lambda estimate: estimate.projected_seconds)


def probes(result: Result) -> str | None:
    """Say how long one worker takes to start and to stop with each start method that was timed."""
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
    """Return a table row's name: the settings, with tags such as "baseline" or "ruled out"."""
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
    """Return an estimate's table cells: its start, epoch and shutdown times, memory and run time."""
    return [
        format_seconds(estimate.start_seconds),
        format_seconds(estimate.epoch_seconds),
        format_seconds(estimate.shutdown_seconds) if estimate.settings.num_workers else "-",
        format_bytes(estimate.memory_bytes) if estimate.memory_bytes else "-",
        format_seconds(estimate.projected_seconds),
    ]


def parts(estimate: Estimate) -> tuple[float, float, float]:
    """Return the seconds that the whole run spends starting workers, loading, and shutting workers down."""
    start = estimate.run_start_seconds if estimate.settings.num_workers else 0.0
    shutdown = estimate.run_shutdown_seconds
    load = max(0.0, estimate.projected_seconds - start - shutdown)
    return start, load, shutdown


def sizing(result: Result) -> list[tuple[str, str]]:
    """Return pairs of a training step's length and the worker count that is enough for it, as text.

    A single pair is not worth a table, so the list is then empty.
    """
    if len(result.sizing) < 2:
        return []
    return [(format_seconds(step), str(workers)) for step, workers in result.sizing]


def assumptions_in_brief(result: Result) -> str:
    """Return a sentence that lists what was assumed about the run, with the flag for each.

    It leaves out what was read from a script or a loader, and is empty if nothing was assumed.
    """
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
    """Warn that the run without workers may be faster on a GPU than it was here, if that matters.

    A step that is given by --step-time is simulated by a sleep, during which nothing loads. A real step on a
    GPU runs asynchronously, so the training process could load the next batch meanwhile.

    There is no warning if the user has workers already, or if the step was measured (`step_batches` is above
    0).
    """
    workload = result.workload
    before = result.baseline.projected_seconds
    if workload.step_batches or result.baseline.settings.num_workers > 0 or not before:
        return None
    loading_seconds = before - workload.training_seconds
    at_least = max(workload.training_seconds, loading_seconds)
    if before < NOTABLE_SPEEDUP * at_least:
        return None
    text = (
        "If your step runs on a GPU, loading can overlap it even without workers. The"
        f" {format_seconds(before)} could then drop to {format_seconds(at_least)}"
    )
    after = result.recommendation.projected_seconds
    if result.recommendation.settings.num_workers > 0 and after and at_least <= after:
        return f"{text}, and workers would gain nothing."
    return f"{text}."


def assumptions(result: Result) -> str:
    """Describe the run that the figures are for, with the flag that changes each part of it."""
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

    step = _training_step_in_full(workload)
    text = f"Assumed {epochs} of {batches} (--batches) {size}, and {step} (--step-time)."
    if workload.ranks > 1:
        text += f" Batches, workers and memory are for each of {workload.ranks} ranks (--ranks)"
        if workload.sampler_added:
            text += ", split by a DistributedSampler"
        text += "."
    return joined(text, _upper_bound(result))


def _training_step_in_full(workload: Workload) -> str:
    """Describe the training step. For a measured one, add its cores and how much of it overlaps loading."""
    step = _training_step(workload)
    if not workload.step_batches:
        return step
    if workload.step_cores >= _NOTABLE_CORES:
        step += f" that keeps {workload.step_cores:.1f} cores busy"
    if workload.step_overlap_seconds >= _NOTABLE_OVERLAP * workload.step_seconds:
        step += f", of which {format_seconds(workload.step_overlap_seconds)} overlaps the next fetch"
    return f"{step}, measured over {counted(workload.step_batches, 'batch')}"


def _training_step(workload: Workload) -> str:
    """Return a phrase such as "a 50 ms training step"."""
    if not workload.step_seconds:
        return "no training step"
    return f"a {format_seconds(workload.step_seconds)} training step"


def method(result: Result) -> str:
    """Say how many timings ran, how the run's time was found, and what the speed-up's interval rests on."""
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
