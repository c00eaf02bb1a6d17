"""Pastes each tool's answer into a real script and times whole runs, interleaved. Linux only.

    python benchmarks/run.py [answers contest life_size memory projection repeats scale report] [WORKLOAD ...]

With no argument it runs every part, in about two hours on two cores. Each part saves its figures in
results.json, and `report` prints them. Names of workloads limit `answers` and `contest` to those workloads.
docs/benchmarks.md says what to install.
"""

import json
import math
import sys
from pathlib import Path

from at_life_size import peak_bytes, seconds_per_batch
from contenders import as_snippet, rival_snippets
from report import report
from whole_run import CASES, Case, race, seconds_of

import loadertune

RESULTS = Path(__file__).with_name("results.json")
WORKLOADS = [
    Case("Tiny()"),
    Case("Tabular()"),
    Case("Jpeg()"),
    Case("Remote()"),
    Case("Stragglers()", step=0.01),
    Case("Frames()", batch_size=8),
    Case("Fragments()"),
    Case("Blas()"),
    Case("Shards()"),
    Case("Annotations()"),
    Case("Cached()", epochs=10),
    Case("Tutorial()"),
    Case("image_folder()"),
]
# These workloads are also tuned with --cache. The others are random, are streams, are already in memory, or
# resemble these.
TRIED_WITH_A_CACHE = ("Remote", "Blas", "image_folder")
LONG_RUNS = [
    Case("Jpeg(n=7500)"),
    Case("Remote(n=60_000, latency=0.02)"),
    Case("Stragglers(n=32_000)", step=0.01),
    Case("Cached(n=10_500)", epochs=10),
]
# These jobs would take hours. Each maps to the fewest workers that could keep up with its training step.
LIFE_SIZE = {
    Case("Clips()", batch_size=128, epochs=10, step=0.4, module="life_size"): 26,
    Case("ShuffledShards()", batch_size=64, epochs=10, step=0.03, module="life_size"): 9,
    Case("Catalogue()", batch_size=32, epochs=10, step=0.04, module="slow_imports", like="windows"): 7,
}
MEMORY = [
    Case("Names()", epochs=1, module="life_size", max_workers=8),
    Case("Annotations()"),
    Case("Frames()", batch_size=8),
    Case("Frames()", batch_size=8, step=0.3),
]


def tune(case, **options):
    """Tunes the case with loadertune, with any further options of `tune`, and returns the result."""
    return loadertune.tune(
        f"{case.module}:{case.call}",
        step_time=case.step,
        batch_size=case.batch_size,
        epochs=case.epochs,
        like=case.like,
        max_workers=case.max_workers,
        **options,
    )


def snippet_of(result):
    """Returns the code to paste for loadertune's answer.

    An answer that is only keywords is written as the rivals' are, so that equal answers are timed once.
    """
    answer = result.recommendation
    if answer.settings.remedies:
        return answer.snippet
    return as_snippet(answer.kwargs)


def named_workloads():
    """Returns the workloads that the command line names, or all of them if it names none."""
    named = [case for case in WORKLOADS if case.name in sys.argv]
    return named or WORKLOADS


def find_rival_answers(saved):
    """Asks each rival for its settings. Returns the saved snippets, updated for the named workloads."""
    snippets_by_workload = dict(saved.get("answers", {}))
    for case in named_workloads():
        snippets_by_workload[case.name] = rival_snippets(case)
    return snippets_by_workload


def run_contest(saved):
    """Times loadertune against its rivals. Returns the saved figures, updated for the named workloads."""
    rows = saved.get("contest", {})
    for case in named_workloads():
        rows[case.name] = contest_on(case, saved["answers"][case.name])
        print(case.name, rows[case.name], file=sys.stderr, flush=True)
    return rows


