"""Writes the verdict, which is the first thing that every report says.

It says what to do, and what that gains. Its kind depends on whether the answer keeps the user's settings,
replaces settings that a finding rules out, or replaces them only for speed. A script's verdict is that of its
training loader, unless that has nothing to report and another loader has. Either way, its figures are those
of the script's whole run.
"""

from dataclasses import dataclass, replace
from typing import Literal

from loadertune.findings.budget import BUDGET_ENDED, BUDGET_TOO_SMALL
from loadertune.findings.ranks import RANK_LOST
from loadertune.findings.script import GAIN_PROJECTED, UNSUPPORTED
from loadertune.report import bans, limit, wording
from loadertune.results import Finding, Result, Settings
from loadertune.units import counted, format_seconds, listed

Kind = Literal[
    "Faster",
    "Slower but correct",
    "Already as good as it gets",  # The settings stay, and training hardly waits or has no known step.
    "Limited by loading",  # The settings stay although training waits, because nothing safe is faster.
    "Held back",  # The settings stay, because a finding rules out faster ones.
    "Not settled",
]
_KEEPING: tuple[Kind, ...] = ("Already as good as it gets", "Limited by loading", "Held back")
# These options can leave the user's own settings out of the search.
_NARROWING_OPTIONS = ("--max-workers", "--contexts")

# A gain that was never measured counts as sure above this ratio.
_SURE_PREDICTED_GAIN = 1.15


@dataclass(frozen=True)
class Verdict:
    """The first sentences of a report: a label such as "Faster", and then what to do and what it gains."""

    kind: Kind
    text: str
    # The finding whose message is part of the text, and so need not be shown again.
    quotes: Finding | None = None
    # This is the script's loader that the text is about, if that is not its main one.
    other_loader: Result | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


@dataclass(frozen=True)
class _Outlook:
    """Reasons to be unhappy with the present settings: how long training waits, and costly findings.

    For a script's verdict, it covers all of the script's loaders.
    """

    waiting: limit.Waiting | None
    costly_codes: list[str]  # These findings rule out settings that would be clearly faster.


def _outlook_of(result: Result) -> _Outlook:
    """Return how long training waits for data, and which findings rule out faster settings."""
    return _Outlook(limit.waiting_of(result), bans.codes_that_cost_speed(result))


def verdict_of(result: Result) -> Verdict:
    """Return the verdict on the whole run.

    It is about the training loader, unless that one stays as it is or has no sure gain. The verdict is then
    about another of the script's loaders, if one has a change or a doubt to report.
    """
    whole = _with_the_whole_run(result, result)
    noun = "epoch" if result.workload.learns else "pass"
    own = _of_one_loader(whole, noun, _outlook_of(result))
    if not _leaves_it_to_other_loaders(own, result, whole):
        return own

    for finding in result.findings:
        if UNSUPPORTED.matches(finding) and finding.level == "problem":
            return Verdict("Not settled", f"{finding.message} Fix that, and tune again.", quotes=finding)

    for kind in ("Slower but correct", "Faster", "Not settled"):
        for other in result.other_loaders:
            if _of_one_loader(other, "pass", _outlook_of(other)).kind == kind:
                return _led_by(other, result, noun)
    return own


def _led_by(other: Result, script: Result, epoch_noun: str) -> Verdict:
    """Return a script's verdict when the news is about `other`, such as its validation loader.

    The times are still those of the script's whole run, if they are known.
    """
    if script.whole_run is None:
        epoch_noun = "pass"
    whole = replace(_with_the_whole_run(other, script), options=script.options)
    where = f" in the {wording.role(other)}"
    verdict = _of_one_loader(whole, epoch_noun, _outlook_of(script), where)
    return replace(verdict, other_loader=other)


def _with_the_whole_run(loader: Result, script: Result) -> Result:
    """Return one loader's result with the script's times, epochs and gain in place of its own.

    The verdict then speaks of the script's whole run, with all its loaders, and not of one loader's part in
    it.
    """
    whole = script.whole_run
    if whole is None:
        return loader
    return replace(
        loader,
        workload=loader.workload.but(epochs=script.workload.epochs),
        baseline=replace(loader.baseline, projected_seconds=whole.baseline_seconds),
        recommendation=replace(loader.recommendation, projected_seconds=whole.projected_seconds),
        gain=whole.gain if loader.gain else None,
    )


def _leaves_it_to_other_loaders(own: Verdict, result: Result, whole: Result) -> bool:
    """Return True if the report's first sentence may be about a loader other than the training loader.

    That is so if the training loader keeps its settings, or if its speed-up may be noise (`gain.low` is the
    lower end of its interval). `own` is its verdict, and `whole` is `result` with the times of the script's
    whole run.
    """
    if own.kind in _KEEPING:
        return True
    # The training loader may change only because it shares its line with a loader that gains.
    # Its gain may also be used up by another loader that has to become slower.
    has_no_sure_gain = any(gain is not None and gain.low <= 1 for gain in (result.gain, whole.gain))
    return own.kind == "Faster" and has_no_sure_gain and bool(result.other_loaders)


