"""Plans the next trials from the cost model, with the most valuable first.

The plan is a pure function of the measurements so far, and is made again after each one:

1. Time the user's own settings. If their loading hides behind the step, nothing else is needed.
2. Time a speed-up that promises to be far ahead of everything else.
3. Time the leader, which is the setting that the forecast favours.
4. Time the other speed-ups, and then the alternatives to the best that has been timed.
"""

from collections.abc import Iterator

from loadertune.results import CONTEXTS, Estimate, Settings
from loadertune.search import tolerance
from loadertune.search.choice import fastest, loading_is_hidden
from loadertune.search.costs.forecast import Forecast
from loadertune.search.costs.trial_length import COSTLY_START
from loadertune.search.planning.alternatives import FEWER_WORKERS, Alternatives
from loadertune.search.planning.candidates import Candidates
from loadertune.search.planning.proposal import Proposal, Skip, Step, compared
from loadertune.search.planning.speed_ups import SpeedUps
from loadertune.search.runner import TrialRunner

# The prediction for a speed-up is optimistic, so it must gain this much before the budget extends for it.
_FAR_AHEAD = 1.4
# Right beside a count that was timed, a predicted gain smaller than this is only noise in the fit.
_CLIFF = 1.4


def plan(runner: TrialRunner) -> Iterator[Step]:
    """Yields the untried settings that were considered for a trial, the most valuable first.

    Each comes as a `Proposal` if it is worth timing, or as a `Skip` with the reason why it is not.
    """
    if runner.forecast is None:
        steps = _anything_that_loads(runner)
    else:
        steps = _Planner(runner, runner.forecast).steps()
    for step in steps:
        if runner.log.was_searched(step.settings):
            continue
        objection = runner.constraints.objection_to(step.settings)
        if objection:
            yield Skip(step.settings, objection)
        else:
            yield step


def proposals(runner: TrialRunner) -> Iterator[Proposal]:
    """Yields the untried settings that are worth timing, the most valuable first."""
    for step in plan(runner):
        if isinstance(step, Proposal):
            yield step


def _anything_that_loads(runner: TrialRunner) -> Iterator[Step]:
    """Yields simple settings to try while no measurement has succeeded, starting with the user's own."""
    candidates = [runner.log.workload.baseline, Settings()]
    for context in runner.space.contexts:
        candidates.append(Settings(1, context))
        candidates.append(Settings(1, context, persistent_workers=True))
    for settings in candidates:
        yield Proposal(settings, "nothing has loaded yet", needed_to="load a first batch")


