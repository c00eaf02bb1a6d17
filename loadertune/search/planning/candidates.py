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
# These worker counts are considered: every count up to 32, and from there on steps of 8%.
_LADDER = {*range(1, 33), *(round(32 * 1.08**rung) for rung in range(100))}


class Candidates:
    """Finds the settings that the forecast expects to be fastest, among those that `allows` accepts."""

    def __init__(self, forecast: Forecast, space: SearchSpace, allows: Filter) -> None:
        self._forecast = forecast
        self._space = space
        self._allows = allows
        self._workload = forecast.model.workload

    def leader(self) -> Estimate | None:
        """Returns the estimate of the settings that are expected to be best, timed or not."""
        estimates = self.with_workers()
        in_process = Settings(pin_memory=self._space.pins_now)
        if self._allows(in_process):
            estimates.insert(0, self._forecast.estimate(in_process))
        return self._simplest_of_the_best(estimates)

    def leader_with_workers(self) -> Estimate | None:
        """Returns the estimate of the settings that are expected to be best among those with workers."""
        return self._simplest_of_the_best(self.with_workers())

    def _simplest_of_the_best(self, estimates: list[Estimate]) -> Estimate | None:
        """Returns the simplest of the estimates that tie with the fastest, or None if there are none."""
        # Predictions share their errors, so they compare better than each one's own error suggests.
        comparable = [replace(estimate, error=tolerance.LEAST_SHARE / 2) for estimate in estimates]
        chosen = choose(comparable, self._space)
        if chosen is None:
            return None
        return self._forecast.estimate(chosen.settings)

    def with_workers(self) -> list[Estimate]:
        """Returns an estimate at the best worker count for each kind of loader that is worth considering.

        Those kinds are each start method with the remedies (extra code) that it needs, and all other settings
        that were timed.
        """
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
        """Returns True if extra code is allowed, and the piece with this name works with these settings."""
        if not self._space.remedies:
            return False
        return remedies.usable(remedy, settings, self._workload, self._space.platform)

    def _of_context(self, context: Context) -> list[Estimate]:
        """Returns a few variants of this start method, each estimated at its best worker count.

        They differ in how many they have of the remedies (pieces of extra code) that the dataset seems to
        need.
        """
        in_order = not self._workload.own_out_of_order
        plain = Settings(1, context, pin_memory=self._space.pins_now, in_order=in_order)
        start_cost = self._forecast.model.start_cost(plain)
        with_all = plain
        without_wrappers = plain
        with_only_cures = plain
        for remedy in remedies.REMEDIES.values():
            if not remedy.is_needed(self._workload, start_cost) or not self.can_add(remedy.name, plain):
                continue
            with_all = with_all.adding(remedy.name)
            if not remedy.flag:
                without_wrappers = without_wrappers.adding(remedy.name)
            if remedy.cures in self._workload.curable:
                with_only_cures = with_only_cures.adding(remedy.name)

        # The effect of a remedy is only a guess, so it is tried first, and dropped if it gains too little.
        with_a_plain_start = plain.but(remedies=remedies.changing_loading(with_all))
        families = list(dict.fromkeys([with_all, without_wrappers, with_a_plain_start]))
        found = []
        for family in families:
            best = self.best_of(family)
            if best:
                found.append(best)

        # If those remedies leave at most one worker, try only those that cure a finding, and then none.
        for family in dict.fromkeys([with_only_cures, plain]):
            has_several_workers = any(estimate.settings.num_workers > 1 for estimate in found)
            if family in families or has_several_workers:
                continue
            best = self.best_of(family)
            if best:
                found.append(best)
        return found

    def best_of(self, family: Settings) -> Estimate | None:
        """Returns the estimate of these settings at their best worker count and `persistent_workers`.

        Workers persist only where that is faster, or where the user's own do. Returns None if no count is
        allowed.
        """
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
        """Returns True if these persistent workers gain enough over ones that restart in every epoch."""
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
        """Returns the estimate of these settings at their best allowed worker count, or None.

        Where memory limits the count, `prefetch_factor=1` may leave room for more workers. That is chosen
        if it is clearly faster.
        """
        best = self.best_count(family)
        workers = 0
        if best:
            workers = best.settings.num_workers
        if self._allows(family.but(num_workers=workers + 1)):
            return best
        with_a_short_queue = self.best_count(family.but(prefetch_factor=1))
        if with_a_short_queue is None or with_a_short_queue.settings.num_workers <= workers:
            return best
        if best is None:
            return with_a_short_queue
        tie_ratio = self._forecast.tolerance.timed_tie
        if with_a_short_queue.projected_seconds * tie_ratio < best.projected_seconds:
            return with_a_short_queue
        return best

    def best_count(self, family: Settings) -> Estimate | None:
        """Returns the estimate of the settings `family` at their best worker count.

        That is the lowest allowed count that is predicted to be as fast as any. It returns None if no worker
        count is allowed.
        """
        runs = self._runs_of(family)
        fastest_first = sorted(runs, key=lambda settings: runs[settings])
        best = next(filter(self._allows, fastest_first), None)
        if best is None:
            return None
        good_enough_seconds = tolerance.SAME_PREDICTION * runs[best]
        as_good = [settings for settings in runs if runs[settings] <= good_enough_seconds]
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
        """Returns the worker counts that are worth predicting, in rising order."""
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
