"""One answer for all the loaders that one line builds."""

import math
from collections.abc import Iterator

from loadertune.remedies import wraps
from loadertune.results import Settings
from loadertune.search.candidates import Candidates
from loadertune.search.gain import LEAST_GAIN
from loadertune.tuning.answer import was_checked
from loadertune.tuning.setup import Tools

_MOST_CHECKED = 4
_TIE = 1.015


def seconds_with(settings: Settings | None, members: list[Tools]) -> float:
    """Of all of them together. None stands for each one's own settings."""
    forecasts = filter(None, (tools.runner.forecast for tools in members))
    return sum(f.estimate(settings or f.model.workload.baseline).projected_seconds for f in forecasts)


def may_stay(members: list[Tools]) -> bool:
    return all(tools.runner.constraints.allows(tools.runner.log.workload.baseline) for tools in members)


def best_for_all(members: list[Tools]) -> Settings | None:
    """The fastest in sum whose data checks out for each. None if they had better stay as they are."""
    has_to_beat = seconds_with(None, members) / LEAST_GAIN if may_stay(members) else None
    for _ in range(_MOST_CHECKED):
        allowed = [settings for settings in dict.fromkeys(_candidates(members)) if _suits(settings, members)]
        fastest = min((seconds_with(settings, members) for settings in allowed), default=0.0)
        good = (
            settings
            for settings in allowed
            if seconds_with(settings, members) <= min(_TIE * fastest, has_to_beat or math.inf)
        )
        best = min(good, key=lambda settings: (len(settings.remedies), settings.num_workers), default=None)
        if best is None:
            break
        if all(passes(best, tools) for tools in members) and _suits(best, members):
            return best
    return None if has_to_beat else Settings()


def passes(settings: Settings, tools: Tools) -> bool:
    """Checks a loader's data with these settings, unless that was done already."""
    if tools.runner.constraints.allows(settings) and not _was_checked(settings, tools):
        tools.checks.ensure_a_reference()
        tools.checks.verify(settings)
        tools.pool.close()
    return tools.runner.constraints.allows(settings) and _was_checked(settings, tools)


def _was_checked(settings: Settings, tools: Tools) -> bool:
    return was_checked(settings, tools.checks.evidence, tools.runner.log.workload, timed=False)


def _suits(settings: Settings, members: list[Tools]) -> bool:
    inits = {tools.runner.log.workload.worker_init for tools in members}  # a remedy would call only one
    allowed = all(tools.runner.constraints.allows(settings) for tools in members)
    return allowed and not wraps(settings) and (len(inits) == 1 or not settings.remedies)


def _candidates(members: list[Tools]) -> Iterator[Settings]:
    yield Settings()
    for runner in (tools.runner for tools in members):
        if forecast := runner.forecast:
            yield from forecast.measured
            leaders = Candidates(forecast, runner.space, lambda s: _suits(s, members)).with_workers()
            yield from (leader.settings for leader in leaders)
