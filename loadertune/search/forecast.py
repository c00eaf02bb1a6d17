"""The best estimate of every setting's run: its trials, or else the cost model as other trials correct it."""

import math
from collections import defaultdict

from loadertune.model import trial_figures
from loadertune.remedies import changing_loading
from loadertune.results import Estimate, Settings
from loadertune.search import fitting
from loadertune.search.bench import SearchSpace
from loadertune.search.cost_model import CostModel, Pace
from loadertune.search.log import TrialLog
from loadertune.search.projection import estimates_of
from loadertune.search.scaling import Point, slowdown_at

NEAR = 1.15  # a count this close to a measured one would give the same figure

_EXPLAINED = 0.02  # a trial this close to its prediction corrects nothing
_LEAST_SLOWDOWN, _MOST_SLOWDOWN = 0.05, 2000.0
_MISSED = 1.3  # loading in-process was this much slower: the calibration met none of the slow samples
_FAIR_SHARE = 0.5  # of the cores, which workers can still get when other programs want them all


def family_of(settings: Settings) -> Settings:
    """Settings that differ only in their worker count are one family."""
    return settings.but(num_workers=1) if settings.num_workers else settings


def forecast_of(log: TrialLog, space: SearchSpace, busy_cpus: float = 0.0) -> "Forecast | None":
    """None until something has loaded."""
    if (costs := fitting.costs_of(log)) is None:
        return None
    alone = fitting.first_calibration(log)
    points = [
        Point(calibration.settings.num_workers, fitting.slowdown_of(calibration, alone, space.cpus))
        for calibration in log.calibrations
        if alone and calibration.ok and calibration.settings.num_workers > 1
    ]
    model = CostModel(
        log.workload,
        space.cpus,
        costs,
        fitting.start_costs(log, space.cpus),
        fitting.cpu_in_trials(log),
        tuple(sorted([Point(1, 1.0), *points])),
        space.platform,
    )
    return Forecast(model, log, max(space.cpus - busy_cpus, _FAIR_SHARE * space.cpus))


class Forecast:
    def __init__(self, model: CostModel, log: TrialLog, free_cpus: float) -> None:
        self.model = model
        self.measured = estimates_of(log.trials, model)
        self._small = {point.workers: point for point in model.points}
        if (alone := self.measured.get(Settings())) and not alone.predicted:
            slowdown = (alone.batch_seconds - model.workload.step_seconds) / model.costs.cold.seconds
            self._small[1] = Point(1, slowdown if slowdown > _MISSED else 1.0)
        self._points: dict[Settings, dict[int, Point]] = defaultdict(dict)
        for estimate in sorted(self.measured.values(), key=lambda estimate: estimate.settings.num_workers):
            settings, workers = estimate.settings, estimate.settings.num_workers
            trials = [trial for trial in log.trials if trial.ok and trial.settings == settings]
            if workers and not all(trial.epochs[0].replayed for trial in trials):
                own = self._points[family_of(settings)]
                expected = slowdown_at(self._with_small_batches(own), workers, hopeful=True)
                full = any(trial_figures.saturates(trial, free_cpus) for trial in trials)
                own[workers] = Point(workers, self._slowdown_behind(estimate, expected), full)

    def _slowdown_behind(self, estimate: Estimate, expected: float) -> float:
        """The slowdown that explains a measured run. If the step hides it, the one that was expected."""

        def seconds(slowdown: float) -> float:
            return self.model.run_seconds(estimate.settings, slowdown)

        measured = max(estimate.projected_seconds, seconds(_LEAST_SLOWDOWN))
        if abs(seconds(expected) / measured - 1) <= _EXPLAINED:
            return expected
        low, high = _LEAST_SLOWDOWN, _MOST_SLOWDOWN
        while high / low > 1.005:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if seconds(middle) <= measured * 1.002 else (low, middle)
        return low

    def points_for(self, settings: Settings) -> list[Point]:
        """From its own family's trials, or else from the best measured one that loads alike."""
        alike = (own for f, own in self._points.items() if changing_loading(f) == changing_loading(settings))
        own = self._points.get(family_of(settings)) or max(alike, key=len, default={})
        return self._with_small_batches(own)

    def _with_small_batches(self, own: dict[int, Point]) -> list[Point]:
        """A full-size trial overrules what small batches showed near its count."""
        kept = (p for p in self._small.values() if not any(n / 1.5 < p.workers < n * 1.5 for n in own))
        return sorted([*kept, *own.values()])

    def has_measured_between(self, settings: Settings, low: float, high: float) -> bool:
        """Whether the same settings were timed with between `low` and `high` times as many workers."""
        family, workers = family_of(settings), settings.num_workers
        counts = (other.num_workers for other in self.measured if family_of(other) == family)
        return any(count != workers and low * workers <= count <= high * workers for count in counts)

    def slowdown(self, settings: Settings, hopeful: bool = False) -> float:
        return slowdown_at(self.points_for(settings), settings.num_workers, hopeful)

    def pace(self, settings: Settings) -> Pace:
        return self.model.pace(settings, slowdown=self.slowdown(settings))

    def predict(self, settings: Settings, hopeful: bool = False) -> Estimate:
        return self.model.predict(settings, self.slowdown(settings, hopeful))

    def estimate(self, settings: Settings) -> Estimate:
        return self.measured.get(settings) or self.predict(settings)
