"""The settings that the forecast favours: the best worker count of each kind of loader."""

import math
from collections.abc import Iterator
from dataclasses import replace

from loadertune.remedies import REMEDIES, changing_loading, usable, used_by
from loadertune.results import Context, Estimate, Settings
from loadertune.search.bench import Filter, SearchSpace
from loadertune.search.choice import WORTH_A_TRIAL, choose
from loadertune.search.forecast import Forecast, family_of
from loadertune.search.scaling import slowdown_at

_HEADROOM = 1.08  # workers that only just keep up fall behind whenever one batch is slow
_AS_GOOD = 1.01
_RESTARTS_ARE_FREE = 1.003
_TIE = 0.015  # as an error: predictions share theirs, so they compare better than either is known


class Candidates:
    def __init__(self, forecast: Forecast, space: SearchSpace, allows: Filter) -> None:
        self._forecast, self._space, self._allows = forecast, space, allows
        self._workload = forecast.model.workload

    def leader(self) -> Estimate | None:
        """The likely best of all, measured or not."""
        in_process = Settings(pin_memory=self._space.pins_now)
        alone = [self._forecast.estimate(in_process)] if self._allows(in_process) else []
        return self._cheapest([*alone, *self.with_workers()])

    def leader_with_workers(self) -> Estimate | None:
        return self._cheapest(self.with_workers())

    def _cheapest(self, estimates: list[Estimate]) -> Estimate | None:
        chosen = choose([replace(estimate, error=_TIE) for estimate in estimates], self._space)
        return chosen and self._forecast.estimate(chosen.settings)

    def with_workers(self) -> list[Estimate]:
        found = [best for context in self._space.contexts for best in self._of_context(context)]
        measured = (e for e in self._forecast.measured.values() if e.settings.num_workers)
        variants = {family_of(e.settings) for e in measured if e.settings != self._workload.baseline}
        variants -= {family_of(estimate.settings) for estimate in found}
        return [*found, *filter(None, map(self.best_count, sorted(variants, key=str)))]

    def can_add(self, remedy: str, settings: Settings) -> bool:
        return self._space.remedies and usable(remedy, settings, self._workload, self._space.platform)

    def _of_context(self, context: Context) -> Iterator[Estimate]:
        plain = Settings(
            1, context, pin_memory=self._space.pins_now, in_order=not self._workload.own_out_of_order
        )
        start = self._forecast.model.start_cost(plain)
        needed = (name for name, remedy in REMEDIES.items() if remedy.is_needed(self._workload, start))
        cured = plain.but(remedies=tuple(name for name in needed if self.can_add(name, plain)))
        # What a remedy does to the pace is only a guess, so it is tried first and dropped afterwards.
        unstarted = plain.but(remedies=changing_loading(cured))
        unwrapped = plain.but(remedies=tuple(r.name for r in used_by(cured) if not r.flag))
        families = dict.fromkeys((cured, unwrapped, unstarted))
        found = [best for family in families if (best := self.best_of(family))]
        curable = self._workload.curable
        only_cures = plain.but(remedies=tuple(r.name for r in used_by(cured) if r.cures in curable))
        for family in dict.fromkeys((only_cures, plain)):
            if all(best.settings.num_workers < 2 for best in found) and family not in families:
                found += filter(None, [self.best_of(family)])
        yield from found

    def best_of(self, family: Settings) -> Estimate | None:
        """Workers persist only where that saves something, or where they do already."""
        workload = self._workload
        restarting = self._within_limits(family.but(persistent_workers=False))
        persistent = self._within_limits(family.but(persistent_workers=True))
        if restarting is None or persistent is None:
            return restarting or persistent
        if workload.epochs > 1 and workload.baseline.persistent_workers:
            return persistent
        twin = persistent.settings.but(persistent_workers=False)
        if not self._allows(twin):
            return min(restarting, persistent, key=lambda estimate: estimate.projected_seconds)
        kept, restarted = (self._forecast.model.run_seconds(s) for s in (persistent.settings, twin))
        # Only a script shows whether it changes its dataset, which persistent workers would miss.
        if restarted <= (_RESTARTS_ARE_FREE if workload.site else WORTH_A_TRIAL) * kept:
            return restarting
        needs_more = restarting.settings.num_workers > persistent.settings.num_workers
        is_held_back = needs_more and not self._allows(restarting.settings.but(persistent_workers=True))
        is_faster = restarting.projected_seconds < persistent.projected_seconds
        return restarting if is_held_back and is_faster else persistent

    def _within_limits(self, family: Settings) -> Estimate | None:
        """Where memory is short, half the queue may leave room for more workers."""
        best = self.best_count(family)
        more = family.but(num_workers=best.settings.num_workers + 1) if best else family
        lean = None if self._allows(more) else self.best_count(family.but(prefetch_factor=1))
        if lean and (best is None or lean.settings.num_workers > best.settings.num_workers):
            return lean if best is None or lean.projected_seconds < 0.9 * best.projected_seconds else best
        return best

    def best_count(self, family: Settings) -> Estimate | None:
        """The fewest workers that are as good as any number."""
        model, points = self._forecast.model, self._forecast.points_for(family)
        seconds, demand = {}, model.workload.step_seconds + model.workload.sampler_batch_seconds
        for count in self._counts():
            settings = family.but(num_workers=count)
            slowdown = slowdown_at(points, count)
            supply = model.pace(settings, slowdown=slowdown).supply_seconds if demand else math.inf
            headroom = _HEADROOM if supply < 1.2 * demand else 1.0
            seconds[settings] = model.run_seconds(settings, slowdown * headroom)
        best = next(filter(self._allows, sorted(seconds, key=seconds.__getitem__)), None)
        if best is None:
            return None
        good = (settings for settings, run in seconds.items() if run <= _AS_GOOD * seconds[best])
        return self._forecast.estimate(next(filter(self._allows, good)))

    def _counts(self) -> list[int]:
        workload = self._workload
        most = min(self._space.max_workers, workload.shards or self._space.max_workers)
        if not workload.stream:
            most = min(most, workload.batches)  # further workers would get no batch
        ladder = {*range(1, 33), *(round(32 * 1.08**rung) for rung in range(100))}
        even = {math.ceil((workload.shards or workload.batches) / waves) for waves in range(1, 9)}
        named = {most, round(self._space.cpus), workload.baseline.num_workers}
        measured = {settings.num_workers for settings in self._forecast.measured}
        return sorted(count for count in ladder | even | named | measured if 1 <= count <= most)
