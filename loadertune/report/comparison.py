"""Puts results side by side, and says why they differ.

A comparison has warnings where the times do not compare, a table with a column for each result, sentences
that explain the differences, and one snippet that picks the right settings on each platform.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loadertune.answer.heading import heading_of_several
from loadertune.errors import LoadertuneError
from loadertune.findings.failures import SLOW_SHUTDOWN
from loadertune.findings.machine import BUSY_MACHINE
from loadertune.remedies import tested_on, usable, used_by
from loadertune.report import wording
from loadertune.report.portable import PLATFORMS, ByPlatform, portable_snippet
from loadertune.results import CONTEXTS, Context, Estimate, Machine, Result, Settings, is_busy
from loadertune.results.trial import JOIN_TIMEOUT
from loadertune.results.workload import identity_of
from loadertune.units import counted, format_bytes, format_seconds, listed

# Results by the names that the user knows them under, in the order given.
Named = dict[str, Result]
# A row of the table: its name, and a cell for each result.
TableRow = tuple[str, list[str]]

# Two runs differ if they are this many seconds apart, and also this share of the shorter one.
_NOTABLE_SECONDS = 0.05
_NOTABLE_SHARE = 0.16
# Loading without workers differs above this ratio, if a batch takes long enough to be timed well.
_NOTABLE_LOADING_RATIO = 1.25
_SHORTEST_BATCH_SECONDS = 1e-3


@dataclass(frozen=True)
class Comparison:
    """All that `loadertune compare` shows. `names`, `results` and each row's cells are in the same order."""

    names: list[str]
    results: list[Result]
    warnings: list[str]
    rows: list[TableRow]
    explanation: list[str]
    advice: str  # This says whether to paste the snippet, or to tune again.
    snippet: str

    @property
    def title(self) -> str:
        return " against ".join(self.names)


def compare(files: list[tuple[Path, Result]]) -> Comparison:
    """Compare two or more results, each of which comes with the path that it was read from."""
    if len(files) < 2:
        raise LoadertuneError("compare needs two or more result files. To print one, use: loadertune show")
    names = _unique_names([path for path, _ in files])
    results = [result for _, result in files]
    named = dict(zip(names, results, strict=True))

    chosen, notes = _choose_for_each_platform(named)
    if not chosen:
        raise LoadertuneError(
            "None of these results is from Linux, macOS or Windows. Print each with: loadertune show"
        )
    shown = [result.recommendation.settings for result in results]
    shown += [settings for settings, _ in chosen.values()]
    return Comparison(
        names=names,
        results=results,
        warnings=list(_warnings(named)),
        rows=list(_rows(named)),
        explanation=[*_explanation(named, chosen), *notes, *_what_remedies_do(shown)],
        advice=_advice(results),
        snippet=_snippet_of(chosen),
    )


def _snippet_of(chosen: ByPlatform) -> str:
    """Return code to paste that picks settings by platform, under a comment on the tuning behind each.

    Extra code that has not been tested on a platform is left out of that platform's settings.
    """
    printed = []
    for platform, (settings, result) in chosen.items():
        printed.append((tested_on(platform, settings), result))
    return heading_of_several(printed) + portable_snippet(chosen)


def probe_of(result: Result, context: Context) -> Estimate | None:
    """Return the estimate for one worker with this start method, which shows what that method costs."""
    return result.estimate_of(Settings(1, context))


def _unique_names(paths: list[Path]) -> list[str]:
    """Return a different name for each file: its stem, or else its whole path, or else a numbered stem."""
    stems = [path.stem for path in paths]
    whole_paths = [str(path) for path in paths]
    for names in (stems, whole_paths):
        if len(set(names)) == len(names):
            return names
    return [f"{stem} {number}" for number, stem in enumerate(stems, 1)]


