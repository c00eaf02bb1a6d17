"""Gives the best estimate of any setting's run.

Settings that were timed are projected from their trials. Other settings are predicted by the cost model.
The model cannot know where storage or locks give out, so each trial corrects it: the trial shows how much
its workers slowed each other down, and `scaling` carries that over to other counts.
"""

import math
from collections import defaultdict

from loadertune.remedies import changing_loading
from loadertune.results import Estimate, Settings, trial_figures
from loadertune.search.costs import fitting, projection
from loadertune.search.costs.cost_model import CostModel, Pace
from loadertune.search.costs.scaling import Point, slowdown_at
from loadertune.search.log import TrialLog
from loadertune.search.space import SearchSpace
from loadertune.search.tolerance import Tolerance

# A count of workers that is within this ratio of a measured one would give the same figure.
NEAR_COUNT = 1.15

_EXPLAINED = 0.02  # A trial that is this close to its prediction corrects nothing.
_LEAST_SLOWDOWN = 0.05
_MOST_SLOWDOWN = 2000.0
_MISSED_SLOW_SAMPLES = 1.3  # If loading in-process is this much slower, the calibration met only quick ones.
_HIDDEN_BY_A_DEVICE = 0.1  # A wait below this share of a device's part of the step may be only noise.
_FAIR_SHARE = 0.5  # Workers still get this share of the cores when other programs want them all.
_OVERRULED_COUNTS = 1.5  # A trial overrules what small batches showed within this ratio of its count.


def family_of(settings: Settings) -> Settings:
    """Settings that differ only in their count of workers are one family, which this names."""
    if settings.num_workers > 1:
        return settings.but(num_workers=1)
    return settings


def forecast_of(log: TrialLog, space: SearchSpace, busy_cpus: float = 0.0) -> "Forecast | None":
    """Returns None until something has loaded."""
    costs = fitting.costs_of(log)
    if costs is None:
        return None
    model = CostModel(
        workload=log.workload,
        cores=space.cpus,
        costs=costs,
        starts=fitting.start_costs(log, space.cpus),
        cpu_in_trials=fitting.cpu_in_trials(log),
        points=_points_from_small_batches(log, space.cpus),
        platform=space.platform,
    )
    free_cpus = max(space.cpus - busy_cpus, _FAIR_SHARE * space.cpus)
    return Forecast(model, log, free_cpus)


def _points_from_small_batches(log: TrialLog, cores: float) -> tuple[Point, ...]:
    points = [Point(workers=1, slowdown=1.0)]
    alone = fitting.first_calibration(log)
    for calibration in log.calibrations:
        workers = calibration.settings.num_workers
        if alone and calibration.ok and workers > 1:
            points.append(Point(workers, fitting.slowdown_of(calibration, alone, cores)))
    return tuple(sorted(points))


class Forecast:
    """It is made anew after each measurement, and does not change afterwards."""

    def __init__(self, model: CostModel, log: TrialLog, free_cpus: float) -> None:
        self.model = model
        runs = projection.runs_by_settings(log.trials, model)
        self.tolerance = Tolerance(projection.noise_of(runs))
        self.measured = projection.pooled(runs, model)
        # The planner asks for each family's runs again and again, and remembers them here.
        self.runs_of_families: dict[Settings, dict[Settings, float]] = {}
        self._small_points = {point.workers: point for point in model.points}
        self._correct_for_one_process()
        self._points_by_family: dict[Settings, dict[int, Point]] = defaultdict(dict)
        for settings in sorted(self.measured, key=lambda settings: settings.num_workers):
            if settings.num_workers > 0:
                self._add_point(settings, log, free_cpus)

    def _correct_for_one_process(self) -> None:
        alone = self.measured.get(Settings())
        if alone is None or alone.predicted:
            return
        workload = self.model.workload
        waiting_seconds = alone.batch_seconds - workload.step_seconds
        if waiting_seconds < _HIDDEN_BY_A_DEVICE * workload.step_overlap_seconds:
            return  # The device hid the loading, so the trial does not show how long that took.
        loading_seconds = waiting_seconds + workload.step_overlap_seconds
        slowdown = loading_seconds / self.model.costs.cold.seconds
        if slowdown <= _MISSED_SLOW_SAMPLES:
            slowdown = 1.0
        self._small_points[1] = Point(1, slowdown)

    def _add_point(self, settings: Settings, log: TrialLog, free_cpus: float) -> None:
        trials = log.finished_trials(settings)
        if all(trial.epochs[0].replayed for trial in trials):
            return
        workers = settings.num_workers
        points = self._points_by_family[family_of(settings)]
        expected = slowdown_at(self._with_small_batches(points), workers, hopeful=True)
        slowdown = self._slowdown_behind(self.measured[settings], expected)
        cores_full = any(trial_figures.saturates(trial, free_cpus) for trial in trials)
        points[workers] = Point(workers, slowdown, cores_full)

    def _slowdown_behind(self, estimate: Estimate, expected: float) -> float:
        """Finds the slowdown that explains a measured run. If the step hides it, that is the expected one."""

        def run_seconds(slowdown: float) -> float:
            return self.model.run_seconds(estimate.settings, slowdown)

        measured = max(estimate.projected_seconds, run_seconds(_LEAST_SLOWDOWN))
        if abs(run_seconds(expected) / measured - 1) <= _EXPLAINED:
            return expected
        low = _LEAST_SLOWDOWN
        high = _MOST_SLOWDOWN
        while high / low > 1.005:
            middle = math.sqrt(low * high)
            if run_seconds(middle) <= measured * 1.002:
                low = middle
            else:
                high = middle
        return low

    def points_for(self, settings: Settings) -> list[Point]:
        """Returns the points of its own family, or else those of the best-known family that loads alike."""
        points = self._points_by_family.get(family_of(settings))
        if not points:
            points = {}
            for family, theirs in self._points_by_family.items():
                if changing_loading(family) == changing_loading(settings) and len(theirs) > len(points):
                    points = theirs
        return self._with_small_batches(points)

    def _with_small_batches(self, from_trials: dict[int, Point]) -> list[Point]:
        points = list(from_trials.values())
        for point in self._small_points.values():
            ratios = [point.workers / count for count in from_trials]
            if not any(1 / _OVERRULED_COUNTS < ratio < _OVERRULED_COUNTS for ratio in ratios):
                points.append(point)
        return sorted(points)

    def has_measured_between(self, settings: Settings, low: float, high: float) -> bool:
        """Returns True if its family was timed at another count, between `low` and `high` times its own."""
        workers = settings.num_workers
        for other in self.measured:
            is_in_range = low * workers <= other.num_workers <= high * workers
            if is_in_range and other.num_workers != workers and family_of(other) == family_of(settings):
                return True
        return False

    def has_measured_near(self, settings: Settings) -> bool:
        return self.has_measured_between(settings, 1 / NEAR_COUNT, NEAR_COUNT)

    def slowdown(self, settings: Settings, hopeful: bool = False) -> float:
        return slowdown_at(self.points_for(settings), settings.num_workers, hopeful)

    def pace(self, settings: Settings) -> Pace:
        return self.model.pace(settings, slowdown=self.slowdown(settings))

    def predict(self, settings: Settings, hopeful: bool = False) -> Estimate:
        return self.model.predict(settings, self.slowdown(settings, hopeful))

    def estimate(self, settings: Settings) -> Estimate:
        """Returns what was measured if these settings were timed, and else their prediction."""
        return self.measured.get(settings) or self.predict(settings)

    def seconds(self, settings: Settings) -> float:
        """Returns the estimated length of the whole run."""
        return self.estimate(settings).projected_seconds