class _Planner:
    """Orders the next trials, once there is a forecast to plan with."""

    def __init__(self, runner: TrialRunner, forecast: Forecast) -> None:
        self._runner = runner
        self._forecast = forecast
        self._workload = runner.log.workload
        self._allows = runner.constraints.allows
        self._most_workers = {
            context: runner.log.most_workers_to_try(context) for context in (None, *CONTEXTS)
        }
        self._candidates = Candidates(forecast, runner.space, self._may_try)
        self._speed_ups = SpeedUps(forecast, runner.space, self._allows)

    def _may_try(self, settings: Settings) -> bool:
        """Returns True if the settings are allowed, and their worker count is not near one that failed.

        After a failure the count is bisected, which takes fewer trials than stepping down one at a time.
        """
        most = self._most_workers[settings.multiprocessing_context]
        return settings.num_workers <= most and self._allows(settings)

    def steps(self) -> Iterator[Step]:
        """Yields settings to time (`Proposal`) or to leave out (`Skip`), the most valuable first.

        The caller drops those that were already timed. Below, `leader` is the predicted best, `chosen` is the
        best timed so far, and `promises` are predictions for settings with extra code for speed.
        """
        baseline = self._workload.baseline
        own = Proposal(baseline, "they are your own settings", needed_to="time your own settings")
        if self._allows(baseline) and loading_is_hidden(self._forecast.estimate(baseline), self._workload):
            yield own
            if baseline in self._forecast.measured:
                yield from self._other_candidates("your own settings already hide loading behind the step")
                return

        leader = self._candidates.leader()
        if leader is None or not self._baseline_can_reuse_workers(leader.settings):
            yield own
        chosen = self._runner.best_timed()
        promises = self._speed_ups.promising()
        # These go first, because the leader may then need no trial.
        yield from self._speed_ups_ahead_of([leader, chosen], promises, _FAR_AHEAD)
        if leader:
            yield self._about_the_leader(leader, chosen)
        yield own
        if chosen is None:
            return

        yield from self._speed_ups_ahead_of([chosen], promises, self._forecast.tolerance.visible_gain)
        if not loading_is_hidden(chosen, self._workload):
            for settings in self._speed_ups.other_strengths(chosen):
                yield Proposal(settings, "the best strength of this remedy can only be measured")
        yield from Alternatives(self._runner, self._forecast, self._candidates).of(chosen)
        for promise in promises:
            yield Skip(promise.settings, compared(promise, chosen))
        yield from self._other_candidates()

    def _baseline_can_reuse_workers(self, leader: Settings) -> bool:
        """Returns True if the user's settings should be timed after `leader`, the predicted best.

        They can then reuse some of its workers. That saves a start, where workers are slow to start and the
        leader has more of them that persist.
        """
        is_costly = self._forecast.model.start_seconds(leader) > COSTLY_START
        has_more_workers = 0 < self._workload.baseline.num_workers < leader.num_workers
        return is_costly and leader.persistent_workers and has_more_workers

    def _speed_ups_ahead_of(
        self, rivals: list[Estimate | None], promises: list[Estimate], ratio: float
    ) -> Iterator[Proposal]:
        """Proposes each of the `promises` that should be `ratio` times as fast as the best of `rivals`.

        The `promises` are predicted runs with extra code for speed, such as threads or a cache. The time
        budget may extend for one that is far ahead.
        """
        rival = fastest(estimate for estimate in rivals if estimate)
        if rival is None:
            return
        for promise in promises:
            if ratio * promise.projected_seconds + tolerance.LEAST_SECONDS >= rival.projected_seconds:
                continue
            needed_to = None
            if _FAR_AHEAD * promise.projected_seconds < rival.projected_seconds:
                needed_to = f"try {promise.settings}"
            yield Proposal(promise.settings, compared(promise, rival), needed_to)

    def _about_the_leader(self, leader: Estimate, chosen: Estimate | None) -> Step:
        """Proposes or skips a trial of `leader`, the predicted best, given `chosen`, the best timed so far.

        It is worth a trial if it is predicted to be faster, or as fast with far fewer workers.
        """
        settings = leader.settings
        confirm = f"confirm {settings}"
        if chosen is None:
            return Proposal(settings, "the cost model favours it", needed_to=confirm)

        gain = (chosen.projected_seconds - tolerance.LEAST_SECONDS) / leader.projected_seconds
        if gain < _CLIFF and self._forecast.has_measured_near(settings):
            return Skip(settings, "nearly the same count of workers was timed")
        if gain > tolerance.LEAST_GAIN:
            visible_gain = self._forecast.tolerance.visible_gain
            needed_to = None
            if leader.projected_seconds * visible_gain < chosen.projected_seconds:
                needed_to = confirm  # The gain is beyond the noise, so the budget may extend for this trial.
            return Proposal(settings, compared(leader, chosen), needed_to)

        has_far_fewer_workers = settings.num_workers <= FEWER_WORKERS * chosen.settings.num_workers
        could_tie = leader.projected_seconds < tolerance.LEAST_GAIN * chosen.projected_seconds
        if has_far_fewer_workers and could_tie and chosen.settings != self._workload.baseline:
            return Proposal(settings, f"it may do as well as {chosen.settings}, with far fewer workers")
        return Skip(settings, compared(leader, chosen))

    def _other_candidates(self, reason: str | None = None) -> Iterator[Skip]:
        """Yields a skip for each other start method and persistence, so that `--debug` says why it lost."""
        chosen = self._runner.best_timed()
        assert chosen
        for estimate in self._candidates.with_workers():
            yield Skip(estimate.settings, reason or compared(estimate, chosen))
        workers = max(2, chosen.settings.num_workers)
        for context in self._runner.space.contexts:
            for persistent in (False, True):
                settings = Settings(workers, context, persistent_workers=persistent)
                yield Skip(settings, reason or compared(self._forecast.estimate(settings), chosen))
