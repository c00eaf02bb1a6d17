"""Finds the speed-ups that could pay, alone or together.

A speed-up is a remedy that has no symptom. Each one promises to lower some cost. This module stacks them on
the best plain loader, one at a time, for as long as the cost model predicts a further gain.
"""

from collections.abc import Iterator
from dataclasses import replace

from loadertune.remedies import REMEDIES, is_offered, used_by, without_speed_ups
from loadertune.remedies.base import Remedy
from loadertune.results import Estimate, Settings
from loadertune.search import tolerance
from loadertune.search.choice import fastest
from loadertune.search.costs.forecast import Forecast, family_of
from loadertune.search.planning.candidates import Candidates
from loadertune.search.space import Filter, SearchSpace

# One kind of remedy is timed in at most this many settings with workers, and as many without.
_MOST_TRIALS = 4


class SpeedUps:
    """Predicts which speed-ups are worth a trial. A *stack* is a loader with one or more of them added."""

    def __init__(self, forecast: Forecast, space: SearchSpace, allows: Filter) -> None:
        self._forecast = forecast
        self._model = forecast.model
        self._allows = allows
        self._candidates = Candidates(forecast, space, allows)
        self._plain_candidates = Candidates(forecast, space, self._is_plain_and_allowed)

    def _is_plain_and_allowed(self, settings: Settings) -> bool:
        """Returns True if these settings are allowed, and have no extra code that is only for speed."""
        return settings == without_speed_ups(settings) and self._allows(settings)

    def promising(self) -> list[Estimate]:
        """Returns the combinations of speed-ups, such as threads or a cache, that are predicted to gain.

        There are at most two: one added to the best loader with workers, and one to a loader without workers.
        The faster comes first.
        """
        if not self._any_is_offered():
            return []
        found = []
        for base in (self._plain_candidates.leader_with_workers(), self._forecast.estimate(Settings())):
            if base is None:
                continue
            stack = self._stacked_on(base)
            if _gains(stack, base, tolerance.LEAST_REMEDY_GAIN) and self._allows(stack.settings):
                found.append(stack)
        return sorted(found, key=lambda estimate: estimate.projected_seconds)

    def _any_is_offered(self) -> bool:
        """Returns True if the options and the dataset allow any extra code for speed, such as threads."""
        for remedy in REMEDIES.values():
            for settings in (Settings(), Settings(1, "fork")):
                if remedy.is_speed_up and is_offered(remedy, settings, self._model.workload):
                    return True
        return False

    def other_strengths(self, best: Estimate) -> Iterator[Settings]:
        """Yields the best settings with one remedy (extra code) made a step stronger, or a step weaker.

        Only some remedies come in several strengths, such as different numbers of threads.
        """
        for used in used_by(best.settings):
            forms = [remedy for remedy in REMEDIES.values() if remedy.parameter == used.parameter]
            stronger = [remedy for remedy in forms if remedy.strength > used.strength]
            weaker = [remedy for remedy in forms if remedy.strength < used.strength]
            rest = best.settings.without(used.name)
            neighbours = stronger[:1] + weaker[-1:]  # The forms are listed from the weakest up.
            for remedy in neighbours:
                if self._may_add(remedy, rest):
                    yield rest.adding(remedy.name)

    def _stacked_on(self, base: Estimate) -> Estimate:
        """Returns `base` with speed-ups, such as threads or a cache, added for as long as each helps.

        They are added one at a time. A "promise" is the predicted run with one more speed-up.
        """
        in_use = _parameters_of(base.settings)
        promises = []
        for remedy in REMEDIES.values():
            if remedy.is_speed_up and remedy.parameter not in in_use and self._may_add(remedy, base.settings):
                promise = self._promise(base, remedy)
                if promise:
                    promises.append(promise)
        best = fastest(promises)
        if best is None or not _gains(best, base, tolerance.LEAST_GAIN):
            return base
        # Simpler speed-ups, such as fewer threads, are listed first. So the first good one is the simplest.
        good_enough_seconds = tolerance.LEAST_GAIN * best.projected_seconds
        as_good = [promise for promise in promises if promise.projected_seconds <= good_enough_seconds]
        return self._stacked_on(as_good[0])

    def _may_add(self, remedy: Remedy, settings: Settings) -> bool:
        """Returns True if this remedy (extra code) can be added to the settings, and is worth a trial.

        It stops being worth one after `_MOST_TRIALS` trials, or once settings without it have been the
        fastest.
        """
        if not self._candidates.can_add(remedy.name, settings):
            return False
        has_workers = settings.num_workers > 0
        alike = []
        for estimate in self._forecast.measured.values():
            if (estimate.settings.num_workers > 0) == has_workers:
                alike.append(estimate)
        tried = [estimate for estimate in alike if remedy.parameter in _parameters_of(estimate.settings)]
        if not tried:
            return True
        best = fastest(estimate for estimate in alike if self._allows(estimate.settings))
        return best in tried and len(tried) < _MOST_TRIALS

    def _promise(self, base: Estimate, remedy: Remedy) -> Estimate | None:
        """Returns the expected run once this extra code is added to `base`, or None if it has no effect.

        A trial of such settings is used if there is one. Otherwise the run of `base` is scaled by the ratio
        that the cost model predicts for the remedy.
        """
        settings = base.settings.adding(remedy.name)
        if self._model.costs_with(settings) == self._model.costs_with(base.settings):
            return None
        family = family_of(settings)
        measured = self._forecast.measured.values()
        timed = fastest(estimate for estimate in measured if family_of(estimate.settings) == family)
        if timed:
            return timed
        if settings.num_workers > 0:
            predicted = self._candidates.best_of(settings)
        else:
            predicted = self._forecast.estimate(settings)
        if predicted is None:
            return None
        ratio = self._model.run_seconds(predicted.settings) / self._model.run_seconds(base.settings)
        seconds = max(ratio * base.projected_seconds, self._model.workload.training_seconds)
        seconds = max(seconds, self._floor_from_the_best_stack(predicted.settings))
        return replace(predicted, projected_seconds=seconds)

    def _floor_from_the_best_stack(self, settings: Settings) -> float:
        """Returns the shortest run that may be predicted for these settings, or 0 if there is no bound.

        If they have only some of the remedies (pieces of extra code) of the best timed settings, they are not
        expected to beat those. Whether one of the remedies does harm is for `Alternatives` to find out.
        """
        best = fastest(other for other in self._forecast.measured.values() if self._allows(other.settings))
        if best is None or (best.settings.num_workers > 0) != (settings.num_workers > 0):
            return 0.0
        is_a_part = set(settings.remedies) < set(best.settings.remedies)
        if is_a_part:
            return best.projected_seconds
        return 0.0


def _parameters_of(settings: Settings) -> set[str]:
    """Returns the names of the Optuna parameters that turn on the extra code in these settings."""
    return {remedy.parameter for remedy in used_by(settings)}


def _gains(new: Estimate, base: Estimate, ratio: float) -> bool:
    """Returns True if `new` is more than `ratio` times as fast as `base`, and saves a noticeable time."""
    return (new.projected_seconds + tolerance.LEAST_SECONDS) * ratio < base.projected_seconds
