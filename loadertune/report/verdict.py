"""The verdict, which is the first thing that every report says.

It is one of four kinds. Each loader gets its own, by whether the answer keeps the user's settings, replaces
settings that a finding rules out, or replaces them only for speed. A script's verdict is that of its training
loader, unless that has nothing to report and another loader has. Either way, its figures are those of the
script's whole run.
"""

from dataclasses import dataclass, replace
from typing import Literal

from loadertune.findings.budget import BUDGET_ENDED, BUDGET_TOO_SMALL
from loadertune.findings.ranks import RANK_LOST
from loadertune.findings.script import GAIN_PROJECTED, UNSUPPORTED
from loadertune.report import wording
from loadertune.results import Finding, Result, Settings
from loadertune.units import counted, format_seconds

Kind = Literal["Faster", "Already as good as it gets", "Slower but correct", "Not settled"]

# A gain that was never measured counts as sure above this ratio.
_SURE_PREDICTED_GAIN = 1.15
# Loading is hidden if the training step takes more than this share of the run.
_HIDDEN_SHARE = 0.95


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    text: str
    # The finding whose message is part of the text, and so need not be shown again.
    quotes: Finding | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


def verdict_of(result: Result) -> Verdict:
    """The verdict on the whole run, which another loader of a script may decide."""
    whole = _with_the_whole_run(result, result)
    noun = "epoch" if result.workload.learns else "pass"
    own = of_one_loader(whole, noun)
    if not _leaves_it_to_other_loaders(own, result, whole):
        return own

    for finding in result.findings:
        if UNSUPPORTED.matches(finding) and finding.level == "problem":
            return Verdict("Not settled", f"{finding.message} Mend that, and tune again.", quotes=finding)

    for kind in ("Slower but correct", "Faster", "Not settled"):
        for other in result.other_loaders:
            verdict = of_one_loader(other, "pass")
            if verdict.kind != kind:
                continue
            if result.whole_run:
                verdict = of_one_loader(_with_the_whole_run(other, result), noun)
            return Verdict(verdict.kind, f"in the {wording.role(other)}, {verdict.text}")
    return own


def _with_the_whole_run(loader: Result, script: Result) -> Result:
    """Returns one loader's result with the script's times, epochs and gain in place of its own."""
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
    if own.kind == "Already as good as it gets":
        return True
    # The training loader may change only because it shares its line with a loader that gains.
    # Its gain may also be used up by another loader that has to become slower.
    has_no_sure_gain = any(gain is not None and gain.low <= 1 for gain in (result.gain, whole.gain))
    return own.kind == "Faster" and has_no_sure_gain and bool(result.other_loaders)


def of_other_loaders(result: Result) -> list[str]:
    """A sentence or two on each of a script's other loaders."""
    paragraphs = []
    for other in result.other_loaders:
        site = other.workload.site
        if site == result.workload.site:
            where = "on the same line"
        elif site is None:
            where = "at ?"
        else:
            where = f"at {site.place}"
        verdict = of_one_loader(other, "pass")
        paragraphs.append(f"The {wording.role(other)} {where} is {verdict.kind.lower()}: {verdict.text}")
    return paragraphs


def in_brief(result: Result) -> str | None:
    """One sentence on all of a script's other loaders."""
    roles = [wording.role(other) for other in result.other_loaders]
    clauses = []
    for other, role in zip(result.other_loaders, roles, strict=True):
        if roles.count(role) > 1 and other.workload.samples:
            role += f" of {counted(other.workload.samples, 'sample')}"
        before = other.baseline.projected_seconds
        after = other.recommendation.projected_seconds
        if other.recommendation.settings == other.baseline.settings:
            clauses.append(f"{role} stays as it is")
        elif before and after:
            clauses.append(f"{role} takes {format_seconds(after)}, not {format_seconds(before)}")
        else:
            clauses.append(f"{role} gets {other.recommendation.settings}")
    if not clauses:
        return None
    return f"The {'; the '.join(dict.fromkeys(clauses))}."


def of_one_loader(result: Result, epoch_noun: str = "epoch") -> Verdict:
    """`epoch_noun` is what one reading of this loader is called, such as a validation loader's "pass"."""
    settings = result.recommendation.settings
    run = _run_time(result, epoch_noun)
    if settings == result.baseline.settings:
        return _keeping(result, run)
    if result.interrupted:
        return Verdict("Not settled", f"{_interruption(result)} The best so far is {settings}.")
    against_baseline = wording.against_baseline(result)
    if against_baseline:
        return _correcting(result, against_baseline[0], run)
    return _speeding_up(result, run)


