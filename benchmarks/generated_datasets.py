"""Compares the data checks' verdicts with the truth from plain DataLoaders, on generated datasets.

    ./dev python benchmarks/generated_datasets.py 0-999 --jobs 4    a line for each wrong or timid seed
    ./dev python benchmarks/generated_datasets.py 17 40 --details   every ruling and finding of these seeds
    ./dev python benchmarks/generated_datasets.py 17 --show         that seed's module

A verdict is wrong if it allows a setting that changes the data. It is timid if it rules out all settings with
several workers, although one of them is correct. The command exits with 1 if any verdict is wrong, or if more
than 5% are timid. It needs Linux.
"""

import argparse
import sys
from pathlib import Path

from dataset_generator.cases import case_for
from dataset_generator.comparison import MOST_TIMID_SHARE, Outcome, compare, counts_of

CACHE = Path(__file__).parents[1] / "build" / "generated-truth"


def seed_range(text: str) -> range:
    """Parses one seed such as "17", or a range such as "0-999" that includes both ends."""
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", nargs="+", type=seed_range, help="a seed, or a range such as 0-999")
    parser.add_argument("--jobs", type=int, default=1, help="how many cases run at once")
    parser.add_argument("--show", action="store_true", help="print the modules, and run nothing")
    parser.add_argument("--details", action="store_true", help="print every ruling and finding")
    parser.add_argument("--matching", default="", metavar="WORDS", help="only cases with such an ingredient")
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="shortens the checks' passes")
    parser.add_argument("--cache", type=Path, default=CACHE, metavar="FOLDER", help="where the truth is kept")
    return parser.parse_args()


def print_details(outcome: Outcome) -> None:
    """Prints what plain DataLoaders showed for each setting, and then each finding of the data checks."""
    for setting, ruling in outcome.rulings.items():
        print(f"    {setting}: {ruling.outcome} {ruling.reason}".rstrip())
    for finding in outcome.verdict.findings:
        print(f"    {finding.code}: {finding.message}")


def main() -> int:
    """Compares or shows the datasets of the seeds on the command line, and returns the exit status."""
    arguments = parse_arguments()
    cases = []
    for seeds in arguments.seeds:
        for seed in seeds:
            case = case_for(seed)
            if arguments.matching in case.description:
                cases.append(case)
    if arguments.show:
        for case in cases:
            print(f"# Seed {case.seed}: {case.description}\n{case.text}")
        return 0

    outcomes = []
    seeds = [case.seed for case in cases]
    for outcome in compare(seeds, arguments.jobs, arguments.cache, arguments.budget):
        outcomes.append(outcome)
        if arguments.details or outcome.is_wrong or outcome.is_timid:
            print(outcome, flush=True)
        if arguments.details:
            print_details(outcome)
    counts = counts_of(outcomes)
    for name, count in counts.items():
        print(f"{count:5} {name}")
    is_too_timid = counts.get("timid", 0) > MOST_TIMID_SHARE * len(outcomes)
    if counts.get("wrong") or is_too_timid:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