def _what_remedies_do(shown: list[Settings]) -> list[str]:
    """Return one sentence on each remedy (extra code besides keywords) that any of these settings has."""
    sentences = []
    for settings in shown:
        for remedy in used_by(settings):
            sentence = f"The remedy {remedy.name} {remedy.does}."
            if sentence not in sentences:
                sentences.append(sentence)
    return sentences


def _warnings(named: Named) -> Iterator[str]:
    """Yield each reason why the results' times may not be comparable."""
    differences = _workload_differences(list(named.values()))
    if differences:
        yield f"the workloads differ, so their times do not compare: {'; '.join(differences)}."
    busy_cores = []
    for name, result in named.items():
        if result.interrupted:
            yield f"{name} was interrupted, so its search is incomplete."
        if _was_busy(result):
            busy_cores.append(f"{result.machine.busy_cpus:g} of {name}'s {result.machine.cpus:g} cores")
    if busy_cores:
        yield f"other programs kept {listed(busy_cores)} busy, so these times do not compare."


def _advice(results: list[Result]) -> str:
    """Say whether the snippet is ready to paste, and what tuning again would be good for."""
    if any(result.interrupted for result in results):
        return "Run the interrupted tuning to its end before you paste the snippet."
    if _workload_differences(results):
        return "Paste the snippet if each platform will run the workload that was tuned on it."
    if any(_was_busy(result) for result in results):
        return "You can paste the snippet now. To compare the times, tune again when the machine is idle."
    return "Paste the snippet, which picks the settings for each platform."


def _workload_differences(results: list[Result]) -> list[str]:
    """Return a phrase such as "--batch-size (32 against 8)" for each way in which the workloads differ."""
    identities = []
    for result in results:
        # To a study, a step that was measured anew is the same workload. Here it changes the run's time.
        step = {"--step-time": format_seconds(result.workload.step_seconds)}
        identities.append(identity_of(result.workload) | step)

    differences = []
    for name in identities[0]:
        if not all(name in identity for identity in identities):
            continue
        values = [str(identity[name]) for identity in identities]
        if len(set(values)) > 1:
            compared = " against ".join(values)
            differences.append(f"{name} ({compared})")
    return differences


def _was_busy(result: Result) -> bool:
    """Return True if other programs used enough cores during this tuning to change its times."""
    return is_busy(result.machine.busy_cpus, result.machine.cpus)


def _answers_differ(results: list[Result]) -> bool:
    """Return True if the results do not all recommend the same settings."""
    return len({result.recommendation.settings for result in results}) > 1


def _rows(named: Named) -> Iterator[TableRow]:
    """Yield the table's rows: the machines, the cost of each start method, and then the whole runs."""
    results = list(named.values())
    machines = [result.machine for result in results]
    yield "Platform", [wording.place(machine) for machine in machines]
    yield "Machine", [_hardware(machine) for machine in machines]
    yield "Python, torch", [f"{machine.python}, {machine.torch}" for machine in machines]

    for context in CONTEXTS:
        yield from _start_method_rows(results, context)

    yield "Default settings", [str(result.baseline.settings) for result in results]
    yield "  run", [_run_time_on(result, result.baseline.settings) for result in results]
    yield "Best settings", [str(result.recommendation.settings) for result in results]
    yield "  run", [_run_time_on(result, result.recommendation.settings) for result in results]

    if _answers_differ(results):
        for name, result in named.items():
            best = result.recommendation.settings
            yield f"Run with {name}'s best", [_run_time_on(other, best) for other in results]


def _hardware(machine: Machine) -> str:
    return f"{machine.cpus:g} cores, {format_bytes(machine.memory_total)}, {machine.processor}"