def _keeping(result: Result, run: str) -> Verdict:
    """The answer is the settings that the user has now."""
    keep = f"keep {_baseline_name(result)} ({result.baseline.settings})"
    if any(other.recommendation.settings != other.baseline.settings for other in result.other_loaders):
        keep += " for the first loader"
    if result.interrupted:
        return Verdict("Not settled", f"{_interruption(result)} For now, {keep}.")

    out_of_time = BUDGET_TOO_SMALL.first_in(result.findings) or BUDGET_ENDED.first_in(result.findings)
    if out_of_time:
        return Verdict("Not settled", f"for now, {keep}. {out_of_time.message}", quotes=out_of_time)

    projected = GAIN_PROJECTED.first_in(result.findings)
    if projected:
        advice = "To settle it, tune a run with more steps."
        if "--step-time" in projected.message:
            advice = "To settle it, tune without --step-time."
        return Verdict("Not settled", f"for now, {keep}. {projected.message} {advice}", quotes=projected)

    keep_and_run = wording.joined(keep, run, separator=", ")
    if _loading_is_hidden(result):
        text = f"{keep_and_run}. Loading is already hidden behind the step."
        return Verdict("Already as good as it gets", text)

    obstacles = wording.against_every_worker(result)
    if obstacles:
        text = f"for now, {keep}. {obstacles[0].message} Then tune again."
        return Verdict("Not settled", text, quotes=obstacles[0])
    return Verdict("Already as good as it gets", f"{keep_and_run}. Nothing safe was clearly faster.")


def _correcting(result: Result, reason: Finding, run: str) -> Verdict:
    """The user's settings have to change whatever that costs, because `reason` rules them out."""
    why = f"{_baseline_name(result)} ({result.baseline.settings}) are ruled out by {reason.code}"
    use = wording.joined(f"Use {result.recommendation.settings}", run, separator=": ")
    before = result.baseline.projected_seconds
    after = result.recommendation.projected_seconds
    if not before or not after:
        return Verdict("Slower but correct", f"{why}, and have no time to compare. {use}.")

    is_faster = result.gain.low > 1 if result.gain else before > _SURE_PREDICTED_GAIN * after
    is_predicted = _is_predicted(result, result.recommendation.settings)
    is_predicted |= _is_predicted(result, result.baseline.settings)
    label = " (predicted)" if is_predicted else ""
    if is_faster:
        gain = wording.times(before / after) + label
        text = f"{gain}, and correct: {why}. {use}, not {format_seconds(before)}."
        return Verdict("Faster", text)

    against = f"against {format_seconds(before)} now{label}"
    if after < before:
        against += ", which is within the noise"
    return Verdict("Slower but correct", f"{why}. {use}, {against}.")


def _speeding_up(result: Result, run: str) -> Verdict:
    """Nothing is wrong with the user's settings, but the answer is another."""
    settings = result.recommendation.settings
    settings_and_run = wording.joined(str(settings), run, separator=", ")
    gain = result.gain
    if gain is None or result.baseline.projected_seconds is None:
        advice = f"To compare {_baseline_name(result)}, drop --max-workers and --contexts."
        return Verdict("Not settled", f"the best within your limits is {settings_and_run}. {advice}")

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
    text = f"{wording.times(gain.ratio)} ({interval}) with {settings}. {run}, not {before}."
    return Verdict("Faster", text)


def _is_predicted(result: Result, settings: Settings) -> bool:
    """Returns True if the time of these settings comes from the cost model, and from no trial."""
    estimate = result.estimate_of(settings)
    return estimate is not None and estimate.predicted


def _baseline_name(result: Result) -> str:
    return "your settings" if result.workload.own_settings else "PyTorch's defaults"


def _run_time(result: Result, epoch_noun: str) -> str:
    """Such as "12 s for 3 epochs". It is empty if the answer was neither timed nor predicted."""
    seconds = result.recommendation.projected_seconds
    if seconds is None:
        return ""
    return f"{format_seconds(seconds)} for {counted(result.workload.epochs, epoch_noun)}"


def _loading_is_hidden(result: Result) -> bool:
    estimate = result.estimate_of(result.recommendation.settings)
    if estimate is None:
        return False
    return result.workload.training_seconds > _HIDDEN_SHARE * estimate.projected_seconds


def _interruption(result: Result) -> str:
    cause = "a rank was lost" if RANK_LOST.first_in(result.findings) else "the tuning was interrupted"
    return f"{cause}. Run it to its end to settle this."
