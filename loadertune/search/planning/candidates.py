"""Finds the settings that the forecast favours: the best count of workers for each kind of loader.

A *family* is all the settings that differ only in their count of workers. Each start method gives a few
families, with and without the remedies that it seems to need. The *leader* is the likely best of all.
"""

import math
from dataclasses import replace

from loadertune import remedies
from loadertune.checks.judging import descriptors
from loadertune.results import Context, Estimate, Settings
from loadertune.search import tolerance
from loadertune.search.choice import choose
from loadertune.search.costs.forecast import Forecast, family_of
from loadertune.search.costs.scaling import slowdown_at
from loadertune.search.space import Filter, SearchSpace

# Workers that only just keep up with the step fall behind whenever one batch is slow. So workers that are
# within the first ratio of that point are taken to be slower by the second.
_ONLY_JUST_ENOUGH = 1.2
_HEADROOM = 1.08
# These are every count up to 32, and from there on steps of 8%.
_LADDER = {*range(1, 33), *(round(32 * 1.08**rung) for rung in range(100))}


class Candidates:
    def __init__(self, forecast: Forecast, space: SearchSpace, allows: Filter) -> None:
        self._forecast = forecast
        self._space = space
        self._allows = allows
        self._workload = forecast.model.workload

    def leader(self) -> Estimate | None:
        """Returns the likely best of all, whether or not it was timed."""
        estimates = self.with_workers()
        in_process = Settings(pin_memory=self._space.pins_now)
        if self._allows(in_process):
            estimates.insert(0, self._forecast.estimate(in_process))
        return self._simplest_of_the_best(estimates)

    def leader_with_workers(self) -> Estimate | None:
        return self._simplest_of_the_best(self.with_workers())

    def _simplest_of_the_best(self, estimates: list[Estimate]) -> Estimate | None:
        # Predictions share their errors, so they compare better than each one's own error suggests.
        comparable = [replace(estimate, error=tolerance.LEAST_SHARE / 2) for estimate in estimates]
        chosen = choose(comparable, self._space)
        if chosen is None:
            return None
        return self._forecast.estimate(chosen.settings)

    def with_workers(self) -> list[Estimate]:
        """Returns the best of each start method's families, and of every other family that was timed."""
        found = []
        for context in self._space.contexts:
            found += self._of_context(context)

        timed_families = set()
        for settings in self._forecast.measured:
            if settings.num_workers > 0 and settings != self._workload.baseline:
                timed_families.add(family_of(settings))
        timed_families -= {family_of(estimate.settings) for estimate in found}
        for family in sorted(timed_families, key=str):
            best = self.best_count(family)
            if best:
                found.append(best)
        return found

    def can_add(self, remedy: str, settings: Settings) -> bool:
        if not self._space.remedies:
            return False
        return remedies.usable(remedy, settings, self._workload, self._space.platform)

    def _of_context(self, context: Context) -> list[Estimate]:
        in_order = not self._workload.own_out_of_order
        plain = Settings(1, context, pin_memory=self._space.pins_now, in_order=in_order)
        start_cost = self._forecast.model.start_cost(plain)
        needed = []
        for remedy in remedies.REMEDIES.values():
            if remedy.is_needed(self._workload, start_cost) and self.can_add(remedy.name, plain):
                needed.append(remedy)

        # What a remedy does to the pace is only a guess, so it is tried first and dropped afterwards.
        with_all = plain.but(remedies=tuple(remedy.name for remedy in needed))
        without_wrappers = plain.but(remedies=tuple(remedy.name for remedy in needed if not remedy.flag))
        with_a_plain_start = plain.but(remedies=remedies.changing_loading(with_all))
        families = list(dict.fromkeys([with_all, without_wrappers, with_a_plain_start]))
        found = []
        for family in families:
            best = self.best_of(family)
            if best:
                found.append(best)

        # If those remedies hold the workers back, go on with only the cures, and then with none.
        cures = tuple(remedy.name for remedy in needed if remedy.cures in self._workload.curable)
        for family in dict.fromkeys([plain.but(remedies=cures), plain]):
            if family in families or any(estimate.settings.num_workers > 1 for estimate in found):
                continue
            best = self.best_of(family)
            if best:
                found.append(best)
        return found

    def best_of(self, family: Settings) -> Estimate | None:
        """Chooses the count and the persistence. Workers persist only where that pays, or they do already."""
        restarting = self._best_within_limits(family.but(persistent_workers=False))
        persistent = self._best_within_limits(family.but(persistent_workers=True))
        if restarting is None or persistent is None:
            return restarting or persistent
        if self._workload.epochs > 1 and self._workload.baseline.persistent_workers:
            return persistent

        restarting_twin = persistent.settings.but(persistent_workers=False)
        if not self._allows(restarting_twin):
            return min(restarting, persistent, key=lambda estimate: estimate.projected_seconds)
        if not self._persistence_pays(persistent.settings):
            return restarting

        needs_more_workers = restarting.settings.num_workers > persistent.settings.num_workers
        could_persist = self._allows(restarting.settings.but(persistent_workers=True))
        is_faster = restarting.projected_seconds < persistent.projected_seconds
        if needs_more_workers and not could_persist and is_faster:
            return restarting
        return persistent

    def _persistence_pays(self, persistent: Settings) -> bool:
        restarting = persistent.but(persistent_workers=False)
        if descriptors.loses_more_each_epoch(restarting, self._workload, self._space.platform):
            return True  # A run that goes on for longer than planned would otherwise run out of files.
        model = self._forecast.model
        gain = model.run_seconds(restarting) / model.run_seconds(persistent)
        # Persistent workers miss later changes to the dataset, and only a script shows that it makes none.
        if self._workload.site:
            return gain > tolerance.FREE
        return gain > tolerance.LEAST_GAIN

    def _best_within_limits(self, family: Settings) -> Estimate | None:
        """Where memory is short, a queue of half the depth may leave room for more workers."""
        best = self.best_count(family)
        workers = best.settings.num_workers if best else 0
        if self._allows(family.but(num_workers=workers + 1)):
            return best
        lean = self.best_count(family.but(prefetch_factor=1))
        if lean is None or lean.settings.num_workers <= workers:
            return best
        if best is None:
            return lean
        is_clearly_faster = (
            lean.projected_seconds * self._forecast.tolerance.timed_tie < best.projected_seconds
        )
        return lean if is_clearly_faster else best

    def best_count(self, family: Settings) -> Estimate | None:
        """Returns the family's estimate at the fewest workers that are as good as any number."""
        runs = self._runs_of(family)
        fastest_first = sorted(runs, key=lambda settings: runs[settings])
        best = next(filter(self._allows, fastest_first), None)
        if best is None:
            return None
        as_good = [settings for settings in runs if runs[settings] <= tolerance.SAME_PREDICTION * runs[best]]
        fewest = next(filter(self._allows, as_good))
        return self._forecast.estimate(fewest)

    def _runs_of(self, family: Settings) -> dict[Settings, float]:
        """Returns the predicted length of the run at each count, from the fewest workers to the most."""
        remembered = self._forecast.runs_of_families
        family = family_of(family)
        if family in remembered:
            return remembered[family]
        model = self._forecast.model
        points = self._forecast.points_for(family)
        demand_seconds = self._workload.step_seconds + self._workload.sampler_batch_seconds
        runs = {}
        for count in self._counts():
            settings = family.but(num_workers=count)
            slowdown = slowdown_at(points, count)
            if demand_seconds:
                supply_seconds = model.pace(settings, slowdown=slowdown).supply_seconds
                if supply_seconds < _ONLY_JUST_ENOUGH * demand_seconds:
                    slowdown *= _HEADROOM
            runs[settings] = model.run_seconds(settings, slowdown)
        remembered[family] = runs
        return runs

    def _counts(self) -> list[int]:
        workload = self._workload
        most = self._space.max_workers
        if workload.shards:
            most = min(most, workload.shards)
        if not workload.stream:
            most = min(most, workload.batches)  # Further workers would get no batch.
        counts = _LADDER | {most, round(self._space.cpus), workload.baseline.num_workers}
        pieces = workload.shards or workload.batches
        # These counts leave no worker idle at the end of an epoch.
        counts |= {math.ceil(pieces / waves) for waves in range(1, 9)}
        counts |= {settings.num_workers for settings in self._forecast.measured}
        return sorted(count for count in counts if 1 <= count <= most)
