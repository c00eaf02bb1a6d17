"""Prints the benchmark's tables as Markdown, and draws docs/benchmark.svg."""

import statistics
from pathlib import Path

PLOT = Path(__file__).parents[1] / "docs" / "benchmark.svg"
TOO_SHORT = 0.1


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()


def report(saved):
    contest = saved["contest"]
    tools = list(next(iter(contest.values()))["seconds"])
    table(
        ["workload", "our answer", "tuning", *tools],
        [
            [
                name,
                row["answer"],
                f"{saved['tuning'][name]['seconds']:.0f}",
                *("fails" if s is None else f"{s:.2f}" for s in row["seconds"].values()),
            ]
            for name, row in contest.items()
        ],
    )
    timed = {
        name: row["seconds"] for name, row in contest.items() if row["seconds"]["loadertune"] > TOO_SHORT
    }
    for tool in tools[1:]:
        ratios = [seconds[tool] / seconds["loadertune"] for seconds in timed.values() if seconds[tool]]
        print(f"{tool} over ours: {statistics.geometric_mean(ratios):.2f}, at least {min(ratios):.2f}")
    tuning = [row["seconds"] for row in saved["tuning"].values()]
    checks = statistics.median(row["checks"] for row in saved["tuning"].values())
    wall = statistics.median(row["wall"] for row in saved["tuning"].values())
    print(
        f"tuning: median {statistics.median(tuning):.1f} s, at most {max(tuning):.0f} s; checks"
        f" {checks:.1f} s; with imports and the build {wall:.1f} s\n"
    )
    table(
        ["workload", "our answer", "workers needed", "tuning", "step", "real batch", "over the step"],
        [
            [
                name,
                row["answer"],
                row["needed"],
                f"{row['tuning']:.0f} s",
                *(f"{1000 * row[key]:.1f} ms" for key in ("step", "real")),
                f"{row['real'] / row['step'] - 1:+.0%}",
            ]
            for name, row in saved["life_size"].items()
        ],
    )
    table(
        ["workload", "our answer", "projected MB", "real MB", "error"],
        [
            [
                row["name"],
                row["answer"],
                row["projected"] >> 20,
                row["real"] >> 20,
                f"{row['projected'] / row['real'] - 1:+.0%}",
            ]
            for row in saved["memory"]
        ],
    )
    table(
        ["workload", "our answer", "projected", "real", "error"],
        [
            [
                name,
                row["answer"],
                f"{row['projected']:.1f}",
                f"{row['real']:.1f}",
                f"{row['projected'] / row['real'] - 1:+.0%}",
            ]
            for name, row in saved["projection"].items()
        ],
    )
    table(["answer", "seconds"], [[row["answer"], f"{row['seconds']:.2f}"] for row in saved["repeats"]])
    table(
        ["samples", "tuning", "MB"],
        [[n, f"{row['tuning']:.0f}", row["memory"] >> 20] for n, row in saved["scale"].items()],
    )
    draw(timed, tools)


def draw(timed, tools):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1, label="loadertune")
    for tool, marker in zip(tools[1:], "+osv^x", strict=True):
        points = [(s[tool] / s["loadertune"], row) for row, s in enumerate(timed.values()) if s[tool]]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=tool, alpha=0.75)
    axes.set(xscale="log", xlabel="whole-run time over loadertune's (right of the line is slower)")
    axes.set_xticks([1, 2, 5, 10, 20], ["1×", "2×", "5×", "10×", "20×"])
    axes.set_yticks(range(len(timed)), list(timed))
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.2)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