def of_other_loaders(result: Result) -> list[str]:
    """Return a short verdict for each of a script's loaders besides the training loader."""
    paragraphs = []
    for other in result.other_loaders:
        site = other.workload.site
        if site == result.workload.site:
            where = "on the same line"
        elif site is None:
            where = "at ?"
        else:
            where = f"at {site.place}"
        verdict = _of_one_loader(replace(other, options=result.options), "pass", _outlook_of(other))
        paragraphs.append(f"The {wording.role(other)} {where} is {verdict.kind.lower()}: {verdict.text}")
    return paragraphs


def about_other_loaders(result: Result, lead: Verdict) -> str | None:
    """Return one sentence on the settings of each loader that the verdict `lead` is not about.

    It has no times, because the verdict's times include all loaders. Return None if there is only one loader.
    """
    leader = lead.other_loader or result
    roles = [wording.role(other) for other in result.other_loaders]
    clauses = []
    for loader in result.loaders:
        if loader is leader:
            continue
        role = _main_role(result) if loader is result else wording.role(loader)
        if roles.count(role) > 1 and loader.workload.samples:
            role += f" of {counted(loader.workload.samples, 'sample')}"
        settings = loader.recommendation.settings
        if settings == loader.baseline.settings:
            clauses.append(f"{role} stays as it is")
        elif settings == leader.recommendation.settings:
            clauses.append(f"{role} gets the same settings")
        else:
            clauses.append(f"{role} gets {settings}")
    if not clauses:
        return None
    joined_clauses = "; the ".join(dict.fromkeys(clauses))
    return f"The {joined_clauses}."


def _main_role(result: Result) -> str:
    """Return what a report calls a script's main loader."""
    return "training loader" if result.workload.learns else "main loader"


def _of_one_loader(result: Result, epoch_noun: str, outlook: _Outlook, where: str = "") -> Verdict:
    """Return the verdict on one loader, by whether its settings stay, must change or get faster.

    `epoch_noun` is "epoch", or "pass" for a loader that does not train. `where` is a phrase such as " in the
    validation loader", which follows the settings.

    `outlook` says how long training waits for data, and which problems rule out faster settings.
    """
    settings = result.recommendation.settings
    run = _run_time(result, epoch_noun)
    if settings == result.baseline.settings:
        return _keeping(result, run, outlook, where)
    if result.interrupted:
        return Verdict("Not settled", f"{_interruption(result)} The best so far is {settings}{where}.")
    against_baseline = wording.against_baseline(result)
    if against_baseline:
        return _correcting(result, against_baseline[0], run, where)
    return _speeding_up(result, run, where)


def _keeping(result: Result, run: str, outlook: _Outlook, where: str) -> Verdict:
    """Return the verdict for an answer that keeps the user's present settings, with the reason why.

    `run` is a phrase such as "12 s for 3 epochs", and `where` names the loader if that is needed.

    `outlook` says how long training waits for data, and which problems rule out faster settings.
    """
    keep = f"keep {_baseline_name(result)} ({result.baseline.settings}){where}"
    if any(other.recommendation.settings != other.baseline.settings for other in result.other_loaders):
        keep += f" for the {_main_role(result)}"
    if result.interrupted:
        return Verdict("Not settled", f"{_interruption(result)} For now, {keep}.")

    out_of_time = BUDGET_TOO_SMALL.first_in(result.findings) or BUDGET_ENDED.first_in(result.findings)
    if out_of_time:
        return Verdict("Not settled", f"for now, {keep}. {out_of_time.message}", quotes=out_of_time)

    projected = GAIN_PROJECTED.first_in(result.findings)
    if projected:
        text = f"for now, {keep}. {projected.message}"
        if "--step-time" in result.options:
            text += " To settle it, tune without --step-time."
        return Verdict("Not settled", text, quotes=projected)

    keep_and_run = wording.joined(keep, run, separator=", ")
    waiting = outlook.waiting
    if waiting is not None and waiting.with_the_answer < limit.NOTABLE_WAIT:
        return Verdict("Already as good as it gets", f"{keep_and_run}.")

    obstacles = wording.against_every_worker(result)
    if obstacles:
        text = f"for now, {keep}. {obstacles[0].message} Then tune again."
        return Verdict("Not settled", text, quotes=obstacles[0])

    if outlook.costly_codes:
        advice = f"Fix {listed(outlook.costly_codes)}, and tune again."
        return Verdict("Held back", f"for now, {keep_and_run}. {advice}")

    reason = "Nothing safe was clearly faster."
    given = _narrowing_options(result)
    if given:
        reason = f"Within your {listed(given)}, nothing safe was clearly faster."
    if waiting is None:
        return Verdict("Already as good as it gets", f"{keep_and_run}. {reason}")
    return Verdict("Limited by loading", f"{keep_and_run}. {reason}")


