"""Says how long training waits for data, and what limits loading once the answer is in use.

A script has several loaders, and each has a bottleneck of its own. Shown side by side, those could contradict
the whole run's figures. So one share of waiting is worked out for the whole run, and only the loader that
causes most of it has its bottleneck named.
"""

from dataclasses import dataclass

from loadertune.findings import table
from loadertune.findings.bottlenecks import LIMITED_BY_STEP
from loadertune.report import wording
from loadertune.results import Finding, Result, Section

# If training waits for less than this share of the run, the step is the limit and loading is not.
NOTABLE_WAIT = 0.1


@dataclass(frozen=True)
class Waiting:
    """The shares of the whole run that go to waiting for any loader."""

    now: float
    with_the_answer: float


def waiting_of(result: Result) -> Waiting | None:
    """Returns None if there is no training step, or if a run has no time."""
    before = result.baseline.projected_seconds
    after = result.recommendation.projected_seconds
    if not result.workload.step_seconds or not before or not after:
        return None

    seconds_now, seconds_after = _waiting_seconds(result)
    whole = result.whole_run
    if whole is None or _shares_the_step(result):
        return Waiting(seconds_now / before, seconds_after / after)
    for other in result.other_loaders:
        its_seconds_now, its_seconds_after = _waiting_seconds(other)
        seconds_now += its_seconds_now
        seconds_after += its_seconds_after
    return Waiting(seconds_now / whole.baseline_seconds, seconds_after / whole.projected_seconds)


def _waiting_seconds(loader: Result) -> tuple[float, float]:
    before = loader.baseline.projected_seconds or 0.0
    after = loader.recommendation.projected_seconds or 0.0
    steps_alone = min(loader.workload.training_seconds, before, after)
    return before - steps_alone, after - steps_alone


def _shares_the_step(result: Result) -> bool:
    """With a second training loader, the first alone does not decide how long training waits."""
    return any(other.workload.also_trains for other in result.other_loaders)


def is_a_bottleneck(finding: Finding) -> bool:
    return table.kind_of(finding).section is Section.BOTTLENECK


def limit_of(result: Result, details: bool = False) -> str | None:
    """Returns the sentences on waiting and on its cause. It returns None if nothing was timed."""
    waiting = waiting_of(result)
    if waiting is None or result.workload.site is None:
        bottleneck = _bottleneck_of(result)
        if bottleneck is not None:
            return wording.finding_text(bottleneck, details)
        if waiting is None:
            return None
    return f"{_how_long(result, waiting)} {_cause(result, waiting, details)}"


def _how_long(result: Result, waiting: Waiting) -> str:
    subject = "Training" if result.workload.learns else "The script"
    text = f"{subject} waits for data {_percent(waiting.now)} of the time now"
    changes = any(loader.recommendation.settings != loader.baseline.settings for loader in result.loaders)
    if not changes or _shares_the_step(result) or _has_too_long_a_step(result):
        return f"{text}."
    return f"{text}, and would wait {_percent(waiting.with_the_answer)}."


def _percent(share: float) -> str:
    if share < 0.01:
        return "under 1%"
    return f"{share:.0%}"


def _has_too_long_a_step(result: Result) -> bool:
    """Returns True if the steps alone outlast the run, so that their difference is not the wait."""
    run_seconds = result.recommendation.projected_seconds or 0.0
    has_workers = result.recommendation.settings.num_workers > 0
    return not has_workers and result.workload.training_seconds > run_seconds


def _cause(result: Result, waiting: Waiting, details: bool) -> str:
    if waiting.with_the_answer < NOTABLE_WAIT:
        if waiting.now < NOTABLE_WAIT:
            return "The step is the limit, and loading is not."
        return "The step is then the limit."

    slowest = max(result.loaders, key=lambda loader: _waiting_seconds(loader)[1])
    bottleneck = _bottleneck_of(slowest)
    if bottleneck is None:
        text = "Loading is the limit."
    elif LIMITED_BY_STEP.matches(bottleneck):
        # That finding's own share is for one loader, so it is not repeated beside the whole run's.
        text = "Starting workers and taking batches over is the limit: loading keeps up otherwise."
    else:
        text = wording.finding_text(bottleneck, details)
    if slowest is result:
        return text
    return f"Most of that is for the {wording.role(slowest)}. {text}"


def _bottleneck_of(loader: Result) -> Finding | None:
    for finding in loader.findings:
        if is_a_bottleneck(finding):
            return finding
    return None
