"""The Optuna study: its parameters, its samplers and its ask-and-tell loop."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from loadertune.model.codec import encode
from loadertune.model.options import SamplerName
from loadertune.model.settings import CONTEXTS, REMEDIES, Settings
from loadertune.model.trial import Trial
from loadertune.search.bench import Bench
from loadertune.search.choice import fastest
from loadertune.search.planner import Planner
from loadertune.search.projection import estimates_of, project

_MOST_WORKERS = 1 << 16
_PREFETCH = (2, 4, 8)
_HOPELESS = 1.5
_MOST_ASKS = 300


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="optuna|loadertune")
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _parameters(settings: Settings) -> dict[str, Any]:
    return vars(settings) | {remedy: remedy in settings.remedies for remedy in REMEDIES}


class StructuredSampler(optuna.samplers.BaseSampler):
    """Hands Optuna the planner's next settings."""

    def __init__(self) -> None:
        self.planned = Settings()

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return _parameters(self.planned)[param_name]


def _suggest_any(asked: optuna.Trial) -> Settings:
    """The ranges never change, because a study does not allow that."""
    flags = ("persistent_workers", "pin_memory", "in_order", *REMEDIES)
    chosen: dict[str, Any] = {name: asked.suggest_categorical(name, [False, True]) for name in flags}
    return Settings(
        num_workers=asked.suggest_int("num_workers", 0, _MOST_WORKERS),
        multiprocessing_context=asked.suggest_categorical("multiprocessing_context", [None, *CONTEXTS]),  # type: ignore[arg-type]
        prefetch_factor=asked.suggest_int("prefetch_factor", 1, _MOST_WORKERS),
        remedies=tuple(remedy for remedy in REMEDIES if chosen.pop(remedy)),
        **chosen,
    )


def keyword_grid(bench: Bench) -> dict[str, list[Any]]:
    space = bench.space
    most = min(space.max_workers, bench.workload.batches)
    ladder = {0, round(space.cpus), *(round(2 ** (n / 2)) for n in range(2 * most.bit_length()))}
    return {
        "num_workers": sorted(n for n in ladder if n <= most),
        "multiprocessing_context": list(space.contexts),
        "persistent_workers": [False, True],
        "prefetch_factor": list(_PREFETCH),
        "pin_memory": [False, True] if space.can_pin else [False],
        "in_order": [True, False] if space.out_of_order else [True],
    }


def _suggest_from(asked: optuna.Trial, grid: dict[str, list[Any]]) -> Settings:
    """Workers are a position on the ladder, so that TPE sees their order."""
    ladder = grid["num_workers"]
    chosen = {
        name: asked.suggest_categorical(name, values)
        for name, values in grid.items()
        if name != "num_workers"
    }
    return Settings(ladder[asked.suggest_int("worker_rung", 0, len(ladder) - 1)], **chosen)


class Search:
    def __init__(
        self,
        bench: Bench,
        sampler: SamplerName | optuna.samplers.BaseSampler = "structured",
        study: optuna.Study | None = None,
        seed: int = 0,
    ) -> None:
        self._bench = bench
        self._structured = StructuredSampler()
        self.study = study or optuna.create_study()
        self._sampler = sampler
        self._seed = seed

    @functools.cached_property
    def _grid(self) -> dict[str, list[Any]]:
        """Fixed at the first run, by when a short stream has been counted."""
        return keyword_grid(self._bench)

    def run(self) -> None:
        """May be called again once more settings have been ruled out."""
        if self._sampler == "structured":
            self.study.sampler = self._structured
            while (settings := Planner(self._bench).next_settings()) is not None:
                self._structured.planned = settings
                asked = self.study.ask()
                self._measure(asked, _suggest_any(asked))
        else:
            self._run_unstructured()

    def _run_unstructured(self) -> None:
        bench, grid = self._bench, self._grid
        points = [
            Settings(**dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())
        ]
        self.study.sampler = self._optuna_sampler()
        for settings in (Settings(), bench.workload.baseline):
            if self._is_open(settings):
                self._measure(self.study.ask(), settings)
        for _ in range(len(points) if self._sampler == "grid" else _MOST_ASKS):
            if not any(map(self._is_open, points)):
                return
            asked = self.study.ask()
            settings = _suggest_from(asked, grid)
            if self._is_open(settings):
                self._measure(asked, settings)
            else:
                # TPE learns nothing from a failed trial, and may repeat itself.
                known = estimates_of(bench.trials, bench.workload).get(settings)
                self._tell(asked, known.projected_seconds if known and bench.allows(settings) else math.inf)

    def _optuna_sampler(self) -> optuna.samplers.BaseSampler:
        if self._sampler == "grid":
            rungs = {"worker_rung": list(range(len(self._grid["num_workers"])))}
            others = {name: values for name, values in self._grid.items() if name != "num_workers"}
            return optuna.samplers.GridSampler(rungs | others, seed=self._seed)
        if isinstance(self._sampler, str):
            return optuna.samplers.TPESampler(seed=self._seed, n_startup_trials=6)
        return self._sampler

    def _is_open(self, settings: Settings) -> bool:
        bench = self._bench
        tried = any(trial.settings == settings and trial.purpose == "search" for trial in bench.trials)
        return not tried and bench.allows(settings) and bench.affords(settings, "search")

    def _measure(self, asked: optuna.Trial, settings: Settings) -> None:
        try:
            trial = self._bench.measure(settings, "search", self._hopeless_batch_seconds(settings))
        except BaseException:
            self._tell(asked, None, TrialState.FAIL)
            raise
        _record(asked, trial)
        seconds = project(trial, self._bench.workload).projected_seconds if trial.ok else math.inf
        if trial.pruned:
            asked.report(seconds, 0)
            self._tell(asked, None, TrialState.PRUNED)
        elif trial.ok or self._sampler != "structured":
            self._tell(asked, seconds)
        else:
            self._tell(asked, None, TrialState.FAIL)

    def _tell(self, asked: optuna.Trial, seconds: float | None, state: TrialState | None = None) -> None:
        # GridSampler calls study.stop() at its last point, which only optimize() allows.
        with contextlib.suppress(RuntimeError):
            self.study.tell(asked, seconds, state)

    def _hopeless_batch_seconds(self, settings: Settings) -> float | None:
        bench, workload = self._bench, self._bench.workload
        if workload.cache or not settings.num_workers or settings == workload.baseline:
            return None  # a cache makes later epochs faster, and the other two are what all else is judged by
        best = fastest(e for e in estimates_of(bench.trials, workload).values() if bench.allows(e.settings))
        return _HOPELESS * best.projected_seconds / (workload.epochs * workload.batches) if best else None


def _record(asked: optuna.Trial, trial: Trial) -> None:
    asked.set_user_attr("settings", str(trial.settings))
    asked.set_user_attr("trial", encode(trial))
