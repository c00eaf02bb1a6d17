"""Compares the structured sampler with TPE, random and grid search, by replay.

python benchmarks/samplers.py            print the table
python benchmarks/samplers.py --record   measure the landscapes again first
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
from pathlib import Path

import optuna
from simulation import LOADS, RecordedBench, SimulatedBench

from loadertune.model.codec import decode, encode
from loadertune.model.options import Options
from loadertune.model.settings import Settings
from loadertune.model.target import parse_target
from loadertune.model.trial import Trial
from loadertune.model.workload import Workload
from loadertune.report.progress import Progress
from loadertune.runner.crew import LocalCrew
from loadertune.search import race
from loadertune.search.choice import choose
from loadertune.search.study import Search, keyword_grid, quiet_optuna
from loadertune.tuning.pipeline import open_bench

HERE = Path(__file__).parent
LANDSCAPES = HERE / "landscapes.jsonl"
RECORDED = {"Remote": 45, "Jpeg": 8, "Tabular": 4, "Annotations": 16}  # the most workers worth recording


def grid_of(bench):
    grid = keyword_grid(bench)
    points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    return [
        settings
        for settings in dict.fromkeys(Settings(**point) for point in points)
        if bench.allows(settings)
    ]


def record():
    sys.path.insert(0, str(HERE.parent / "tests" / "cases"))
    with LANDSCAPES.open("w") as file:
        for name, most in RECORDED.items():
            options = Options(
                parse_target(f"workloads:{name}"),
                epochs=3,
                max_workers=most,
                contexts=("fork",),
                budget_seconds=20,
            )
            with contextlib.closing(LocalCrew(None)) as crew:
                pool, bench = open_bench(options, Progress(None), crew)
                pool.deadline += 3600
                for settings in grid_of(bench):
                    if settings.prefetch_factor == 2:
                        bench.measure(settings, "search")
                landscape = {
                    "cpus": bench.space.cpus,
                    "workload": encode(bench.workload),
                    "trials": encode(tuple(bench.trials)),
                }
                file.write(json.dumps(landscape, separators=(",", ":")) + "\n")


def regret(bench, sampler, seed):
    """The answer's true run time over the grid's best, and the trials that it took."""
    Search(bench, optuna.samplers.RandomSampler(seed) if sampler == "random" else sampler, seed=seed).run()
    answer = choose(race.eligible(bench), bench.space).settings
    return bench.true_seconds(answer), len(bench.trials)


def row(title, makers, seeds):
    ratios = {name: [] for name in ("structured", "tpe", "random", "grid")}
    trials, sizes = [], []
    for make in makers:
        grid = grid_of(make(0))
        best = min(map(make(0).true_seconds, grid))
        sizes.append(len(grid))
        for seed in range(seeds):
            seconds, count = regret(make(seed), "structured", seed)
            ratios["structured"].append(seconds / best)
            trials.append(count)
            for name in ("tpe", "random", "grid"):  # each gets as many trials as the structured one used
                ratios[name].append(regret(make(seed, most_trials=count), name, seed)[0] / best)
    cells = [f"{statistics.geometric_mean(values):.2f} ({max(values):.2f})" for values in ratios.values()]
    print(
        f"| {title} | {statistics.mean(sizes):.0f} | {statistics.mean(trials):.1f} | {' | '.join(cells)} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.record:
        record()
    print("| landscapes | grid size | trials | structured | TPE | random | grid |\n|" + " --- |" * 7)
    with quiet_optuna():
        landscapes = [json.loads(line) for line in LANDSCAPES.read_text().splitlines()]
        recorded = [
            (decode(tuple[Trial, ...], one["trials"]), decode(Workload, one["workload"]), one["cpus"])
            for one in landscapes
        ]
        row(
            "recorded, 2 cores",
            [lambda seed, one=one, **more: RecordedBench(*one, seed, **more) for one in recorded],
            arguments.seeds,
        )
        for cpus in (2, 16, 64, 192):
            makers = [
                lambda seed, load=load, cpus=cpus, **more: SimulatedBench(load, cpus, seed, **more)
                for load in LOADS.values()
            ]
            row(f"simulated, {cpus} cores", makers, arguments.seeds)


if __name__ == "__main__":
    main()
