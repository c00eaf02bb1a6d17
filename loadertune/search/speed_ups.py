"""Remedies that have no symptom: the cost model says which of them could pay, alone or together."""

from collections.abc import Iterator
from dataclasses import replace

from loadertune.remedies import REMEDIES, is_offered, used_by, without_speed_ups
from loadertune.remedies.base import Remedy
from loadertune.results import Estimate, Settings
from loadertune.search.bench import Filter, SearchSpace
from loadertune.search.candidates import Candidates
from loadertune.search.choice import NEGLIGIBLE_SECONDS, fastest
from loadertune.search.forecast import Forecast, family_of

_MUST_PROMISE = 1.1  # a smaller gain would not be printed
_AS_GOOD = 1.03
_MOST_SETTINGS = 4  # that are timed with one kind of remedy, with workers and again without


def _gains(new: Estimate, base: Estimate, ratio: float) -> bool:
    return (new.projected_seconds + NEGLIGIBLE_SECONDS) * ratio < base.projected_seconds


class SpeedUps:
    def __init__(self, forecast: Forecast, space: SearchSpace, allows: Filter) -> None:
        self._forecast, self._model, self._allows = forecast, forecast.model, allows
        self._candidates = Candidates(forecast, space, allows)
        self._plain = Candidates(forecast, space, lambda s: s == without_speed_ups(s) and allows(s))

    def promising(self) -> list[Estimate]:
        """The best stack of them on the best loader with workers, and on none. The fastest comes first."""
        workload, kinds = self._model.workload, (Settings(), Settings(1, "fork"))
        if not any(r.is_speed_up and is_offered(r, s, workload) for r in REMEDIES.values() for s in kinds):
            return []
        bases = filter(None, [self._plain.leader_with_workers(), self._forecast.estimate(Settings())])
        stacks = ((base, self._stacked_on(base)) for base in bases)
        found = [
            new for base, new in stacks if _gains(new, base, _MUST_PROMISE) and self._allows(new.settings)
        ]
        return sorted(found, key=lambda estimate: estimate.projected_seconds)

    def other_strengths(self, best: Estimate) -> Iterator[Settings]:
        """Storage and the GIL give out at thread counts that no formula knows."""
        for used in used_by(best.settings):
            names = [remedy.name for remedy in used.strengths()]
            place, rest = names.index(used.name), best.settings.without(used.name)
            for name in (*names[place + 1 : place + 2], *names[:place][-1:]):
                if self._is_open(REMEDIES[name], rest) and self._candidates.can_add(name, rest):
                    yield rest.adding(name)

    def _stacked_on(self, base: Estimate) -> Estimate:
        options = [
            promise for remedy in self._addable(base.settings) if (promise := self._promise(base, remedy))
        ]
        best = fastest(options)
        if best is None or not _gains(best, base, _AS_GOOD):
            return base
        good = (option for option in options if option.projected_seconds <= _AS_GOOD * best.projected_seconds)
        return self._stacked_on(next(good))

    def _addable(self, settings: Settings) -> Iterator[Remedy]:
        kinds = set(map(type, used_by(settings)))
        for name, remedy in REMEDIES.items():
            is_new = remedy.is_speed_up and type(remedy) not in kinds
            if is_new and self._candidates.can_add(name, settings) and self._is_open(remedy, settings):
                yield remedy

    def _is_open(self, remedy: Remedy, settings: Settings) -> bool:
        """Until it has had its trials, or has lost to loading without it."""
        alike = [
            e for s, e in self._forecast.measured.items() if bool(s.num_workers) == bool(settings.num_workers)
        ]
        tried = [e for e in alike if type(remedy) in map(type, used_by(e.settings))]
        best = fastest(e for e in alike if self._allows(e.settings))
        return not tried or (best in tried and len(tried) < _MOST_SETTINGS)

    def _promise(self, base: Estimate, remedy: Remedy) -> Estimate | None:
        """The model's ratio, applied to what is known of `base`."""
        settings = base.settings.adding(remedy.name)
        if self._model.costs_with(settings) == self._model.costs_with(base.settings):
            return None
        if timed := fastest(
            e for s, e in self._forecast.measured.items() if family_of(s) == family_of(settings)
        ):
            return timed
        found = (
            self._candidates.best_of(settings) if settings.num_workers else self._forecast.estimate(settings)
        )
        if found is None:
            return None
        ratio = self._model.run_seconds(found.settings) / self._model.run_seconds(base.settings)
        seconds = max(ratio * base.projected_seconds, self._model.workload.training_seconds)
        return replace(found, projected_seconds=seconds)
