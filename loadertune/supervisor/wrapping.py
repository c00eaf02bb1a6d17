"""The stage that inspects the dataset for the wrappers, and the notes about remedies that the result gets.

A wrapper is offered only once its probe has looked at the dataset, which `inspect` has a trial process do.
If the user allowed no wrapper, a quick look is still worth taking: `findings` can then predict the run as if
they had, and name the option that would pay.
"""

import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from loadertune import remedies
from loadertune.findings.notes import TRY_A_WRAPPER, WRAPPER_RULED_OUT
from loadertune.options import nearest_existing
from loadertune.protocol.messages import Inspect, Waits
from loadertune.remedies.flags import Room
from loadertune.results import Estimate, Finding, Settings, Workload
from loadertune.search.choice import fastest
from loadertune.search.planning.candidates import Candidates
from loadertune.search.planning.speed_ups import SpeedUps
from loadertune.search.runner import TrialRunner
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.units import format_number, listed

logger = logging.getLogger(__name__)

_PASS_SECONDS = 0.05  # One pass over the watched samples should take about this long.
_PASSES = 12  # The probes make about this many passes in all.
_FEWEST_SAMPLES = 4
_MOST_SAMPLES = 64
_USUAL_INSPECTION = 10.0  # Fewer samples are read if the probes would take more seconds than this.
# If the user allowed wrappers, the budget may extend by this much after the inspection, to time them.
_SECONDS_TO_TRY_WRAPPERS = 30.0
# A glance is a quick inspection that only shows whether an option would pay. It reads few enough samples to
# take the first of these times, and is left out if even one sample would take longer than the second.
_USUAL_GLANCE = 2.0
_LONGEST_GLANCE = 6.0
# An option is suggested if it would make the run this many times faster, with these seconds to spare.
_WORTH_A_HINT = 1.3
_LEAST_SAVED_SECONDS = 0.1
_SPARE_SHARE = 0.5  # A remedy may fill this share of the memory that is free.


def inspect(tuning: LoaderTuning) -> None:
    """Examines how the dataset reads, to learn which wrappers (threads, caches) are safe and would help.

    The results go into the workload. The examination is thorough only if the user gave `--wrap` or `--cache`,
    and is left out if there is no time for it.
    """
    runner = tuning.runner
    workload = runner.log.workload
    if runner.forecast is None or workload.traits is not None or not runner.space.remedies:
        return
    reason = _why_not_wrappable(workload)
    if reason is not None:
        logger.debug("The dataset is not inspected, because %s.", reason)
        return

    seconds_a_sample = runner.forecast.model.costs.cold.seconds / workload.batch_samples
    samples = int(_PASS_SECONDS / seconds_a_sample)
    samples = max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, samples))
    samples = _fewer_if_slow(samples, seconds_a_sample, workload)
    seconds = _PASSES * samples * seconds_a_sample + tuning.pool.seconds_to_inspect
    if workload.wraps:
        # The user asked for wrappers, so slow data checks must not have used up the time to try them.
        runner.budget.raise_ceiling(seconds + _SECONDS_TO_TRY_WRAPPERS)
        has_time = runner.budget.could_fit(seconds)
    else:
        has_time = seconds <= _LONGEST_GLANCE and runner.budget.fits(seconds)
    if not has_time:
        logger.debug("The dataset is not inspected, because there is no time for the %.1f s.", seconds)
        return
    if workload.wraps:
        runner.budget.make_room(seconds, "check which wrappers are safe for this dataset")

    runner.listener.doing("Looking at how the dataset reads")
    a_third_of_the_budget = max(runner.budget.left, 0.0) / 3
    request = Inspect(samples, is_thorough=workload.wraps, whole_seconds=a_third_of_the_budget)
    batch_seconds = runner.waits(Settings()).batch_seconds or 0.0
    traits = tuning.pool.inspect(request, Waits(max(batch_seconds, seconds)))
    runner.log.learn(traits=traits, machines=len(runner.constraints.nodes))
    for flag in remedies.FLAGS:
        facts = flag.facts_within(workload, _room(runner))
        runner.log.learn(**facts)


def _fewer_if_slow(samples: int, seconds_a_sample: float, workload: Workload) -> int:
    """Returns the number of samples to inspect, lowered if that many would take too long."""
    seconds_for_one = _PASSES * seconds_a_sample
    if workload.wraps:
        return max(2, min(samples, int(_USUAL_INSPECTION / seconds_for_one)))
    return max(1, min(samples, int(_USUAL_GLANCE / seconds_for_one)))


def _why_not_wrappable(workload: Workload) -> str | None:
    """Returns why the dataset cannot be wrapped in threads or a cache, or None if only a test can tell."""
    if not workload.accepts_code:
        return "your framework takes only keywords"
    if workload.stream:
        return "a stream has no indices"
    if workload.cache:
        return f"the dataset fills `{workload.cache}` as it reads"
    return None


def _room(runner: TrialRunner) -> Room:
    """Returns how much memory and disk space a cache may use on this machine."""
    machine = runner.constraints.nodes[0].machine
    limits = machine.memory_free, runner.constraints.options.max_memory
    tightest = min(limit for limit in limits if limit is not None)
    memory = int(_SPARE_SHARE * tightest)
    folder = runner.log.workload.cache_dir
    if folder is None:
        return Room(memory)
    # An earlier run's cache may be what fills this disk, so the limit is its whole size.
    existing = nearest_existing(Path(os.path.expanduser(folder)))
    return Room(memory, disk=shutil.disk_usage(existing).total)


