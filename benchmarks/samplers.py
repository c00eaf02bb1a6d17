"""The search on simulated machines: how near the best it comes, and how often its interval holds.

python benchmarks/samplers.py [--seeds N]
"""

import argparse
import functools
import statistics

from simulated_machine import SimulatedLoader, SimulatedMachine
from simulation import LOADS, SimulatedBench

from loadertune.results import Settings

OTHER_SAMPLERS = ("tpe", "grid")


@functools.cache
def true_seconds(load, cores, settings):
    return SimulatedBench(load, cores).true_seconds(settings)


def best_seconds(load, cores):
    """Returns the shortest run with persistent forked workers, which nothing beats here.

    It tries powers of two, and then finer steps around the best of them.
    """
    most = min(load.batches, max(128, 4 * cores))

    def fastest(counts, depths):
        grid = []
        for count in counts:
            if count <= most:
                grid += [Settings(count, "fork", True, prefetch_factor=depth) for depth in depths]
        return min(grid, key=lambda settings: true_seconds(load, cores, settings))

    powers = {0, cores, most, *(2**n for n in range(10))}
    roughly = fastest(powers, [8 if load.straggler else 2]).num_workers
    best = fastest({round(roughly * 1.19**n) for n in range(-3, 4)}, [2, 8])
    return true_seconds(load, cores, best)


def regrets(cores, seeds):
    """Returns each answer's true run time over the best, and the default search's mean number of trials.

    The other samplers get 1.3 times as long as the default search took.
    """
    ratios = {name: {} for name in ("structured", *OTHER_SAMPLERS)}
    trials = []
    for name, load in LOADS.items():
        best = best_seconds(load, cores)
        for seed in range(seeds):
            ours = SimulatedMachine(SimulatedLoader(load, cores, seed)).tune()
            trials.append(sum(trial.purpose == "search" for trial in ours.trials))
            results = {"structured": ours}
            for sampler in OTHER_SAMPLERS:
                machine = SimulatedMachine(SimulatedLoader(load, cores, seed))
                results[sampler] = machine.tune(sampler=sampler, budget=1.3 * ours.tuning_seconds + 1)
            for sampler, result in results.items():
                seconds = true_seconds(load, cores, result.recommendation.settings)
                ratios[sampler][name, seed] = seconds / best
    return ratios, statistics.mean(trials)


def coverage(load, cores, noise, seeds):
    """Returns, for each tuning that found a gain, whether its interval holds the true gain."""
    held = []
    for seed in range(seeds):
        machine = SimulatedMachine(SimulatedLoader(load, cores, seed, noise), contexts=("fork",))
        result = machine.tune(remedies=False)
        settings = result.recommendation.settings
        if settings != Settings():
            truth = true_seconds(load, cores, Settings()) / true_seconds(load, cores, settings)
            held.append(result.gain.low <= truth <= result.gain.high)
    return held


def print_regrets(seeds):
    print("| cores | trials | structured | TPE | grid | our worst |")
    print("|" + " --- |" * 6)
    for cores in (2, 16, 64, 192):
        ratios, trials = regrets(cores, seeds)
        cells = []
        for of_a_sampler in ratios.values():
            mean = statistics.geometric_mean(of_a_sampler.values())
            cells.append(f"{mean:.2f} ({max(of_a_sampler.values()):.2f})")
        worst_load, _ = max(ratios["structured"], key=ratios["structured"].get)
        print(f"| {cores} | {trials:.1f} | {' | '.join(cells)} | {worst_load} |", flush=True)


def print_coverage(seeds):
    print("| noise | tunings | interval held |")
    print("|" + " --- |" * 3)
    cases = [("decode", 2), ("decode, 20 ms step", 16), ("short run", 4), ("storage that saturates", 16)]
    for noise in (0.02, 0.05, 0.1, 0.2):
        held = []
        for name, cores in cases:
            held += coverage(LOADS[name], cores, noise, 25 * seeds)
        print(f"| {noise:.0%} | {len(held)} | {statistics.mean(held):.0%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    print_regrets(seeds)
    print()
    print_coverage(seeds)


if __name__ == "__main__":
    main()
