"""Prints the benchmark's tables as Markdown, and draws docs/benchmark.svg."""

import statistics
from pathlib import Path

PLOT = Path(__file__).parents[1] / "docs" / "benchmark.svg"
TOO_SHORT = 0.1
OURS = "loadertune", "--wrap", "--cache"


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()


def _cell(row, name):
    return f"{row['seconds'][name]:.2f} s, {row['bytes'][name] >> 20:,} MB"


def report_the_contest(contest):
    rivals = [tool for tool in contest["Remote"]["seconds"] if tool not in OURS]
    for flag in OURS:
        table(
            ["workload", flag, "tuning", "ours", "the grid's best"],
            [
                [
                    name,
                    row["answers"][flag],
                    f"{row['tuning'][flag]:.0f} s",
                    _cell(row, flag),
                    _cell(row, "grid"),
                ]
                for name, row in contest.items()
                if flag in row["answers"]
            ],
        )
    table(
        ["workload", *rivals],
        [
            [name, *(f"{s:.2f}" if (s := row["seconds"][tool]) else "-" for tool in rivals)]
            for name, row in contest.items()
        ],
    )
    timed = {name: row["seconds"] for name, row in contest.items() if row["seconds"]["default"] > TOO_SHORT}
    others = "grid", "SPDL", "nodes", "Grain"
    for flag in OURS[:2]:
        for tools in (*([tool] for tool in rivals), others[1:], others):
            rows = (seconds for seconds in timed.values() if any(seconds[tool] for tool in tools))
            ratios = [s[flag] / min(filter(None, map(s.get, tools))) for s in rows]
            mean = statistics.geometric_mean(ratios)
            print(f"{flag} over {'/'.join(tools)}: {mean:.2f}, at most {max(ratios):.2f}")
        tuning = [row["tuning"][flag] for row in contest.values()]
        print(f"tuning: median {statistics.median(tuning):.1f} s, at most {max(tuning):.0f} s")
    print(f"checks: median {statistics.median(row['checks'] for row in contest.values()):.1f} s\n")
    draw(timed, ["--wrap", "grid", "SPDL", "nodes", "Grain", "loadtune", "default"])


def report(saved):
    report_the_contest(saved["contest"])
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


def draw(timed, tools):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1, label="loadertune")
    for tool, marker in zip(tools, "*osv^+x", strict=True):
        points = [(s[tool] / s["loadertune"], row) for row, s in enumerate(timed.values()) if s[tool]]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=tool, alpha=0.75)
    axes.set(xscale="log", xlabel="whole-run time over loadertune's (right of the line is slower)")
    axes.set_xticks([0.2, 0.5, 1, 2, 5, 10, 20], ["0.2×", "0.5×", "1×", "2×", "5×", "10×", "20×"])
    axes.set_yticks(range(len(timed)), list(timed))
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.2)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