def findings(runner: TrialRunner, chosen: Settings) -> Iterator[Finding]:
    """Yields the result's remarks on extra code, given `chosen`, the recommended settings.

    They are notes on the code that is recommended, the reasons why dataset wrappers (threads, caches) were
    ruled out, and options such as `--wrap` that would pay.
    """
    workload = runner.log.workload
    _log_offers(runner)
    for remedy in remedies.used_by(chosen):
        yield from remedy.notes(workload)
    if runner.forecast is None or not runner.space.remedies:
        return

    objections = _objections(workload, chosen, runner.space.platform)
    if objections:
        yield WRAPPER_RULED_OUT.finding(" ".join(objections))
    answer = runner.forecast.estimate(chosen)
    yield from remedies.advice(answer, workload, runner.space.platform)
    hints = _hints(runner, answer)
    if hints:
        choices = "; or ".join(hints)
        yield TRY_A_WRAPPER.finding(f"Probably faster still: {choices}.")


def _log_offers(runner: TrialRunner) -> None:
    """Logs for `--debug` which loaders could use each remedy (extra code), and why the others could not.

    The search asks the same question thousands of times, so it is asked once more here, when all is known.
    """
    if not logger.isEnabledFor(logging.DEBUG):
        return
    space = runner.space
    if not space.remedies:
        logger.debug("No remedy is offered, because the options ask for keywords only.")
        return

    loaders = {"no workers": Settings()}
    for context in space.contexts:
        loaders[f"{context} workers"] = Settings(1, context)
        if space.can_pin:
            loaders[f"pinned {context} workers"] = Settings(1, context, pin_memory=True)
    for remedy in remedies.REMEDIES.values():
        labels_by_reason: dict[str | None, list[str]] = {}
        for label, settings in loaders.items():
            reason = remedies.why_unusable(remedy, settings, runner.log.workload, space.platform)
            labels_by_reason.setdefault(reason, []).append(label)
        for reason, labels in labels_by_reason.items():
            where = "any loader"
            if len(labels) < len(loaders):
                where = listed(labels)
            if reason is None:
                logger.debug("%s is offered with %s.", remedy.name, where)
            else:
                logger.debug("%s is not offered with %s: %s.", remedy.name, where, reason.rstrip("."))


def _objections(workload: Workload, chosen: Settings, platform: str) -> list[str]:
    """Returns sentences on why dataset wrappers that `--wrap` or `--cache` allowed were not tried."""
    if workload.wraps and workload.traits is None:
        reason = _why_not_wrappable(workload)
        if reason is None:
            reason = "the dataset could not be inspected in-process, or not in time"
        nouns = [wrapper.noun for wrapper in reversed(remedies.PROBED_WRAPPERS)]
        *others, last = dict.fromkeys(nouns)  # This drops repeats, and keeps the order.
        all_but_the_last = ", ".join(others)
        return [f"No {all_but_the_last} or {last}: {reason}."]

    objections = set()
    cache = remedies.cache_of(chosen)
    for remedy in remedies.REMEDIES.values():
        if cache is not None and remedy.flag is cache.flag:
            continue  # The user has the cache that they asked for, if of another kind.
        if remedy.flag is None or not remedy.flag.is_given(workload):
            continue
        objection = remedy.flag.objection(platform) or remedy.objection(workload)
        if objection:
            objections.add(objection)
    return sorted(objections)


def _hints(runner: TrialRunner, chosen: Estimate) -> list[str]:
    """Returns a suggestion for each option, such as `--wrap`, that was not given and would clearly gain.

    An option is suggested only if it is predicted to beat both the answer and the suggestions before it.
    """
    workload = runner.log.workload
    seconds_to_beat = chosen.projected_seconds
    hints = []
    for flag in remedies.FLAGS:
        if flag.is_given(workload):
            continue
        supposed = workload.but(**flag.facts_if_given(_room(runner)))
        best = _fastest_wrapped(runner, supposed)
        if best is None:
            continue
        unlocked = _wrappers_not_offered(best.settings, workload)
        is_clearly_faster = best.projected_seconds * _WORTH_A_HINT + _LEAST_SAVED_SECONDS < seconds_to_beat
        if unlocked and is_clearly_faster:
            seconds_to_beat = best.projected_seconds
            gain = format_number(chosen.projected_seconds / best.projected_seconds)
            wanted_bytes = max(remedy.wanted_bytes(supposed) for remedy in remedies.used_by(best.settings))
            hints.append(f"{flag.as_typed(supposed, wanted_bytes)} (up to {gain}×), which {listed(unlocked)}")
    return hints


def _wrappers_not_offered(settings: Settings, workload: Workload) -> list[str]:
    """Returns what each dataset wrapper in these settings does, of those that the search could not use.

    For settings predicted as if an option such as `--wrap` were given, they are what that option would add.
    """
    clauses = []
    for remedy in remedies.used_by(settings):
        if remedy.flag is not None and not remedies.is_offered(remedy, settings, workload):
            clauses.append(remedy.does)
    return clauses


def _fastest_wrapped(runner: TrialRunner, supposed: Workload) -> Estimate | None:
    """Predicts the fastest settings that wrap the dataset, as in threads or a cache, or returns None.

    `supposed` is the workload as it would be if the user had given an option such as `--wrap`.
    """
    forecast = runner.forecast_for(supposed)
    assert forecast is not None
    allows = runner.constraints.for_workload(supposed).allows
    promised = SpeedUps(forecast, runner.space, allows).promising()
    promised += Candidates(forecast, runner.space, allows).with_workers()

    estimates = []
    for promise in promised:
        if remedies.wraps(promise.settings):
            # No trial will test a hint, so it takes the slower of the promise and the model's own figure.
            predicted = forecast.predict(promise.settings)
            estimates.append(max(promise, predicted, key=lambda estimate: estimate.projected_seconds))
    return fastest(estimates)