def _narrowing_options(result: Result) -> list[str]:
    """Return the options that the user gave to restrict the search, such as --max-workers."""
    return [option for option in _NARROWING_OPTIONS if option in result.options]


def _correcting(result: Result, reason: Finding, run: str, where: str) -> Verdict:
    """Return the verdict where the finding `reason` rules out the user's present settings.

    They have to change whatever that costs, so the verdict is "Slower but correct" unless the answer is
    surely faster.
    """
    why = f"{_baseline_name(result)} ({result.baseline.settings}){where} are ruled out by {reason.code}"
    use = wording.joined(f"Use {result.recommendation.settings}", run, separator=": ")
    before = result.baseline.projected_seconds
    after = result.recommendation.projected_seconds
    if not before or not after:
        return Verdict("Slower but correct", f"{why}, and have no time to compare. {use}.")

    is_faster = before > _SURE_PREDICTED_GAIN * after
    if result.gain:  # A measured interval is better evidence than the two times alone.
        is_faster = result.gain.low > 1
    is_predicted = _is_predicted(result, result.recommendation.settings)
    is_predicted |= _is_predicted(result, result.baseline.settings)
    label = " (predicted)" if is_predicted else ""
    if is_faster and after < before:
        gain = wording.times(before / after) + label
        text = f"{gain}, and correct: {why}. {use}, not {format_seconds(before)}."
        return Verdict("Faster", text)

    against = f"against {format_seconds(before)} now{label}"
    if after < before:
        against += ", which is within the noise"
    return Verdict("Slower but correct", f"{why}. {use}, {against}.")


def _speeding_up(result: Result, run: str, where: str) -> Verdict:
    """Return the verdict where the user's settings are correct, but others are recommended for speed.

    `run` is a phrase such as "12 s for 3 epochs", and `where` names the loader if that is needed. The text
    says whether the gain was timed in a script's own loop (`real_steps`), projected from short timings, or
    only predicted.
    """
    settings = result.recommendation.settings
    settings_and_run = wording.joined(f"{settings}{where}", run, separator=", ")
    gain = result.gain
    if gain is None or result.baseline.projected_seconds is None:
        return _without_a_comparison(result, settings_and_run)

    before = format_seconds(result.baseline.projected_seconds)
    is_predicted = _is_predicted(result, settings)
    budget_ended = BUDGET_ENDED.first_in(result.findings)
    if is_predicted and budget_ended:
        text = f"predicted with {settings_and_run}, not {before}. {budget_ended.message}"
        return Verdict("Not settled", text, quotes=budget_ended)

    interval = f"{wording.times(gain.low)} to {wording.times(gain.high)}"
    if gain.real_steps:
        interval += ", on the script's own steps"
    elif is_predicted:
        interval += ", predicted"
    elif result.workload.site is not None:
        interval += ", projected"
    text = f"{wording.times(gain.ratio)} ({interval}) with {settings}{where}. {run}, not {before}."
    projected = GAIN_PROJECTED.first_in(result.findings)
    if projected:
        text += f" {projected.message}"
    return Verdict("Faster", text, quotes=projected)


def _without_a_comparison(result: Result, settings_and_run: str) -> Verdict:
    """Return the verdict where the user's settings were not timed, so that no gain is known."""
    given = _narrowing_options(result)
    if given:
        advice = f"To compare {_baseline_name(result)}, drop {listed(given)}."
        return Verdict("Not settled", f"the best within your limits is {settings_and_run}. {advice}")
    reason = f"The gain is unknown, because {_baseline_name(result)} were not timed."
    return Verdict("Not settled", f"the best is {settings_and_run}. {reason}")


def _is_predicted(result: Result, settings: Settings) -> bool:
    """Return True if the time of these settings comes from the cost model, and from no trial."""
    estimate = result.estimate_of(settings)
    return estimate is not None and estimate.predicted


def _baseline_name(result: Result) -> str:
    """Return what a report calls the settings that the answer is compared with."""
    return "your settings" if result.workload.own_settings else "PyTorch's defaults"


def _run_time(result: Result, epoch_noun: str) -> str:
    """Return a phrase such as "12 s for 3 epochs", or "" if the answer was neither timed nor predicted."""
    seconds = result.recommendation.projected_seconds
    if seconds is None:
        return ""
    return f"{format_seconds(seconds)} for {counted(result.workload.epochs, epoch_noun)}"


def _interruption(result: Result) -> str:
    """Say why the tuning ended early, and that it has to run to its end for a firm answer."""
    cause = "a rank was lost" if RANK_LOST.first_in(result.findings) else "the tuning was interrupted"
    return f"{cause}. Run it to its end to settle this."