def contest_on(case, rivals):
    """Tunes one workload, times the answers against the rivals' snippets, and returns the figures to save."""
    results = {"loadertune": tune(case), "--wrap": tune(case, wrap=True)}
    if case.name in TRIED_WITH_A_CACHE:
        results["--cache"] = tune(case, cache="1GB")
    ours = {name: snippet_of(result) for name, result in results.items()}
    snippets = ours | rivals

    seconds_by_snippet = race(case, [snippet for snippet in snippets.values() if snippet])
    seconds = {}
    for name, snippet in snippets.items():
        seconds[name] = None  # This stays for a contender that has no answer, or whose run failed.
        if snippet and math.isfinite(seconds_by_snippet[snippet]):
            seconds[name] = seconds_by_snippet[snippet]

    peak_by_snippet = {}
    peaks = {}
    for name in (*ours, "grid"):
        snippet = snippets[name]
        if snippet not in peak_by_snippet:
            peak_by_snippet[snippet] = peak_bytes(case, snippet)
        peaks[name] = peak_by_snippet[snippet]

    return {
        "answers": {name: str(result.recommendation.settings) for name, result in results.items()},
        "tuning": {name: result.tuning_seconds for name, result in results.items()},
        "checks": results["loadertune"].check_seconds,
        "seconds": seconds,
        "bytes": peaks,
    }


def measure_life_size(_saved):
    """Tunes each job that would take hours, and measures the real time for each batch with its answer."""
    rows = {}
    for case, workers_needed in LIFE_SIZE.items():
        result = tune(case)
        rows[case.name] = {
            "answer": str(result.recommendation.settings),
            "needed": workers_needed,
            "tuning": result.tuning_seconds,
            "step": case.step,
            "real": seconds_per_batch(case, result.recommendation.snippet),
        }
        print(case.name, rows[case.name], file=sys.stderr, flush=True)
    return rows


def measure_memory(_saved):
    """Returns the peak memory that loadertune projects for each answer, beside that of a real run."""
    rows = []
    for case in MEMORY:
        result = tune(case)
        answer = result.recommendation
        name = case.name
        if case.step:
            name += f", {case.step} s step"
        row = {
            "name": name,
            "answer": str(answer.settings),
            "projected": result.estimate_of(answer.settings).memory_bytes,
            "real": peak_bytes(case, answer.snippet, skips_sleeps=case.module == "life_size"),
        }
        print(row, file=sys.stderr, flush=True)
        rows.append(row)
    return rows


def measure_projection(_saved):
    """Returns the run time that loadertune projects for each answer, beside that of a real run."""
    rows = {}
    for case in LONG_RUNS:
        result = tune(case)
        rows[case.name] = {
            "answer": str(result.recommendation.settings),
            "tuning": result.tuning_seconds,
            "projected": result.recommendation.projected_seconds,
            "real": seconds_of(case, snippet_of(result)),
        }
        print(case.name, rows[case.name], file=sys.stderr, flush=True)
    return rows


def measure_repeats(_saved):
    """Tunes one workload five times, and returns each answer with its run time, to show how they vary."""
    case = Case("Remote()")
    results = [tune(case) for _ in range(5)]
    snippets = [snippet_of(result) for result in results]
    seconds_by_snippet = race(case, snippets)
    rows = []
    for result, snippet in zip(results, snippets, strict=True):
        rows.append({"answer": str(result.recommendation.settings), "seconds": seconds_by_snippet[snippet]})
    return rows


def measure_scale(_saved):
    """Returns the tuning time and the untuned loader's memory, for datasets of 1 and 10 million samples."""
    rows = {}
    for length in (1_000_000, 10_000_000):
        result = tune(Case(f"Jpeg(n={length})"))
        untuned = result.estimate_of(result.baseline.settings)
        rows[length] = {"tuning": result.tuning_seconds, "memory": untuned.memory_bytes}
    return rows


# Each function is given all the saved figures, and returns the figures to save under its part's name.
PARTS = {
    "answers": find_rival_answers,
    "contest": run_contest,
    "life_size": measure_life_size,
    "memory": measure_memory,
    "projection": measure_projection,
    "repeats": measure_repeats,
    "scale": measure_scale,
}


def named_parts():
    """Returns the parts that the command line names, or all of them. Exits on an unknown word."""
    all_parts = [*PARTS, "report"]
    workload_names = [case.name for case in WORKLOADS]
    named = []
    for word in sys.argv[1:]:
        if word in all_parts:
            named.append(word)
        elif word not in workload_names:
            sys.exit(__doc__)
    return named or all_parts


def main():
    parts = named_parts()
    sys.path.insert(0, str(CASES))
    saved = {}
    if RESULTS.exists():
        saved = json.loads(RESULTS.read_text())
    for name in parts:
        if name == "report":
            report(saved)
        else:
            saved[name] = PARTS[name](saved)
            RESULTS.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
