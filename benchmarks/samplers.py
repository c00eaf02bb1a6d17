"""The search on simulated machines: how near the best it comes, and how often its interval holds.

python benchmarks/samplers.py [--seeds N]
"""

import argparse
import functools
import statistics

import optuna
from replay import answer, runner_on, searched
from simulation import LOADS, SimulatedBench

from loadertune.results import Settings


@functools.cache
def true_seconds(load, cores, settings):
    return SimulatedBench(load, cores).true_seconds(settings)


def best_seconds(load, cores):
    """Of persistent forked workers, which nothing beats here: a ladder, then finer steps around it."""
    most = min(load.batches, max(128, 4 * cores))

    def fastest(counts, depths):
        grid = [Settings(n, "fork", True, prefetch_factor=d) for n in counts if n <= most for d in depths]
        return min(grid, key=lambda settings: true_seconds(load, cores, settings))

    rung = fastest({0, cores, most, *(2**n for n in range(10))}, [8 if load.straggler else 2]).num_workers
    best = fastest({round(rung * 1.19**n) for n in range(-3, 4)}, [2, 8])
    return true_seconds(load, cores, best)


def regrets(cores, seeds):
    """Each answer's true run time over the best. The other samplers get the time that ours took."""
    ratios, trials = {name: {} for name in ("structured", "tpe", "random", "grid")}, []
    for name, load in LOADS.items():
        best = best_seconds(load, cores)
        for seed in range(seeds):
            ours = runner_on(SimulatedBench(load, cores, seed))
            choices = {"structured": answer(ours)[0]}
            trials.append(sum(trial.purpose == "search" for trial in ours.log.trials))
            for other in ("tpe", "random", "grid"):
                runner = runner_on(
                    SimulatedBench(load, cores, seed), 1.3 * ours.budget.spent + 1, remedies=False
                )
                sampler = optuna.samplers.RandomSampler(seed) if other == "random" else other
                choices[other] = searched(runner, sampler, seed)
            for sampler, settings in choices.items():
                ratios[sampler][name, seed] = true_seconds(load, cores, settings) / best
    return ratios, statistics.mean(trials)


def coverage(load, cores, noise, seeds):
    """The share of tunings whose interval holds the true gain."""
    held = []
    for seed in range(seeds):
        settings, gain = answer(runner_on(SimulatedBench(load, cores, seed, noise), contexts=("fork",)))
        if settings != Settings():
            truth = true_seconds(load, cores, Settings()) / true_seconds(load, cores, settings)
            held.append(gain.low <= truth <= gain.high)
    return held


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    print("| cores | trials | structured | TPE | random | grid | our worst |\n|" + " --- |" * 7)
    for cores in (2, 16, 64, 192):
        ratios, trials = regrets(cores, seeds)
        cells = [
            f"{statistics.geometric_mean(r.values()):.2f} ({max(r.values()):.2f})" for r in ratios.values()
        ]
        worst = max(ratios["structured"], key=ratios["structured"].get)[0]
        print(f"| {cores} | {trials:.1f} | {' | '.join(cells)} | {worst} |", flush=True)
    print("\n| noise | tunings | interval held |\n|" + " --- |" * 3)
    for noise in (0.02, 0.05, 0.1, 0.2):
        cases = [("decode", 2), ("decode, 20 ms step", 16), ("short run", 4), ("storage that saturates", 16)]
        held = [one for name, cores in cases for one in coverage(LOADS[name], cores, noise, 25 * seeds)]
        print(f"| {noise:.0%} | {len(held)} | {statistics.mean(held):.0%} |", flush=True)


if __name__ == "__main__":
    main()
