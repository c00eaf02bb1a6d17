"""--sampler tpe and grid: Optuna's own samplers over a grid of keywords."""

import contextlib
import itertools
import math
from typing import Any

import optuna
from optuna.samplers import BaseSampler

from loadertune.results import KEYWORDS, Settings
from loadertune.search.bench import Filter, anything
from loadertune.search.runner import TrialRunner
from loadertune.search.strategies import SEARCH_RESERVE, time_it
from loadertune.search.study import quiet_optuna

_PREFETCH = (2, 4, 8)
_MOST_ASKS = 300


def keyword_grid(runner: TrialRunner) -> dict[str, list[Any]]:
    space, workload = runner.space, runner.log.workload
    most = min(space.max_workers, workload.batches)
    ladder = {0, round(space.cpus), *(round(2 ** (n / 2)) for n in range(2 * most.bit_length()))}
    narrowed: dict[str, list[Any]] = {
        "num_workers": sorted(n for n in ladder if n <= most),
        "multiprocessing_context": list(space.contexts),
        "prefetch_factor": list(_PREFETCH),
        "pin_memory": [False, True] if space.can_pin else [False],
        "in_order": [False] if workload.own_out_of_order else [True, False] if space.out_of_order else [True],
    }
    return {keyword.name: narrowed.get(keyword.name) or list(keyword.values) for keyword in KEYWORDS}


def _suggest_from(asked: optuna.Trial, grid: dict[str, list[Any]]) -> Settings:
    """Workers are a position on the ladder, so that TPE sees their order."""
    ladder = grid["num_workers"]
    chosen = {name: asked.suggest_categorical(name, grid[name]) for name in grid if name != "num_workers"}
    return Settings(ladder[asked.suggest_int("worker_rung", 0, len(ladder) - 1)], **chosen)


def _sampler_named(name: str, grid: dict[str, list[Any]], seed: int) -> BaseSampler:
    if name == "grid":
        rungs = {"worker_rung": list(range(len(grid["num_workers"])))}
        others = {name: values for name, values in grid.items() if name != "num_workers"}
        return optuna.samplers.GridSampler(rungs | others, seed=seed)
    return optuna.samplers.TPESampler(seed=seed, n_startup_trials=6)


def search(runner: TrialRunner, sampler: str | BaseSampler, only: Filter = anything, seed: int = 0) -> None:
    """The sampler's own study lives in memory. Asking for a point that was timed already costs nothing."""
    grid, allows = keyword_grid(runner), runner.constraints.allows
    points = [Settings(**dict(zip(grid, point, strict=True))) for point in itertools.product(*grid.values())]

    def is_open(settings: Settings, reserve: float = SEARCH_RESERVE) -> bool:
        is_new = only(settings) and not runner.log.was_searched(settings)
        return is_new and allows(settings) and runner.budget.fits(runner.cost(settings), reserve)

    for settings in (runner.log.workload.baseline, Settings()):
        if is_open(settings, reserve=0.0):
            time_it(runner, settings)
    with quiet_optuna():
        sampler_object = _sampler_named(sampler, grid, seed) if isinstance(sampler, str) else sampler
        study = optuna.create_study(sampler=sampler_object)
        for _ in range(len(points) if sampler == "grid" else _MOST_ASKS):
            if not any(map(is_open, points)):
                return
            asked = study.ask()
            if is_open(settings := _suggest_from(asked, grid)):
                time_it(runner, settings)
            known = runner.forecast and runner.forecast.measured.get(settings)
            # TPE learns nothing from a failed trial. GridSampler calls stop(), which only optimize() allows.
            with contextlib.suppress(RuntimeError):
                study.tell(asked, known.projected_seconds if known and allows(settings) else math.inf)
