"""Builds the HTML for a result or a comparison, with its plots.

matplotlib is optional and slow to import, so plots.py is imported only where a plot is drawn.
"""

import importlib.util
import secrets

from loadertune.errors import LoadertuneError
from loadertune.report import layout, markup, wording
from loadertune.report.blocks import Block, Gallery, Paragraph, Plot
from loadertune.report.comparison import Comparison, probe_of
from loadertune.results import CONTEXTS, Estimate, Result

# A bar of a plot: its label, and the estimate that it shows.
Bar = tuple[str, Estimate]


def check_can_draw() -> None:
    """Raise an error that says how to install matplotlib, if it is missing."""
    if not _can_draw():
        raise LoadertuneError(
            "--html draws with matplotlib, which is not installed. Run: pip install matplotlib"
        )


def of_result(result: Result, saved: str | None = None) -> str:
    """Return the HTML page of a result. `saved` is the result file that its suggested commands name."""
    bars = [(wording.label(estimate, result), estimate) for estimate in wording.worth_comparing(result)]
    plots: list[Block] = []
    if bars:
        by_workers = _run_time_by_workers(result, "workers", caption="Run time against workers")
        plots.append(Gallery([by_workers, *_bar_plots(bars)]))
    return markup.render_page(result.workload.target, layout.page(result, saved, plots))


def for_notebook(result: Result) -> str:
    """Return the HTML that a notebook shows for a result, with a plot if matplotlib is installed."""
    plots: list[Block] = []
    if not _can_draw():
        plots.append(Paragraph("For a plot, install matplotlib."))
    elif wording.worth_comparing(result):
        # All cells are one document, in which each plot needs ids of its own.
        plots.append(_run_time_by_workers(result, secrets.token_hex(4)))
    return markup.render_for_notebook(layout.notebook_cell(result, plots))


def of_comparison(comparison: Comparison) -> str:
    """Return the HTML page that compares several results, with a curve for each and shared bar charts."""
    curves: list[Plot] = []
    bars: list[Bar] = []
    for number, (name, result) in enumerate(zip(comparison.names, comparison.results, strict=True)):
        if result.estimates:
            caption = f"{name} ({wording.place(result.machine)})"
            curves.append(_run_time_by_workers(result, f"workers{number}", caption))
        bars += _bars_to_compare(name, result)
    gallery = Gallery([*curves, *_bar_plots(bars)])
    return markup.render_page(comparison.title, layout.comparison_page(comparison, [gallery]))


def _can_draw() -> bool:
    """Return True if matplotlib is installed, without importing it."""
    return importlib.util.find_spec("matplotlib") is not None


def _bars_to_compare(name: str, result: Result) -> list[Bar]:
    """Return the bars for one result: its answer, and one worker with each timed start method."""
    if result.machine.like:
        name += " (emulated)"
    estimates = {"best": result.estimate_of(result.recommendation.settings)}
    for context in CONTEXTS:
        estimates[f"1 {context} worker"] = probe_of(result, context)
    return [(f"{name}: {what}", estimate) for what, estimate in estimates.items() if estimate]


def _run_time_by_workers(result: Result, plot_id: str, caption: str = "") -> Plot:
    """Plot run time against the worker count. `plot_id` must be unique within the page."""
    from loadertune.report import plots

    return Plot(plots.run_time_by_workers(result, plot_id), caption)


def _bar_plots(bars: list[Bar]) -> list[Plot]:
    """Return two bar charts of these estimates: where the time goes, and how much memory they use."""
    from loadertune.report import plots

    if not bars:
        return []
    return [
        Plot(plots.stacked_parts(bars, "parts"), "Where the time goes"),
        Plot(plots.memory(bars, "memory"), "Memory"),
    ]
