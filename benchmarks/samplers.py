"""Tunes on simulated machines, where the true run time of any settings is known.

It prints how close each sampler comes to the best settings, and how often the reported interval holds the
true gain.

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
    """Returns the simulated time of a whole run with these settings, without noise."""
    return SimulatedBench(load, cores).true_seconds(settings)


def best_seconds(load, cores):
    """Returns the shortest possible run time, to within the steps of a grid.

    Only persistent forked workers are tried, because no other kind is faster in the simulation. A coarse grid
    of worker counts comes first, and then a finer one around the best of those.
    """
    most_workers = min(load.batches, max(128, 4 * cores))

    def fastest(worker_counts, prefetch_factors):
        grid = []
        for count in worker_counts:
            if count > most_workers:
                continue
            for prefetch_factor in prefetch_factors:
                grid.append(Settings(count, "fork", True, prefetch_factor=prefetch_factor))
        return min(grid, key=lambda settings: true_seconds(load, cores, settings))

    powers_of_two = [2**exponent for exponent in range(10)]
    coarse_prefetch = 8 if load.straggler else 2
    coarse_best = fastest({0, cores, most_workers, *powers_of_two}, [coarse_prefetch])
    # Four steps of 1.19 double a count, so these fill the gaps to the powers of two on either side.
    fine_counts = {round(coarse_best.num_workers * 1.19**steps) for steps in range(-3, 4)}
    return true_seconds(load, cores, fastest(fine_counts, [2, 8]))


def compare_samplers(cores, seeds):
    """Tunes every load with every sampler and seed, and compares the answers with the best settings.

    Returns the ratios, and the mean number of trials in the default search, which is called "structured".
    `ratios[sampler][load_name, seed]` is the answer's true run time divided by the best possible one. The
    other samplers get 1.3 times as long as the default search took.
    """
    ratios = {sampler: {} for sampler in ("structured", *OTHER_SAMPLERS)}
    trial_counts = []
    for load_name, load in LOADS.items():
        best = best_seconds(load, cores)
        for seed in range(seeds):
            default_result = SimulatedMachine(SimulatedLoader(load, cores, seed)).tune()
            search_trials = [trial for trial in default_result.trials if trial.purpose == "search"]
            trial_counts.append(len(search_trials))

            results = {"structured": default_result}
            budget = 1.3 * default_result.tuning_seconds + 1
            for sampler in OTHER_SAMPLERS:
                machine = SimulatedMachine(SimulatedLoader(load, cores, seed))
                results[sampler] = machine.tune(sampler=sampler, budget=budget)
            for sampler, result in results.items():
                seconds = true_seconds(load, cores, result.recommendation.settings)
                ratios[sampler][load_name, seed] = seconds / best
    return ratios, statistics.mean(trial_counts)


def coverage(load, cores, noise, seeds):
    """Tunes once for each seed, and returns one bool for each tuning that changed the default settings.

    The bool is True if the interval that the tuning reported for its gain holds the true gain.
    """
    held = []
    for seed in range(seeds):
        machine = SimulatedMachine(SimulatedLoader(load, cores, seed, noise), contexts=("fork",))
        result = machine.tune(remedies=False)
        settings = result.recommendation.settings
        if settings != Settings():
            true_gain = true_seconds(load, cores, Settings()) / true_seconds(load, cores, settings)
            held.append(result.gain.low <= true_gain <= result.gain.high)
    return held


def print_sampler_table(seeds):
    """Prints a table of how much slower each sampler's answers are than the best, by number of cores."""
    print("| cores | trials | structured | TPE | grid | our worst |")
    print("| --- | --- | --- | --- | --- | --- |")
    for cores in (2, 16, 64, 192):
        ratios, mean_trials = compare_samplers(cores, seeds)
        cells = [str(cores), f"{mean_trials:.1f}"]
        for sampler_ratios in ratios.values():
            mean = statistics.geometric_mean(sampler_ratios.values())
            worst = max(sampler_ratios.values())
            cells.append(f"{mean:.2f} ({worst:.2f})")
        default_ratios = ratios["structured"]
        worst_load, _seed = max(default_ratios, key=default_ratios.get)
        cells.append(worst_load)
        print("|", " | ".join(cells), "|", flush=True)


def print_coverage(seeds):
    """Prints a table of how often the reported interval holds the true gain, at each level of noise."""
    print("| noise | tunings | interval held |")
    print("| --- | --- | --- |")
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
    print_sampler_table(seeds)
    print()
    print_coverage(seeds)


if __name__ == "__main__":
    main()
