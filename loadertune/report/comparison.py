"""Results side by side, as rows and sentences that the terminal, Markdown and HTML all show."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loadertune.errors import LoadertuneError
from loadertune.model.units import counted, format_bytes, format_seconds
from loadertune.remedies import usable, used_by
from loadertune.report import wording
from loadertune.report.portable import PLATFORMS, ByPlatform, portable_snippet
from loadertune.results import CONTEXTS, Context, Estimate, Machine, Result, Settings, is_busy
from loadertune.results.workload import identity_of


@dataclass(frozen=True)
class Comparison:
    names: list[str]
    results: list[Result]
    warnings: list[str]
    rows: list[tuple[str, list[str]]]
    explanation: list[str]
    snippet: str


def compare(files: list[tuple[Path, Result]]) -> Comparison:
    if len(files) < 2:
        raise LoadertuneError("compare needs two or more result files. To print one, use: loadertune show")
    names, results = _names([path for path, _ in files]), [result for _, result in files]
    chosen, notes = _per_platform(names, results)
    if not chosen:
        raise LoadertuneError(
            "None of these results is from Linux, macOS or Windows. Print each with: loadertune show"
        )
    shown = [*(result.recommendation.settings for result in results), *(s for s, _ in chosen.values())]
    remedies = dict.fromkeys(f"{r.name} {r.does}." for settings in shown for r in used_by(settings))
    explanation = [*_explain(names, results), *notes, *(f"The remedy {text}" for text in remedies)]
    warnings, rows = list(_warnings(names, results)), list(_rows(names, results))
    return Comparison(names, results, warnings, rows, explanation, portable_snippet(chosen))


def _names(paths: list[Path]) -> list[str]:
    for names in ([path.stem for path in paths], [str(path) for path in paths]):
        if len(set(names)) == len(names):
            return names
    return [f"{path.stem} {number}" for number, path in enumerate(paths, 1)]


def _warnings(names: list[str], results: list[Result]) -> Iterator[str]:
    # A step measured anew is the same workload to a study, but it changes how long these runs take.
    workloads = [result.workload for result in results]
    identities = [identity_of(w) | {"--step-time": format_seconds(w.step_seconds)} for w in workloads]
    shared = [name for name in identities[0] if all(name in identity for identity in identities)]
    values = {name: [str(identity[name]) for identity in identities] for name in shared}
    differences = [f"{name} ({' against '.join(v)})" for name, v in values.items() if len(set(v)) > 1]
    if differences:
        yield f"the workloads differ, so their times do not compare: {'; '.join(differences)}."
    for name, result in zip(names, results, strict=True):
        if result.interrupted:
            yield f"{name} was interrupted, so its search is incomplete."
        if _was_busy(result):
            yield (
                f"other programs kept {result.machine.busy_cpus:g} of {name}'s {result.machine.cpus:g} cores"
                " busy, so these times do not compare. Tune it again when it is idle."
            )


def _was_busy(result: Result) -> bool:
    return is_busy(result.machine.busy_cpus, result.machine.cpus)


def _is_one_machine(one: Machine, other: Machine) -> bool:
    """As far as a result shows."""
    return (
        len(
            {
                (machine.system, machine.processor, machine.cpus, machine.memory_total)
                for machine in (one, other)
            }
        )
        == 1
    )


def probe_of(result: Result, context: Context) -> Estimate | None:
    return result.estimate_of(Settings(1, context))


def _rows(names: list[str], results: list[Result]) -> Iterator[tuple[str, list[str]]]:
    machines = [result.machine for result in results]
    yield "Platform", [wording.place(machine) for machine in machines]
    yield "Machine", [f"{m.cpus:g} cores, {format_bytes(m.memory_total)}, {m.processor}" for m in machines]
    yield "Python, torch", [f"{machine.python}, {machine.torch}" for machine in machines]
    for context in CONTEXTS:
        probes = [probe_of(result, context) for result in results]
        if any(probes) or any(machine.default_context == context for machine in machines):
            default = [" (default)" * (machine.default_context == context) for machine in machines]
            yield (
                f"1 {context} worker",
                [
                    (("" if probe else _why_not(result, Settings(1, context))) + mark).strip()
                    for probe, result, mark in zip(probes, results, default, strict=True)
                ],
            )
            for part in ("start", "epoch", "shutdown") if any(probes) else ():
                cells = [format_seconds(getattr(p, f"{part}_seconds")) if p else "-" for p in probes]
                yield f"  {part}", cells
    for title, choices in (
        ("Default", [r.baseline for r in results]),
        ("Best", [r.recommendation for r in results]),
    ):
        yield f"{title} settings", [str(choice.settings) for choice in choices]
        runs = zip(choices, results, strict=True)
        yield "  run", [_pasted(choice.settings, result) for choice, result in runs]
    for name, result in zip(names, results, strict=True) if _answers_differ(results) else ():
        yield f"Run with {name}'s best", [_pasted(result.recommendation.settings, there) for there in results]


def _answers_differ(results: list[Result]) -> bool:
    return len({result.recommendation.settings for result in results}) > 1


def _why_not(result: Result, settings: Settings) -> str:
    platform, context = result.machine.rules_of, settings.multiprocessing_context
    if platform == "win32" and context not in (None, "spawn"):
        return f"fails: no {context}"
    if code := next((finding.code for finding in result.findings if finding.rules_out(settings)), None):
        return f"ruled out: {code}"
    if platform == "darwin" and context == "fork":
        return "unsafe: fork on macOS"
    return "not measured"


def _pasted(settings: Settings, there: Result) -> str:
    estimate = there.estimate_of(settings)
    if estimate and estimate.eligible:
        return format_seconds(estimate.projected_seconds)
    return _why_not(there, settings)


def _explain(names: list[str], results: list[Result]) -> Iterator[str]:
    said = False
    for name, result in zip(names[1:], results[1:], strict=True):
        for sentence in _differences((names[0], results[0]), (name, result)):
            said = True
            yield sentence
    for name, result in zip(names, results, strict=True):
        for finding in result.findings:
            everywhere = all(any(f.code == finding.code for f in other.findings) for other in results)
            if (
                finding.level == "problem"
                and finding.code != "busy-machine"
                and (not everywhere or finding.bans)
            ):
                said = True
                yield f"On {name}, {finding.code}: {finding.message}"
    if not said:
        yield "These results differ by no more than the noise."


def _differences(*pair: tuple[str, Result]) -> Iterator[str]:
    (name, one), (other_name, other) = pair
    ours, theirs = one.recommendation.projected_seconds, other.recommendation.projected_seconds
    if ours and theirs and abs(ours - theirs) > max(0.05, 0.16 * min(ours, theirs)):
        (slow_name, slow), (fast_name, fast) = pair if ours > theirs else pair[::-1]
        yield (
            f"At its best, {slow_name} takes {wording.times(max(ours, theirs) / min(ours, theirs))} as long"
            f" as {fast_name}.{_where_the_gap_is(slow, fast)}"
        )
    probes = [probe_of(result, result.machine.default_context) for _, result in pair]
    if probes[0] and probes[1] and one.machine.default_context != other.machine.default_context:
        costs = [_default_start(name, probes[0]), _default_start(other_name, probes[1])]
        yield f"By default, {costs[0]}; {costs[1]}."
    alone = [result.estimate_of(Settings()) for _, result in pair]
    if alone[0] and alone[1] and min(alone[0].batch_seconds, alone[1].batch_seconds) > 1e-3:
        rates = alone[0].batch_seconds, alone[1].batch_seconds
        if max(rates) > 1.25 * min(rates):
            cause = "That is the processor, the storage or the dataset's code."
            if _was_busy(one) or _was_busy(other):
                cause = "Other programs may account for that."
            elif _is_one_machine(one.machine, other.machine):
                cause = (
                    "Both seem to be one machine, so look at its load, its file cache or the dataset's code."
                )
            yield (
                f"Loading itself differs: without workers a batch takes {format_seconds(rates[0])} on {name}"
                f" and {format_seconds(rates[1])} on {other_name}. {cause}"
            )
    if one.machine.cpus != other.machine.cpus:
        yield f"{name} may use {one.machine.cpus:g} cores, and {other_name} {other.machine.cpus:g}."


def _default_start(name: str, probe: Estimate) -> str:
    context = probe.settings.multiprocessing_context
    how = "forks a copy of the running process"
    if context != "fork":
        how = f"uses {context}, where each worker imports torch and unpickles the dataset"
    start, stop = format_seconds(probe.start_seconds), format_seconds(probe.shutdown_seconds)
    return f"{name} {how} ({start} to start, {stop} to stop)"


def _where_the_gap_is(slow: Result, fast: Result) -> str:
    theirs, ours = (result.estimate_of(result.recommendation.settings) for result in (slow, fast))
    if theirs is None or ours is None:
        return ""
    parts = zip(wording.PARTS, wording.parts(theirs), wording.parts(ours), strict=True)
    gaps = {part: slower - faster for part, slower, faster in parts}
    part = max(gaps, key=lambda name: gaps[name])
    counts = theirs.settings.num_workers, ours.settings.num_workers
    workers = f", with {counted(counts[0], 'worker')} against {counts[1]}" if counts[0] != counts[1] else ""
    return f" Most of the difference is {part} time: {format_seconds(gaps[part])} more{workers}."


def _per_platform(names: list[str], results: list[Result]) -> tuple[ByPlatform, list[str]]:
    chosen, notes = {}, []
    for platform in PLATFORMS:
        group = [result for result in results if result.machine.rules_of == platform]
        group = [r for r in group if not r.machine.like] or group  # a real machine outranks emulation
        if not group:
            continue
        chosen[platform] = settings, _ = _common_choice(group)
        if _answers_differ(group):
            sharing = [name for name, one in zip(names, results, strict=True) if any(one is r for r in group)]
            measured = all(result.estimate_of(settings) for result in group)
            lightest = "it is the lightest answer, though not measured on each"
            why = "it loses least on any of them" if measured else lightest
            notes.append(
                f"sys.platform cannot tell {' from '.join(sharing)}. The snippet uses {settings} for"
                f" {wording.platform_name(platform)}: {why}. `loadertune show` prints each one's own."
            )
    return chosen, notes


def _remedies_suit(settings: Settings, measured: Result, other: Result) -> bool:
    """They are usable on the other machine, and with the very same code."""
    here, there = (result.workload for result in (measured, other))
    is_usable = all(usable(name, settings, there, other.machine.rules_of) for name in settings.remedies)
    return is_usable and all(r.code(settings, here) == r.code(settings, there) for r in used_by(settings))


def _common_choice(group: list[Result]) -> tuple[Settings, Result]:
    """For machines of one platform: settings that none rules out, measured on all if any such are good."""
    answers = sorted(((r.recommendation.settings, r) for r in group), key=lambda pair: pair[0].num_workers)
    safe = [
        (settings, result)
        for settings, result in (*answers, (Settings(), group[0]))
        if not any(finding.rules_out(settings) for other in group for finding in other.findings)
        and all(_remedies_suit(settings, result, other) for other in group)
    ]

    def worst_loss(pair: tuple[Settings, Result]) -> float:
        estimates = [result.estimate_of(pair[0]) for result in group]
        best = [result.recommendation.projected_seconds for result in group]
        pairs = zip(estimates, best, strict=True)
        return max(e.projected_seconds / b if e and e.eligible and b else math.inf for e, b in pairs)

    among_answers = [pair for pair in safe if any(pair[0] == settings for settings, _ in answers)]
    return min(among_answers or safe or answers, key=worst_loss)
