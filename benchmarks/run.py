"""Pastes each tool's answer into a real script and times whole runs, interleaved. Linux only.

    python benchmarks/run.py [answers contest life_size memory projection repeats scale report] [WORKLOAD ...]

With no argument it runs them all, in about two hours on two cores. Each part saves its figures in
results.json, and names of workloads limit the first two. docs/benchmarks.md says what to install.
"""

import json
import math
import sys
from pathlib import Path

from at_life_size import peak_bytes, seconds_a_batch
from contenders import as_snippet, others, released
from report import report
from whole_run import CASES, Case, race, seconds_of

import loadertune

RESULTS = Path(__file__).with_name("results.json")
WORKLOADS = [
    *(Case(f"{name}()") for name in ("Tiny", "Tabular", "Jpeg", "Remote")),
    Case("Stragglers()", step=0.01),
    Case("Frames()", batch_size=8),
    *(Case(f"{name}()") for name in ("Fragments", "Blas", "Shards", "Annotations")),
    Case("Cached()", epochs=10),
    Case("Tutorial()"),
    Case("image_folder()"),
]
CACHED = "Remote", "Blas", "image_folder"  # the others are random, streams or in memory, or like these
LONG_RUNS = [
    Case("Jpeg(n=7500)"),
    Case("Remote(n=60_000, latency=0.02)"),
    Case("Stragglers(n=32_000)", step=0.01),
    Case("Cached(n=10_500)", epochs=10),
]
# With the fewest workers that could keep up.
LIFE_SIZE = {
    Case("Clips()", 128, 10, 0.4, "life_size"): 26,
    Case("ShuffledShards()", 64, 10, 0.03, "life_size"): 9,
    Case("Catalogue()", 32, 10, 0.04, "slow_imports", like="windows"): 7,
}
MEMORY = [
    Case("Names()", epochs=1, module="life_size", max_workers=8),
    Case("Annotations()"),
    Case("Frames()", batch_size=8),
    Case("Frames()", batch_size=8, step=0.3),
]


def tune(case, **flags):
    options = {name: getattr(case, name) for name in ("batch_size", "epochs", "like", "max_workers")}
    return loadertune.tune(f"{case.module}:{case.call}", step_time=case.step, **options, **flags)


def snippet_of(result):
    choice = result.recommendation
    return choice.snippet if choice.settings.remedies else as_snippet(choice.kwargs)


def named_workloads():
    return [case for case in WORKLOADS if case.name in sys.argv] or WORKLOADS


def answers(saved):
    return saved.get("answers", {}) | {case.name: others(case) for case in named_workloads()}


def contest(saved):
    rows = saved.get("contest", {})
    for case in named_workloads():
        flags = {"loadertune": {}, "--wrap": {"wrap": True}}
        flags |= {"--cache": {"cache": "1GB"}} if case.name in CACHED else {}
        results = {name: tune(case, **given) for name, given in flags.items()}
        ours = {name: snippet_of(result) for name, result in results.items()}
        snippets = {**ours, "299a835": released(case), **saved["answers"][case.name]}
        raced = race(case, filter(None, snippets.values()))
        seconds = {snippet: time for snippet, time in raced.items() if math.isfinite(time)}  # else it failed
        peaks = {snippet: peak_bytes(case, snippet) for snippet in {*ours.values(), snippets["grid"]}}
        rows[case.name] = {
            "answers": {name: str(result.recommendation.settings) for name, result in results.items()},
            "tuning": {name: result.tuning_seconds for name, result in results.items()},
            "checks": results["loadertune"].check_seconds,
            "seconds": {name: seconds.get(snippet) for name, snippet in snippets.items()},
            "bytes": {name: peaks[snippets[name]] for name in (*ours, "grid")},
        }
        print(case.name, rows[case.name], file=sys.stderr, flush=True)
    return rows


def life_size(_):
    rows = {}
    for case, needed in LIFE_SIZE.items():
        result = tune(case)
        rows[case.name] = {
            "answer": str(result.recommendation.settings),
            "needed": needed,
            "tuning": result.tuning_seconds,
            "step": case.step,
            "real": seconds_a_batch(case, result.recommendation.snippet),
        }
        print(case.name, rows[case.name], file=sys.stderr, flush=True)
    return rows


def memory(_):
    rows = []
    for case in MEMORY:
        result = tune(case)
        choice = result.recommendation
        rows.append(
            {
                "name": case.name + f", {case.step} s step" * bool(case.step),
                "answer": str(choice.settings),
                "projected": result.estimate_of(choice.settings).memory_bytes,
                "real": peak_bytes(case, choice.snippet, skips_waits=case.module == "life_size"),
            }
        )
        print(rows[-1], file=sys.stderr, flush=True)
    return rows


def projection(_):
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


def repeats(_):
    case = Case("Remote()")
    results = [tune(case) for _ in range(5)]
    seconds = race(case, map(snippet_of, results))
    return [{"answer": str(r.recommendation.settings), "seconds": seconds[snippet_of(r)]} for r in results]


def scale(_):
    rows = {}
    for length in (1_000_000, 10_000_000):
        result = tune(Case(f"Jpeg(n={length})"))
        alone = result.estimate_of(result.baseline.settings)
        rows[length] = {"tuning": result.tuning_seconds, "memory": alone.memory_bytes}
    return rows


def main():
    parts = {
        part.__name__: part for part in (answers, contest, life_size, memory, projection, repeats, scale)
    }
    asked = [word for word in sys.argv[1:] if all(word != case.name for case in WORKLOADS)] or [
        *parts,
        "report",
    ]
    if set(asked) - {*parts, "report"}:
        sys.exit(__doc__)
    sys.path.insert(0, str(CASES))
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in asked:
        if name == "report":
            report(saved)
        else:
            saved[name] = parts[name](saved)
            RESULTS.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
