"""What is worth measuring next, most valuable first. It is a pure function of the measurements so far."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from loadertune.diagnose import symptoms
from loadertune.model.result import Estimate
from loadertune.model.settings import CONTEXTS, DEFAULT_PREFETCH, Settings
from loadertune.model.trial import Trial
from loadertune.search.bench import Space
from loadertune.search.candidates import Candidates
from loadertune.search.choice import NEGLIGIBLE_SECONDS, choose, ties
from loadertune.search.effort import DEAR_START
from loadertune.search.fitting import pace_remedies
from loadertune.search.forecast import Forecast, family_of
from loadertune.search.log import TrialLog

WORTH_A_TRIAL = 1.03
_UNSETTLED = 1.06  # a predicted gain that `--budget auto` extends for
_CLEAR_GAIN = 1.1
_FAR_BEHIND = 1.6
_PLAINLY_WORSE = 1.4
_NEAR = 1.15  # a count this close to a measured one would give the same figure
_FEWER, _MORE = 0.7, 1.5  # the neighbours of a count
_DEEPEST_QUEUE = 64


@dataclass(frozen=True)
class Wish:
    settings: Settings
    why: str | None = None  # set where the answer is unsettled without it


def is_hidden(estimate: Estimate, training_seconds: float) -> bool:
    """No loader could shorten this run by enough to notice."""
    return training_seconds > 0 and estimate.projected_seconds <= WORTH_A_TRIAL * training_seconds


class Planner:
    def __init__(
        self, log: TrialLog, forecast: Forecast, space: Space, allows: Callable[[Settings], bool]
    ) -> None:
        most = {context: log.most_workers_to_try(context) for context in (None, *CONTEXTS)}
        self._log, self._forecast, self._space, self._allows = log, forecast, space, allows
        self._workload = log.workload
        self._candidates = Candidates(
            forecast, space, lambda s: s.num_workers <= most[s.multiprocessing_context] and allows(s)
        )
        self._measured = [estimate for estimate in forecast.measured.values() if allows(estimate.settings)]

    def wishes(self) -> Iterator[Wish]:
        for wish in self._wishes():
            if not self._log.was_searched(wish.settings) and self._allows(wish.settings):
                yield wish

    def _wishes(self) -> Iterator[Wish]:
        baseline, forecast = self._workload.baseline, self._forecast
        own = Wish(baseline, "time your own settings")
        if self._allows(baseline) and is_hidden(forecast.estimate(baseline), self._workload.training_seconds):
            yield own
            if baseline in forecast.measured:
                return
        leader = self._candidates.leader()
        if not (leader and self._would_lend_workers(leader.settings, baseline)):
            yield own
        chosen = choose(self._measured, self._space)
        if leader and self._could_replace(leader, chosen):
            is_unsettled = chosen is None or leader.projected_seconds * _UNSETTLED < chosen.projected_seconds
            yield Wish(leader.settings, f"confirm {leader.settings}" if is_unsettled else None)
        yield own
        if chosen is None:
            return
        for settings in self._rivals(chosen):
            yield Wish(settings)

    def _would_lend_workers(self, leader: Settings, baseline: Settings) -> bool:
        """Started first, the larger loader's workers can time the smaller one too."""
        is_dear = self._forecast.model.start_seconds(leader) > DEAR_START
        return is_dear and leader.persistent_workers and 0 < baseline.num_workers < leader.num_workers

    def _could_replace(self, leader: Estimate, chosen: Estimate | None) -> bool:
        if chosen is None:
            return True
        ours, theirs = leader.settings, chosen.settings
        gain = (chosen.projected_seconds - NEGLIGIBLE_SECONDS) / leader.projected_seconds
        if gain < _PLAINLY_WORSE and self._measured_between(ours, 1 / _NEAR, _NEAR):
            return False
        is_lighter = ours.num_workers <= _FEWER * theirs.num_workers and theirs != self._workload.baseline
        return gain > WORTH_A_TRIAL or (
            is_lighter and leader.projected_seconds < WORTH_A_TRIAL * chosen.projected_seconds
        )

    def _measured_between(self, settings: Settings, low: float, high: float) -> bool:
        """In its family, at a count within these multiples of its own."""
        family, workers = family_of(settings), settings.num_workers
        return any(
            family_of(other) == family
            and other != settings
            and low * workers <= other.num_workers <= high * workers
            for other in self._forecast.measured
        )

    def _rivals(self, chosen: Estimate) -> Iterator[Settings]:
        """What could still win if the model is wrong, or knows nothing of the difference."""

        def is_close(estimate: Estimate) -> bool:
            return estimate.projected_seconds < _FAR_BEHIND * chosen.projected_seconds

        best = choose([e for e in self._measured if self._is_ours(e.settings)], self._space)
        if best is None:
            leader = self._candidates.leader_with_workers()
            if leader and is_close(leader) and chosen.projected_seconds > 5 * NEGLIGIBLE_SECONDS:
                yield leader.settings
            best = chosen if chosen.settings.num_workers else None
        if best:
            yield from self._remedied(best)
        if best and is_close(best):
            yield from self._neighbours(best)
            yield from self._variants(best)
        if is_close(self._forecast.estimate(Settings())):
            yield Settings()
            if self._space.can_pin:
                yield Settings(pin_memory=True)

    def _is_ours(self, settings: Settings) -> bool:
        return settings.num_workers > 0 and settings != self._workload.baseline

    def _trial_of(self, settings: Settings) -> Trial | None:
        return next((trial for trial in self._log.trials if trial.ok and trial.settings == settings), None)

    def _could_gain(self, best: Estimate) -> bool:
        return not is_hidden(best, self._workload.training_seconds)

    def _remedied(self, best: Estimate) -> Iterator[Settings]:
        trial, model = self._trial_of(best.settings), self._forecast.model
        if trial is None or not self._could_gain(best):
            return
        for remedy in symptoms.shown(trial, self._trial_of(Settings())):
            cured = best.settings.adding(remedy)
            plain, hoped = (model.run_seconds(s) for s in (best.settings, cured))
            could_pay = (
                remedy != "by-value" or _CLEAR_GAIN * hoped < plain or best.projected_seconds > 1.3 * plain
            )
            is_new = not any(remedy in other.settings.remedies for other in self._log.trials)
            if could_pay and is_new and self._candidates.can_add(remedy, best.settings):
                yield cured

    def _neighbours(self, best: Estimate) -> Iterator[Settings]:
        settings, workers, forecast = best.settings, best.settings.num_workers, self._forecast
        more = settings.but(
            num_workers=min(self._space.max_workers, max(workers + 1, round(_MORE * workers)))
        )
        could_pay = (
            forecast.predict(more, hopeful=True).projected_seconds * WORTH_A_TRIAL < best.projected_seconds
        )
        if could_pay and not self._measured_between(settings, 1.2, 2.0):
            yield more
        fewer = settings.but(num_workers=max(1, min(workers - 1, round(_FEWER * workers))))
        # Behind a step, the trial showed only that these workers are enough.
        could_tie = forecast.predict(fewer).projected_seconds < 1.15 * best.projected_seconds
        is_cheap = forecast.model.pace(fewer).first_wave + forecast.model.pace(fewer).warm_up < 1
        if (could_tie or (is_cheap and not self._could_gain(best))) and not self._measured_between(
            settings, 0.5, 0.9
        ):
            yield fewer

    def _variants(self, best: Estimate) -> Iterator[Settings]:
        """Each kind is tried once, at whichever count is the best by then."""
        settings = best.settings
        variants = [*self._deeper(best)]
        if self._space.can_pin:
            variants.append(settings.without("by-value").but(pin_memory=not settings.pin_memory))
        if self._space.out_of_order and settings.num_workers > 1:
            variants.append(settings.but(in_order=False))
        tried = {family_of(trial.settings) for trial in self._log.trials if self._is_ours(trial.settings)}
        yield from (variant for variant in variants if family_of(variant) not in tried)
        for plain in map(settings.without, pace_remedies(settings)):  # each must earn its lines
            could_tie = (
                self._forecast.model.predict(plain).projected_seconds
                < _PLAINLY_WORSE * best.projected_seconds
            )
            if could_tie and not self._measured_between(plain, 1 / _NEAR, _NEAR):
                yield plain

    def _deeper(self, best: Estimate) -> Iterator[Settings]:
        """A deeper queue hides slow batches, where the cores have time to fill it."""
        settings, forecast, workload = best.settings, self._forecast, self._workload
        points = forecast.points_for(settings)
        is_full = any(point.cores_full and point.workers <= settings.num_workers for point in points)
        if (
            not self._could_gain(best)
            or is_full
            or workload.batches <= settings.num_workers * settings.prefetch_factor
        ):
            return
        alone = self._trial_of(Settings())
        is_uneven = forecast.model.costs.pause > 0 or bool(alone and symptoms.straggler_share(alone))
        depth = 8 if is_uneven else 4
        if workload.stream and forecast.model.costs.pause:  # deep enough to last through the pause
            while depth < _DEEPEST_QUEUE and forecast.model.pace(settings.but(prefetch_factor=depth)).pauses:
                depth *= 2
        is_unexplained = not ties(best, forecast.model.predict(settings, 1.0))
        if settings.prefetch_factor == DEFAULT_PREFETCH and (is_uneven or is_unexplained):
            fitting = (
                settings.but(prefetch_factor=n)
                for n in (depth, depth // 2, depth // 4)
                if n > DEFAULT_PREFETCH
            )
            yield from filter(None, [next(filter(self._allows, fitting), None)])
