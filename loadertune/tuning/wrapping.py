"""Finds out which wrappers the dataset would bear, and says what the others would have gained."""

from collections.abc import Iterator

from loadertune.model.messages import Inspect, Waits
from loadertune.model.units import format_bytes, format_number, listed
from loadertune.remedies import REMEDIES, is_offered, used_by, wraps
from loadertune.results import Estimate, Finding, Settings, Workload
from loadertune.search.candidates import Candidates
from loadertune.search.choice import fastest
from loadertune.search.forecast import forecast_of
from loadertune.search.runner import TrialRunner
from loadertune.search.speed_ups import SpeedUps
from loadertune.tuning.setup import Tools

_PASS_SECONDS, _PASSES = 0.05, 12
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 64
_LONGEST_GLANCE = 2.0  # seconds, only to say whether a flag would pay
_WORTH_A_HINT = 1.3
_SHARE_FOR_A_CACHE = 0.5  # of the memory that is free


def inspect(tools: Tools) -> None:
    """Thoroughly if wrappers may be recommended. A stream, or a dataset that caches, takes none of these."""
    runner, workload = tools.runner, tools.runner.log.workload
    is_asked = workload.wraps
    takes_code = runner.space.remedies and not workload.trainer_keywords
    if runner.forecast is None or workload.traits or workload.stream or workload.cache or not takes_code:
        return
    each = runner.forecast.model.costs.cold.seconds / workload.batch_samples
    samples = max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, int(_PASS_SECONDS / each)))
    seconds = _PASSES * samples * each + tools.pool.seconds_to_look
    if is_asked and runner.budget.could_fit(seconds):
        runner.budget.make_room(seconds, "see which wrappers the dataset would bear")
    elif is_asked or seconds > _LONGEST_GLANCE or not runner.budget.fits(seconds):
        return
    runner.listener.doing("Looking at how the dataset reads")
    request = Inspect(samples, is_asked, whole_seconds=max(runner.budget.left, 0.0) / 3)
    traits = tools.pool.inspect(request, Waits(max(runner.waits(Settings()).batch_seconds or 0.0, seconds)))
    room = min(workload.cache_bytes, _room_for_a_cache(runner))
    runner.log.workload = workload.but(cache_bytes=room, traits=traits)


def _room_for_a_cache(runner: TrialRunner) -> int:
    machine = runner.constraints.nodes[0].machine
    limits = machine.memory_free, machine.shared_memory_free, runner.constraints.options.max_memory
    return int(_SHARE_FOR_A_CACHE * min(limit for limit in limits if limit is not None))


def findings(runner: TrialRunner, chosen: Settings) -> Iterator[Finding]:
    workload = runner.log.workload
    for remedy in used_by(chosen):
        yield from remedy.notes(workload)
    if runner.forecast and runner.space.remedies:
        yield from _why_not(workload)
        yield from _hint(runner, runner.forecast.estimate(chosen))


def _why_not(workload: Workload) -> Iterator[Finding]:
    asked = {"--wrap": workload.wraps, "--cache": workload.cache_bytes > 0, None: False}
    objections = {
        objection
        for remedy in REMEDIES.values()
        if asked[remedy.flag] and (objection := remedy.objection(workload))
    }
    if workload.wraps and workload.traits is None:
        reasons = {
            "your framework takes only keywords": workload.trainer_keywords,
            "a stream has no indices": workload.stream,
            f"the dataset fills `{workload.cache}` as it reads": workload.cache,
            "the dataset could not be inspected in-process, or not in time": True,
        }
        objections = {
            f"No threads, batched reads or cache: {next(r for r, is_so in reasons.items() if is_so)}."
        }
    if objections:
        yield Finding("wrapper-ruled-out", " ".join(sorted(objections)))


def _hint(runner: TrialRunner, chosen: Estimate) -> Iterator[Finding]:
    """For the flags that were not given."""
    workload, hints = runner.log.workload, []
    to_beat = chosen.projected_seconds
    for cache_bytes in (0, _room_for_a_cache(runner)) if not workload.cache_bytes else ():
        if not cache_bytes and workload.wraps:
            continue
        hopeful = workload.but(wraps=True, cache_bytes=cache_bytes)
        best = _best_with(runner, hopeful, chosen)
        new = [r for r in used_by(best.settings) if r.flag and not is_offered(r, best.settings, workload)]
        if new and best.projected_seconds * _WORTH_A_HINT + 0.1 < to_beat:
            to_beat, traits = best.projected_seconds, workload.traits
            size = min(cache_bytes, 1.3 * (traits.cached_bytes if traits else 0) * (workload.samples or 0))
            flag = f"--cache {format_bytes(max(size, 2**20)).replace(' ', '')}" if cache_bytes else "--wrap"
            gain = format_number(chosen.projected_seconds / to_beat)
            hints.append(f"{flag} ({listed([remedy.name for remedy in new])}: up to {gain}×)")
    if hints:
        yield Finding("try-a-wrapper", f"Probably faster still: {', or '.join(hints)}.")


def _best_with(runner: TrialRunner, hopeful: Workload, chosen: Estimate) -> Estimate:
    actual, constraints = runner.log.workload, runner.constraints
    runner.log.workload = hopeful
    try:
        forecast = forecast_of(runner.log, runner.space)
        assert forecast
        found = SpeedUps(forecast, runner.space, constraints.allows).promising()
        found += Candidates(forecast, runner.space, constraints.allows).with_workers()
        # The less hopeful of the promise and the model's own figure.
        sober = (max(e, forecast.predict(e.settings), key=lambda e: e.projected_seconds) for e in found)
        return fastest(e for e in sober if wraps(e.settings)) or chosen
    finally:
        runner.log.workload = actual
