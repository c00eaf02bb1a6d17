"""Pastes each tool's answer into a real script and times whole runs, interleaved. Linux only.

    python benchmarks/run.py [answers] [contest] [projection] [repeats] [scale] [report]

With no argument it runs them all, in about 45 minutes on two cores. Each part saves its figures in
results.json. It needs matplotlib and loadtune==0.3.0, and a machine that is otherwise idle.
"""

import json
import sys
from pathlib import Path

from contenders import as_snippet, others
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
]
LONG_RUNS = [
    Case("Jpeg(n=7500)"),
    Case("Remote(n=60_000, latency=0.02)"),
    Case("Stragglers(n=32_000)", step=0.01),
    Case("Cached(n=10_500)", epochs=10),
]


def tune(case):
    return loadertune.tune(
        f"workloads:{case.call}", batch_size=case.batch_size, epochs=case.epochs, step_time=case.step
    )


def snippet_of(result):
    choice = result.recommendation
    return choice.snippet if choice.settings.remedies else as_snippet(choice.kwargs)


def answers(_):
    return {case.name: others(case) for case in WORKLOADS}


def contest(saved):
    rows = {}
    for case in WORKLOADS:
        result = tune(case)
        snippets = {"loadertune": snippet_of(result), **saved["answers"][case.name]}
        seconds = race(case, filter(None, snippets.values()))
        rows[case.name] = {
            "answer": str(result.recommendation.settings),
            "tuning": result.tuning_seconds,
            "checks": result.check_seconds,
            "seconds": {name: seconds.get(snippet) for name, snippet in snippets.items()},
        }
        print(case.name, rows[case.name], file=sys.stderr, flush=True)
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
    parts = {part.__name__: part for part in (answers, contest, projection, repeats, scale)}
    asked = sys.argv[1:] or [*parts, "report"]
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