def _start_method_rows(results: list[Result], context: Context) -> Iterator[TableRow]:
    """Yield the table's rows for one worker with this start method.

    There are none unless some result timed that method or has it as its default.
    """
    probes = [probe_of(result, context) for result in results]
    is_a_default = any(result.machine.default_context == context for result in results)
    if not any(probes) and not is_a_default:
        return

    remarks = []
    for result, probe in zip(results, probes, strict=True):
        remark = "measured"
        if probe is None:
            remark = _why_not_measured(result, Settings(1, context))
        if result.machine.default_context == context:
            remark = wording.joined(remark, "(default)")
        remarks.append(remark)
    yield f"1 {context} worker", remarks

    if any(probes):
        columns = [_start_epoch_and_shutdown(probe) for probe in probes]
        starts, epochs, shutdowns = zip(*columns, strict=True)
        yield "  start", list(starts)
        yield "  epoch", list(epochs)
        yield "  shutdown", list(shutdowns)


def _start_epoch_and_shutdown(estimate: Estimate | None) -> list[str]:
    """Return table cells for the start, epoch and shutdown times, or dashes if there is no estimate."""
    if estimate is None:
        return ["-", "-", "-"]
    times = estimate.start_seconds, estimate.epoch_seconds, estimate.shutdown_seconds
    return [format_seconds(seconds) for seconds in times]


def _run_time_on(result: Result, settings: Settings) -> str:
    """Return how long the run takes with these settings on this result's machine, or why that is unknown."""
    estimate = result.estimate_of(settings)
    if estimate and estimate.eligible:
        return format_seconds(estimate.projected_seconds)
    return _why_not_measured(result, settings)


def _why_not_measured(result: Result, settings: Settings) -> str:
    """Return a few words for the table on why this result has no time for these settings."""
    platform = result.machine.rules_of
    context = settings.multiprocessing_context
    if platform == "win32" and context not in (None, "spawn"):
        return f"fails: no {context}"
    for finding in result.findings:
        if finding.rules_out(settings):
            return f"ruled out: {finding.code}"
    if platform == "darwin" and context == "fork":
        return "unsafe: fork on macOS"
    return "not measured"


def _explanation(named: Named, chosen: ByPlatform) -> list[str]:
    """Return sentences on how each result differs from the first, and on problems that not all share.

    Where a warning says that the times do not compare, no sentence compares them.

    `chosen` has the settings that the printed code gives each platform.
    """
    results = list(named.values())
    times_compare = not _workload_differences(results) and not any(_was_busy(result) for result in results)
    explainers = [_defaults_differ, _cores_differ]
    if times_compare:
        explainers = [_best_runs_differ, _defaults_differ, _loading_differs, _cores_differ]

    first_name, *other_names = named
    sentences: list[str] = []
    for name in other_names:
        pair = {first_name: named[first_name], name: named[name]}
        for explain in explainers:
            sentence = explain(pair)
            if sentence:
                sentences.append(sentence)
    sentences += _problems(named, chosen)
    if times_compare and not sentences:
        return ["These results differ by no more than the noise."]
    return sentences


def _best_runs_differ(pair: Named) -> str | None:
    """Say how much slower one result's best run is than the other's, or return None if they are close."""
    seconds: dict[str, float] = {}
    for name, result in pair.items():
        if not result.recommendation.projected_seconds:
            return None
        seconds[name] = result.recommendation.projected_seconds
    fast, slow = sorted(seconds, key=lambda name: seconds[name])
    if seconds[slow] - seconds[fast] <= max(_NOTABLE_SECONDS, _NOTABLE_SHARE * seconds[fast]):
        return None
    ratio = wording.times(seconds[slow] / seconds[fast])
    sentence = f"At its best, {slow} takes {ratio} as long as {fast}."
    return wording.joined(sentence, _where_the_gap_is(pair[slow], pair[fast]))


def _where_the_gap_is(slow: Result, fast: Result) -> str | None:
    """Say whether the slower result loses the most time in starting workers, loading or shutting down."""
    slower = slow.estimate_of(slow.recommendation.settings)
    faster = fast.estimate_of(fast.recommendation.settings)
    if slower is None or faster is None:
        return None
    gaps = {}
    slower_parts = wording.parts(slower)
    faster_parts = wording.parts(faster)
    for index, part in enumerate(wording.PARTS):
        gaps[part] = slower_parts[index] - faster_parts[index]
    widest = max(gaps, key=lambda part: gaps[part])

    sentence = f"Most of the difference is {widest} time: {format_seconds(gaps[widest])} more"
    if slower.settings.num_workers != faster.settings.num_workers:
        workers = counted(slower.settings.num_workers, "worker")
        sentence += f", with {workers} against {faster.settings.num_workers}"
    return f"{sentence}."


