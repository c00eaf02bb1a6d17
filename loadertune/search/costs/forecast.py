"""Gives the best estimate of any setting's run.

Settings that were timed are projected from their trials. Other settings are predicted by the cost model.
The model cannot know when storage or locks saturate, so each trial corrects it: the trial shows how much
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
# The slowdown that explains a trial is searched for between these two, to within the ratio below them.
_LEAST_SLOWDOWN = 0.05
_MOST_SLOWDOWN = 2000.0
_SLOWDOWN_PRECISION = 1.005
_SAME_RUN = 1.002  # In that search, a prediction within this ratio of the measured run counts as equal.
_MISSED_SLOW_SAMPLES = 1.3  # If loading in-process is this much slower, the calibration met only quick ones.
_HIDDEN_BY_A_DEVICE = 0.1  # A wait below this share of a device's part of the step may be only noise.
_FAIR_SHARE = 0.5  # Workers still get this share of the cores when other programs want them all.
_OVERRULED_COUNTS = 1.5  # A trial overrules what small batches showed within this ratio of its count.


def family_of(settings: Settings) -> Settings:
    """Returns a key that is equal for settings that differ only in their number of workers (a *family*)."""
    if settings.num_workers > 1:
        return settings.but(num_workers=1)
    return settings


def forecast_of(log: TrialLog, space: SearchSpace, busy_cpus: float = 0.0) -> "Forecast | None":
    """Returns run time estimates for all settings, fitted to the measurements in `log`.

    It returns None if nothing has loaded yet. `busy_cpus` is the number of cores that other programs use.
    """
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
    """Returns how much workers slowed each other down in each test on small batches, by worker count."""
    points = [Point(workers=1, slowdown=1.0)]
    alone = fitting.first_calibration(log)
    for calibration in log.calibrations:
        workers = calibration.settings.num_workers
        if alone and calibration.ok and workers > 1:
            points.append(Point(workers, fitting.slowdown_of(calibration, alone, cores)))
    return tuple(sorted(points))


class Forecast:
    """Estimates the run with any settings: from their trials if they were timed, and else from the model.

    A new forecast is made after each measurement, and its estimates do not change afterwards.
    """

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
        """Scales up the cost of loading in one process, if a trial without workers was clearly slower.

        That happens where the short first measurement, which the prediction rests on, read only quick
        samples.
        """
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
        """Records how much the workers slowed each other down in the trials of these settings.

        If a cache served every one of those trials, they say nothing about that, and nothing is recorded.
        """
        trials = log.finished_trials(settings)
        if all(trial.epochs[0].replayed for trial in trials):
            return
        workers = settings.num_workers
        points = self._points_by_family[family_of(settings)]
        expected = slowdown_at(self._with_small_batches(points), workers, hopeful=True)
        slowdown = self._slowdown_that_explains(self.measured[settings], expected)
        cores_full = any(trial_figures.saturates(trial, free_cpus) for trial in trials)
        points[workers] = Point(workers, slowdown, cores_full)

    def _slowdown_that_explains(self, estimate: Estimate, expected: float) -> float:
        """Returns how much workers must slow each other down for the prediction to match this timed run.

        The factor is found by bisection. It returns `expected` if that explains the run already, as it does
        where training hides the loading.
        """

        def run_seconds(slowdown: float) -> float:
            return self.model.run_seconds(estimate.settings, slowdown)

        measured = max(estimate.projected_seconds, run_seconds(_LEAST_SLOWDOWN))
        if abs(run_seconds(expected) / measured - 1) <= _EXPLAINED:
            return expected
        low = _LEAST_SLOWDOWN
        high = _MOST_SLOWDOWN
        while high / low > _SLOWDOWN_PRECISION:
            middle = math.sqrt(low * high)
            if run_seconds(middle) <= measured * _SAME_RUN:
                low = middle
            else:
                high = middle
        return low

    def points_for(self, settings: Settings) -> list[Point]:
        """Returns how much workers slowed each other down at each measured count, to predict `settings`.

        The figures come from trials that differ from these settings only in the worker count. If there are
        none, they come from the settings that were timed at the most counts, among those that have the same
        dataset wrappers and worker set-up. Quick tests on small batches fill in the counts that no trial has.
        """
        points = self._points_by_family.get(family_of(settings))
        if not points:
            points = {}
            for family, theirs in self._points_by_family.items():
                if changing_loading(family) == changing_loading(settings) and len(theirs) > len(points):
                    points = theirs
        return self._with_small_batches(points)

    def _with_small_batches(self, from_trials: dict[int, Point]) -> list[Point]:
        """Returns the slowdowns that trials measured, with gaps filled from tests on small batches.

        Such a test counts only at a worker count that no trial is near. The result is ordered by the count.
        """
        points = list(from_trials.values())
        for point in self._small_points.values():
            ratios = [point.workers / count for count in from_trials]
            if not any(1 / _OVERRULED_COUNTS < ratio < _OVERRULED_COUNTS for ratio in ratios):
                points.append(point)
        return sorted(points)

    def has_measured_between(self, settings: Settings, low: float, high: float) -> bool:
        """Returns True if these settings were timed with another worker count in a range around theirs.

        `low` and `high` bound that range, as multiples of `settings.num_workers`.
        """
        workers = settings.num_workers
        for other in self.measured:
            is_in_range = low * workers <= other.num_workers <= high * workers
            if is_in_range and other.num_workers != workers and family_of(other) == family_of(settings):
                return True
        return False

    def has_measured_near(self, settings: Settings) -> bool:
        """Returns True if these settings were timed with a different but nearly equal number of workers."""
        return self.has_measured_between(settings, 1 / NEAR_COUNT, NEAR_COUNT)

    def slowdown(self, settings: Settings, hopeful: bool = False) -> float:
        """Returns the factor by which these workers are expected to slow each other down.

        With `hopeful`, adding workers is assumed to help for as long as cores are free.
        """
        return slowdown_at(self.points_for(settings), settings.num_workers, hopeful)

    def pace(self, settings: Settings) -> Pace:
        """Returns a batch's time at each bottleneck, given how much workers slow each other down."""
        return self.model.pace(settings, slowdown=self.slowdown(settings))

    def predict(self, settings: Settings, hopeful: bool = False) -> Estimate:
        """Predicts the whole run from the cost model, even for settings that were timed.

        It allows for how much workers were seen to slow each other down. With `hopeful`, adding workers is
        assumed to help for as long as cores are free.
        """
        return self.model.predict(settings, self.slowdown(settings, hopeful))

    def estimate(self, settings: Settings) -> Estimate:
        """Returns what was measured if these settings were timed, and else their prediction."""
        return self.measured.get(settings) or self.predict(settings)

    def seconds(self, settings: Settings) -> float:
        """Returns the estimated length of the whole run."""
        return self.estimate(settings).projected_seconds
