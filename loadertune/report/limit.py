"""Says what loading costs training, and what limits loading once the answer is in use.

The cost is the run's time less the time of its steps alone. That is more than the waiting which `watch`
measures if workers or other programs slow the steps down, so the report never calls it waiting.

A script has several loaders, and each has a bottleneck of its own. Shown side by side, those could contradict
the whole run's figures. So one share of waiting is worked out for the whole run, and only the loader that
causes most of it has its bottleneck named.
"""

from dataclasses import dataclass

from loadertune.findings import table
from loadertune.findings.bottlenecks import LIMITED_BY_STEP
from loadertune.report import wording
from loadertune.results import Finding, Result, Section, is_busy

# If training waits for less than this share of the run, the step is the limit and loading is not.
NOTABLE_WAIT = 0.1


@dataclass(frozen=True)
class Waiting:
    """The share of the run spent waiting for data, with the present and the recommended settings."""

    now: float
    with_the_answer: float


def waiting_of(result: Result) -> Waiting | None:
    """Return the share of the run that training waits for data, now and with the recommended settings.

    Return None if there is no training step, or if either run time is unknown.

    A script's other loaders count too, unless two loaders feed the training step. The shares are then the
    main loader's alone.
    """
    run_now = result.baseline.projected_seconds
    run_after = result.recommendation.projected_seconds
    if not result.workload.step_seconds or not run_now or not run_after:
        return None

    wait_now, wait_after = _waiting_seconds(result)
    whole = result.whole_run
    if whole is None or _has_a_second_training_loader(result):
        return Waiting(wait_now / run_now, wait_after / run_after)
    for other in result.other_loaders:
        other_wait_now, other_wait_after = _waiting_seconds(other)
        wait_now += other_wait_now
        wait_after += other_wait_after
    return Waiting(wait_now / whole.baseline_seconds, wait_after / whole.projected_seconds)


def _waiting_seconds(loader: Result) -> tuple[float, float]:
    """Return the seconds that one loader adds to its steps, now and with the recommended settings."""
    before = loader.baseline.projected_seconds or 0.0
    after = loader.recommendation.projected_seconds or 0.0
    steps_alone = min(loader.workload.training_seconds, before, after)
    return before - steps_alone, after - steps_alone


def _has_a_second_training_loader(result: Result) -> bool:
    """Return True if two loaders feed the training step, so that neither alone decides its wait."""
    return any(other.workload.also_trains for other in result.other_loaders)


def is_a_bottleneck(finding: Finding) -> bool:
    """Return True if the finding names what limits the loader's speed, such as CPU or storage."""
    return table.kind_of(finding).section is Section.BOTTLENECK


def limit_of(result: Result, details: bool = False) -> str | None:
    """Return sentences on how long training waits for data and why, or None if nothing was timed.

    A dataset or a loader that is tuned without a script gets only the message of its bottleneck, if it has
    one.
    """
    waiting = waiting_of(result)
    if waiting is None or result.workload.site is None:
        bottleneck = _bottleneck_of(result)
        if bottleneck is not None:
            return wording.finding_text(bottleneck, details)
        if waiting is None:
            return None
    return f"{_how_long(result, waiting)} {_cause(result, waiting, details)}"


def _how_long(result: Result, waiting: Waiting) -> str:
    """Say what share of the time loading costs now and, if that is known, with the answer."""
    whole = "training time" if result.workload.learns else "time in the script's loop"
    text = f"Loading costs {_percent(waiting.now)} of the {whole} now"
    changes = any(loader.recommendation.settings != loader.baseline.settings for loader in result.loaders)
    if changes and not _has_a_second_training_loader(result) and not _has_too_long_a_step(result):
        text += f", and would cost {_percent(waiting.with_the_answer)}"
    if waiting.now >= NOTABLE_WAIT and _steps_compete_for_cores(result):
        return f"{text}. That counts steps slowed by busy cores, which `watch` does not."
    return f"{text}."


def _steps_compete_for_cores(result: Result) -> bool:
    """Return True if the step uses the CPU, and shares it with the user's workers or with other programs."""
    machine = result.machine
    step_cores = result.workload.step_cores
    if not step_cores:
        return False
    wanted_cores = result.workload.ranks * (result.baseline.settings.num_workers + step_cores)
    return wanted_cores > machine.cpus or is_busy(machine.busy_cpus, machine.cpus)


def _percent(share: float) -> str:
    """Format a share as a whole percentage, or as "under 1%" so that a small wait never reads as none."""
    if share < 0.01:
        return "under 1%"
    return f"{share:.0%}"


def _has_too_long_a_step(result: Result) -> bool:
    """Return True if the answer has no workers, and its steps add up to more than its run.

    The step's time is then too high, so the run less its steps does not tell how long training would wait.
    """
    run_seconds = result.recommendation.projected_seconds or 0.0
    has_workers = result.recommendation.settings.num_workers > 0
    return not has_workers and result.workload.training_seconds > run_seconds


def _cause(result: Result, waiting: Waiting, details: bool) -> str:
    """Say what limits the run with the recommended settings: the step, or the slowest loader's bottleneck.

    `waiting` has the share of the run that is spent waiting for data, now and with those settings.
    """
    if waiting.with_the_answer < NOTABLE_WAIT:
        if waiting.now < NOTABLE_WAIT:
            return "The step is the limit, and loading is not."
        return "The step is then the limit."

    slowest = max(result.loaders, key=lambda loader: _waiting_seconds(loader)[1])
    bottleneck = _bottleneck_of(slowest)
    if bottleneck is None:
        text = "Loading is the limit. To go faster, do less for each sample, or use faster storage."
    elif LIMITED_BY_STEP.matches(bottleneck):
        # That finding's own share is for one loader, so it is not repeated beside the whole run's.
        text = "The workers keep up, but starting them and receiving their batches is the limit."
    else:
        text = wording.finding_text(bottleneck, details)
    if slowest is result:
        return text
    return f"Most of that is for the {wording.role(slowest)}. {text}"


def _bottleneck_of(loader: Result) -> Finding | None:
    """Return the finding that names what limits this loader's speed, or None if it has none."""
    for finding in loader.findings:
        if is_a_bottleneck(finding):
            return finding
    return None