def _defaults_differ(pair: Named) -> str | None:
    """Say what each machine's default start method costs, or return None if they have the same one."""
    one, other = pair.values()
    if one.machine.default_context == other.machine.default_context:
        return None
    clauses = []
    for name, result in pair.items():
        context = result.machine.default_context
        probe = probe_of(result, context)
        if probe is None:
            return None
        if context == "fork":
            how = "forks a copy of the running process"
        else:
            how = f"uses {context}, where each worker imports torch and unpickles the dataset"
        start = format_seconds(probe.start_seconds)
        stop = format_seconds(probe.shutdown_seconds)
        clauses.append(f"{name} {how} ({start} to start, {stop} to stop)")
    return f"By default, {'; '.join(clauses)}."


def _loading_differs(pair: Named) -> str | None:
    """Say that a batch takes longer on one machine even without workers, or return None if it does not."""
    seconds: dict[str, float] = {}
    for name, result in pair.items():
        without_workers = result.estimate_of(Settings())
        if without_workers is None:
            return None
        seconds[name] = without_workers.batch_seconds
    fastest, slowest = sorted(seconds.values())
    if fastest <= _SHORTEST_BATCH_SECONDS or slowest <= _NOTABLE_LOADING_RATIO * fastest:
        return None

    one, other = pair.values()
    if _seem_to_be_one_machine(one.machine, other.machine):
        cause = "Both seem to be one machine, so look at its load, its file cache or the dataset's code."
    else:
        cause = "That is the processor, the storage or the dataset's code."
    each = [f"{format_seconds(seconds[name])} on {name}" for name in pair]
    return f"Loading itself differs: without workers a batch takes {' and '.join(each)}. {cause}"


def _seem_to_be_one_machine(one: Machine, other: Machine) -> bool:
    """Return True if both have the same system, processor, core count and memory."""
    return (
        one.system == other.system
        and one.processor == other.processor
        and one.cpus == other.cpus
        and one.memory_total == other.memory_total
    )


def _cores_differ(pair: Named) -> str | None:
    """Say how many cores each result could use, or return None if that is the same."""
    name, other_name = pair
    cores = pair[name].machine.cpus
    other_cores = pair[other_name].machine.cpus
    if cores == other_cores:
        return None
    return f"{name} may use {cores:g} cores, and {other_name} {other_cores:g}."


def _problems(named: Named, chosen: ByPlatform) -> Iterator[str]:
    """Yield a sentence for each problem that only some of the results have, or that rules settings out.

    `chosen` has the settings that the printed code gives each platform, which may avoid a slow shutdown of
    workers.
    """
    for name, result in named.items():
        for finding in result.findings:
            # A busy machine has its warning already.
            if finding.level != "problem" or BUSY_MACHINE.matches(finding):
                continue
            is_everywhere = all(_has_finding(other, finding.code) for other in named.values())
            if finding.bans or not is_everywhere:
                sentence = f"On {name}, {finding.code}: {finding.message}"
                if SLOW_SHUTDOWN.matches(finding) and _snippet_stops_quickly(result, chosen):
                    sentence += " The snippet already avoids this wait."
                yield sentence


def _snippet_stops_quickly(result: Result, chosen: ByPlatform) -> bool:
    """Return True if the settings printed for this result's platform shut their workers down promptly.

    They do not if torch's wait for a worker to exit timed out (`stalls`), or if they were not measured there.
    """
    if result.machine.rules_of not in chosen:
        return False
    settings, _ = chosen[result.machine.rules_of]
    if settings.num_workers == 0:
        return True
    estimate = result.estimate_of(settings)
    return estimate is not None and not estimate.stalls and estimate.shutdown_seconds < JOIN_TIMEOUT


