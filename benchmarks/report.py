"""Prints the figures that run.py saved as Markdown tables, and draws docs/benchmark.svg."""

import statistics
from pathlib import Path

PLOT = Path(__file__).parents[1] / "docs" / "benchmark.svg"
# A workload whose default run is no longer than this is left out of the ratios and the plot.
TOO_SHORT_SECONDS = 0.1
# These name loadertune's own entries in the contest: with no flag, and with each of two flags.
OURS = ("loadertune", "--wrap", "--cache")
THREADED_LIBRARIES = ("SPDL", "nodes", "Grain")
PLOT_MARKERS = {
    "--wrap": "*",
    "grid": "o",
    "SPDL": "s",
    "nodes": "v",
    "Grain": "^",
    "loadtune": "+",
    "default": "x",
}


def report(saved):
    """Prints every table from the contents of results.json, and draws the plot."""
    _report_contest(saved["contest"])
    _print_life_size(saved["life_size"])
    _print_memory(saved["memory"])
    _print_projection(saved["projection"])
    _print_repeats(saved["repeats"])
    _print_scale(saved["scale"])


def _print_table(header, rows):
    """Prints a Markdown table, and an empty line after it."""
    rule = ["---"] * len(header)
    for row in (header, rule, *rows):
        cells = " | ".join(str(cell) for cell in row)
        print(f"| {cells} |")
    print()


def _megabytes(byte_count):
    return byte_count // 2**20


def _percent_above(value, reference):
    """Returns how far the value is above the reference, such as "+5%", or "-3%" if it is below."""
    return f"{value / reference - 1:+.0%}"


def _report_contest(contest):
    """Prints the tables and ratios that compare loadertune with its rivals, and draws the plot."""
    rivals = [tool for tool in contest["Remote"]["seconds"] if tool not in OURS]
    for our_entry in OURS:
        _print_our_answers(contest, our_entry)
    _print_rival_times(contest, rivals)

    times_by_workload = {}
    for workload, figures in contest.items():
        if figures["seconds"]["default"] > TOO_SHORT_SECONDS:
            times_by_workload[workload] = figures["seconds"]

    for our_entry in ("loadertune", "--wrap"):
        for rival in rivals:
            _print_ratio(times_by_workload, our_entry, [rival])
        _print_ratio(times_by_workload, our_entry, THREADED_LIBRARIES)
        _print_ratio(times_by_workload, our_entry, ["grid", *THREADED_LIBRARIES])
        tuning_times = [figures["tuning"][our_entry] for figures in contest.values()]
        print(f"tuning: median {statistics.median(tuning_times):.1f} s, at most {max(tuning_times):.0f} s")
    check_times = [figures["checks"] for figures in contest.values()]
    print(f"checks: median {statistics.median(check_times):.1f} s\n")
    _draw(times_by_workload)


def _print_our_answers(contest, our_entry):
    """Prints loadertune's answer for each workload, with its time and memory beside the grid search's."""
    rows = []
    for workload, figures in contest.items():
        if our_entry not in figures["answers"]:
            continue
        tuning_seconds = figures["tuning"][our_entry]
        ours = _time_and_memory(figures, our_entry)
        grid = _time_and_memory(figures, "grid")
        rows.append([workload, figures["answers"][our_entry], f"{tuning_seconds:.0f} s", ours, grid])
    _print_table(["workload", our_entry, "tuning", "ours", "the grid's best"], rows)


def _time_and_memory(figures, contender):
    """Returns a table cell with the contender's run time and peak memory, such as "1.51 s, 229 MB"."""
    seconds = figures["seconds"][contender]
    megabytes = _megabytes(figures["bytes"][contender])
    return f"{seconds:.2f} s, {megabytes:,} MB"


def _print_rival_times(contest, rivals):
    """Prints each rival's run time on each workload, with a dash where the rival has no time."""
    rows = []
    for workload, figures in contest.items():
        row = [workload]
        for rival in rivals:
            seconds = figures["seconds"][rival]
            if seconds:
                row.append(f"{seconds:.2f}")
            else:
                row.append("-")
        rows.append(row)
    _print_table(["workload", *rivals], rows)


def _print_ratio(times_by_workload, our_entry, rivals):
    """Prints loadertune's run time divided by the fastest rival's: the geometric mean, and the worst.

    A workload on which none of these rivals has a time is left out.
    """
    ratios = []
    for times in times_by_workload.values():
        rival_times = [times[rival] for rival in rivals if times[rival]]
        if rival_times:
            ratios.append(times[our_entry] / min(rival_times))
    names = "/".join(rivals)
    print(f"{our_entry} over {names}: {statistics.geometric_mean(ratios):.2f}, at most {max(ratios):.2f}")


def _print_life_size(figures_by_workload):
    """Prints the real time for each batch of the very long jobs, beside the time of the training step."""
    rows = []
    for workload, figures in figures_by_workload.items():
        tuning = figures["tuning"]
        step = figures["step"]
        real = figures["real"]
        times = [f"{tuning:.0f} s", f"{1000 * step:.1f} ms", f"{1000 * real:.1f} ms"]
        rows.append([workload, figures["answer"], figures["needed"], *times, _percent_above(real, step)])
    header = ["workload", "our answer", "workers needed", "tuning", "step", "real batch", "over the step"]
    _print_table(header, rows)


def _print_memory(runs):
    """Prints the projected peak memory of each run beside the real one."""
    rows = []
    for run in runs:
        projected = run["projected"]
        real = run["real"]
        error = _percent_above(projected, real)
        rows.append([run["name"], run["answer"], _megabytes(projected), _megabytes(real), error])
    _print_table(["workload", "our answer", "projected MB", "real MB", "error"], rows)


def _print_projection(figures_by_workload):
    """Prints the projected run time of each workload beside the real one."""
    rows = []
    for workload, figures in figures_by_workload.items():
        projected = figures["projected"]
        real = figures["real"]
        error = _percent_above(projected, real)
        rows.append([workload, figures["answer"], f"{projected:.1f}", f"{real:.1f}", error])
    _print_table(["workload", "our answer", "projected", "real", "error"], rows)


def _print_repeats(tunings):
    """Prints the answer from each of several tunings of one workload, with the answer's run time."""
    rows = []
    for tuning in tunings:
        seconds = tuning["seconds"]
        rows.append([tuning["answer"], f"{seconds:.2f}"])
    _print_table(["answer", "seconds"], rows)


def _print_scale(figures_by_length):
    """Prints the tuning time and the projected memory for each length of the dataset."""
    rows = []
    for length, figures in figures_by_length.items():
        tuning = figures["tuning"]
        rows.append([length, f"{tuning:.0f}", _megabytes(figures["memory"])])
    _print_table(["samples", "tuning", "MB"], rows)


def _draw(times_by_workload):
    """Saves a plot of each contender's run time divided by loadertune's, with one row for each workload."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1, label="loadertune")
    for contender, marker in PLOT_MARKERS.items():
        ratios = []
        rows = []
        for row, times in enumerate(times_by_workload.values()):
            if times[contender]:
                ratios.append(times[contender] / times["loadertune"])
                rows.append(row)
        axes.scatter(ratios, rows, marker=marker, label=contender, alpha=0.75)
    axes.set(xscale="log", xlabel="whole-run time over loadertune's (right of the line is slower)")
    axes.set_xticks([0.2, 0.5, 1, 2, 5, 10, 20], ["0.2×", "0.5×", "1×", "2×", "5×", "10×", "20×"])
    axes.set_yticks(range(len(times_by_workload)), list(times_by_workload))
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.2)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
