"""The first thing that every report says. It is one of four."""

import math
from dataclasses import dataclass
from typing import Literal

from loadertune.model.units import counted, format_seconds
from loadertune.report import wording
from loadertune.results import RANK_LOST, Finding, Result

Kind = Literal["Faster", "Already as good as it gets", "Slower but correct", "Not settled"]
_PREDICTION_IS_SURE = 1.15  # as a ratio; the search asks the same of a prediction
_HIDDEN = 0.95  # of the run is the step


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    text: str
    quotes: Finding | None = None  # which then need not be shown again

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


def verdict_of(result: Result) -> Verdict:
    """Of the whole run, so another loader of a script may decide it."""
    own = of_one_loader(result)
    others = [(other, of_one_loader(other, "pass")) for other in result.other_loaders]
    is_for_the_others = own.kind == "Faster" and bool(others and result.gain and result.gain.low <= 1)
    if own.kind != "Already as good as it gets" and not is_for_the_others:
        return own
    if unsupported := _finding(result, "unsupported", only_problems=True):
        return Verdict("Not settled", f"{unsupported.message} Mend that, and tune again.", unsupported)
    for kind in ("Slower but correct", "Faster", "Not settled"):
        for other, verdict in others:
            if verdict.kind == kind:
                return Verdict(verdict.kind, f"in the {wording.role(other)}, {verdict.text}")
    return own


def of_other_loaders(result: Result) -> list[str]:
    """A sentence or two for each."""
    paragraphs = []
    for other in result.other_loaders:
        site, verdict = other.workload.site, of_one_loader(other, "pass")
        where = "on the same line" if site == result.workload.site else f"at {site.place if site else '?'}"
        paragraphs.append(f"The {wording.role(other)} {where} is {verdict.kind.lower()}: {verdict.text}")
    return paragraphs


def in_brief(result: Result) -> str | None:
    """One sentence on a script's other loaders."""
    parts = []
    for other in result.other_loaders:
        now, then = other.baseline.projected_seconds, other.recommendation.projected_seconds
        if other.recommendation.settings == other.baseline.settings:
            parts.append(f"{wording.role(other)} stays as it is")
        elif now and then:
            parts.append(f"{wording.role(other)} takes {format_seconds(then)}, not {format_seconds(now)}")
        else:
            parts.append(f"{wording.role(other)} gets {other.recommendation.settings}")
    return f"The {'; the '.join(parts)}." if parts else None


def of_one_loader(result: Result, each: str = "epoch") -> Verdict:
    ours, theirs = result.recommendation, result.baseline
    whose = "your settings" if result.workload.own_settings else "PyTorch's defaults"
    seconds, passes = ours.projected_seconds, counted(result.workload.epochs, each)
    run = f"{format_seconds(seconds)} for {passes}" if seconds is not None else ""
    if ours.settings == theirs.settings:
        return _keeping(result, f"keep {whose} ({theirs.settings})", run)
    if result.interrupted:
        return Verdict("Not settled", f"{_interruption(result)} The best so far is {ours.settings}.")
    if reasons := wording.against_baseline(result):
        return _correcting(result, f"{whose} ({theirs.settings}) are ruled out by {reasons[0].code}", run)
    use = f"{ours.settings}{', ' * bool(run)}{run}"
    if result.gain is None or theirs.projected_seconds is None:
        text = f"the best within your limits is {use}. To compare {whose}, drop --max-workers and --contexts."
        return Verdict("Not settled", text)
    gain, before = result.gain, format_seconds(theirs.projected_seconds)
    chosen = result.estimate_of(ours.settings)
    if chosen and chosen.predicted and (ended := _finding(result, "budget-ended")):
        return Verdict("Not settled", f"predicted with {use}, not {before}. {ended.message}", ended)
    how = ", projected" * bool(result.workload.site)
    how = (
        ", on the script's own steps"
        if gain.real_steps
        else ", predicted"
        if chosen and chosen.predicted
        else how
    )
    interval = f"{wording.times(gain.low)} to {wording.times(gain.high)}"
    return Verdict(
        "Faster", f"{wording.times(gain.ratio)} ({interval}{how}) with {ours.settings}. {run}, not {before}."
    )


def _keeping(result: Result, keep: str, run: str) -> Verdict:
    if result.interrupted:
        return Verdict("Not settled", f"{_interruption(result)} For now, {keep}.")
    if short := _finding(result, "budget-too-small") or _finding(result, "budget-ended"):
        return Verdict("Not settled", f"for now, {keep}. {short.message}", short)
    if projected := _finding(result, "gain-projected"):
        settle = "To settle it, tune a run with more steps, and without --step-time."
        return Verdict("Not settled", f"for now, {keep}. {projected.message} {settle}", projected)
    is_hidden = result.workload.training_seconds > _HIDDEN * (
        result.recommendation.projected_seconds or math.inf
    )
    if (obstacles := wording.against_every_worker(result)) and not is_hidden:
        return Verdict(
            "Not settled", f"for now, {keep}. {obstacles[0].message} Then tune again.", obstacles[0]
        )
    why = "Loading is already hidden behind the step" if is_hidden else "Nothing safe was clearly faster"
    return Verdict("Already as good as it gets", f"{keep}{', ' * bool(run)}{run}. {why}.")


def _correcting(result: Result, why: str, run: str) -> Verdict:
    now, then = result.baseline.projected_seconds, result.recommendation.projected_seconds
    use = f"Use {result.recommendation.settings}{': ' * bool(run)}{run}"
    if not (now and then):
        return Verdict("Slower but correct", f"{why}, and have no time to compare. {use}.")
    is_faster = result.gain.low > 1 if result.gain else now > _PREDICTION_IS_SURE * then
    if is_faster:
        return Verdict(
            "Faster", f"{wording.times(now / then)}, and correct: {why}. {use}, not {format_seconds(now)}."
        )
    against = f"against {format_seconds(now)} now" + ", which is within the noise" * (then < now)
    return Verdict("Slower but correct", f"{why}. {use}, {against}.")


def _interruption(result: Result) -> str:
    cause = "a rank was lost" if _finding(result, RANK_LOST) else "the tuning was interrupted"
    return f"{cause}. Run it to its end to settle this."


def _finding(result: Result, code: str, only_problems: bool = False) -> Finding | None:
    found = (finding for finding in result.findings if finding.code == code)
    return next((finding for finding in found if finding.level == "problem" or not only_problems), None)