def _has_finding(result: Result, code: str) -> bool:
    """Return True if the result has a finding with this code."""
    return any(finding.code == code for finding in result.findings)


def _choose_for_each_platform(named: Named) -> tuple[ByPlatform, list[str]]:
    """Return the settings that the snippet gives each platform, and notes on them.

    The snippet tells machines apart only by `sys.platform`. If two results from one platform recommend
    different settings, one is chosen for both, and a note says why.
    """
    chosen: ByPlatform = {}
    notes = []
    for platform in PLATFORMS:
        group = _results_for(platform, named)
        if not group:
            continue
        results = list(group.values())
        settings, source = _common_choice(results)
        chosen[platform] = settings, source
        if not _answers_differ(results):
            continue
        if all(result.estimate_of(settings) for result in results):
            why = "its worst slowdown on any of them is the smallest"
        else:
            why = "it has the fewest workers, though it was not measured on each"
        notes.append(
            f"sys.platform cannot tell {' from '.join(group)}. The snippet uses {settings} for"
            f" {wording.platform_name(platform)}: {why}. `loadertune show` prints each one's own."
        )
    return chosen, notes


def _results_for(platform: str, named: Named) -> Named:
    """Return the results from real machines of this platform, or else those that emulated it."""
    real = {}
    emulated = {}
    for name, result in named.items():
        if result.machine.rules_of != platform:
            continue
        if result.machine.like:
            emulated[name] = result
        else:
            real[name] = result
    return real or emulated


def _common_choice(group: list[Result]) -> tuple[Settings, Result]:
    """Return the same settings for several machines of a platform, and the result that they come from.

    Of the answers that are safe on every machine, it takes the one whose worst slowdown is smallest. A tie
    goes to fewer workers. If no answer is safe everywhere, it falls back to no workers.
    """
    answers = [(result.recommendation.settings, result) for result in group]
    answers.sort(key=lambda answer: answer[0].num_workers)
    no_workers = Settings(), group[0]

    candidates = [answer for answer in answers if _is_safe_everywhere(*answer, group)]
    if not candidates and _is_safe_everywhere(*no_workers, group):
        return no_workers
    return min(candidates or answers, key=lambda answer: _worst_loss(answer[0], group))


def _is_safe_everywhere(settings: Settings, source: Result, group: list[Result]) -> bool:
    """Return True if these settings, which come from `source`, may be used on each machine of the group.

    No machine's tuning may have ruled them out, and any extra code that they need must be the same on each.
    """
    for other in group:
        if any(finding.rules_out(settings) for finding in other.findings):
            return False
        if not _remedies_carry_over(settings, source, other):
            return False
    return True


def _remedies_carry_over(settings: Settings, source: Result, other: Result) -> bool:
    """Return True if the extra code (remedies) in these settings is usable on `other`'s machine too.

    It must also be the very same code there as for `source`, the result that the settings come from, since
    one snippet serves both.
    """
    for name in settings.remedies:
        if not usable(name, settings, other.workload, other.machine.rules_of):
            return False
    for remedy in used_by(settings):
        if remedy.code(settings, source.workload) != remedy.code(settings, other.workload):
            return False
    return True


def _worst_loss(settings: Settings, group: list[Result]) -> float:
    """Return the largest ratio, on any of these machines, of these settings' run to that machine's best.

    The ratio is infinite if some machine has not timed the settings, or has ruled them out.
    """
    losses = []
    for result in group:
        estimate = result.estimate_of(settings)
        best_seconds = result.recommendation.projected_seconds
        if estimate is None or not estimate.eligible or not best_seconds:
            return math.inf
        losses.append(estimate.projected_seconds / best_seconds)
    return max(losses)
