"""Draws the charts of the HTML page as inline SVG. Only this module needs matplotlib."""

import contextlib
import io
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from loadertune.report import wording
from loadertune.results import Estimate, Result
from loadertune.units import format_bytes, format_seconds, printable

# This colour is replaced by CSS's currentColor, so that one drawing suits light and dark pages.
_INK = "#010203"
_COLOURS = {None: "#8a8f98", "fork": "#2f81d6", "forkserver": "#1a9e77", "spawn": "#e0701a"}
_PART_COLOURS = ("#e0701a", "#2f81d6", "#c2529b")
_WIDTH_INCHES = 5.2
_BAR_ROW_INCHES = 0.48
_BAR_THICKNESS = 0.6  # This is a share of the bar's row.
_LARGEST_ERROR_BAR = 0.9  # This is a share of the value. A log axis cannot show a bar that reaches zero.
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


@contextlib.contextmanager
def _drawing(name: str, height: float, svg: list[str]) -> Iterator[Any]:
    """Yield matplotlib axes to draw on. When the block ends, append the drawing to `svg` as inline SVG.

    `name` seeds the ids in the drawing, so that several drawings can share a page. `height` is in inches.
    """
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": name}), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # matplotlib warns about glyphs that only the browser's fonts have.
        figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
        yield figure.subplots()
        text = io.StringIO()
        no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    svg.append(_for_embedding(text.getvalue()))


def _for_embedding(svg_file: str) -> str:
    """Return an SVG file as an element for a page, without its prolog, group ids, namespaces and styles."""
    element = svg_file[svg_file.index("<svg") :]
    element = element.replace(_INK, "currentColor")
    element = re.sub(r'(?<=<g) id="[^"]*"| xmlns(:xlink)?="[^"]*"', "", element)
    return re.sub(r"<style.*?</style>", "", element, flags=re.DOTALL)


def run_time_by_workers(result: Result, name: str) -> str:
    """Return an SVG chart of the best run time at each worker count, with a curve for each start method."""
    # Times with a simulated training step cannot be compared with times on a script's real steps.
    estimates = [estimate for estimate in result.estimates if estimate.real_steps]
    if not estimates:
        estimates = list(result.estimates)
    counts = sorted({estimate.settings.num_workers for estimate in estimates})
    chosen = [estimate for estimate in estimates if estimate.settings == result.recommendation.settings]
    ruled_out = [estimate for estimate in estimates if not estimate.eligible]

    svg: list[str] = []
    with _drawing(name, 3.4, svg) as axes:
        for context, colour in _COLOURS.items():
            points = _best_at_each_count(estimates, context)
            _draw_curve(axes, points, counts, colour, label=context or "no workers")
        _mark(axes, chosen, counts, marker="o", label="recommended")
        _mark(axes, ruled_out, counts, marker="X", label="ruled out")
        _set_up_run_time_axes(axes, counts)
    return svg[0]


def _best_at_each_count(estimates: list[Estimate], context: str | None) -> list[Estimate]:
    """Return this start method's fastest estimate for each worker count, preferring eligible settings."""
    own = [estimate for estimate in estimates if estimate.settings.multiprocessing_context == context]
    best_last = sorted(own, key=lambda estimate: (estimate.eligible, -estimate.projected_seconds))
    best = {estimate.settings.num_workers: estimate for estimate in best_last}
    return [best[count] for count in sorted(best)]


def _coordinates(estimates: list[Estimate], counts: list[int]) -> tuple[list[int], list[float]]:
    """Return the estimates' x and y values. The worker counts are spaced evenly along the x axis."""
    x = [counts.index(estimate.settings.num_workers) for estimate in estimates]
    y = [estimate.projected_seconds for estimate in estimates]
    return x, y


def _draw_curve(axes: Any, points: list[Estimate], counts: list[int], colour: str, label: str) -> None:
    """Draw a line through these estimates' run times, with error bars of two standard errors."""
    if not points:
        return
    x, y = _coordinates(points, counts)
    errors = []
    for point in points:
        relative_error = min(2 * point.error, _LARGEST_ERROR_BAR)
        errors.append(abs(relative_error * point.projected_seconds))
    axes.errorbar(x, y, errors, color=colour, marker="o", markersize=4, capsize=3, label=label)


def _mark(axes: Any, estimates: list[Estimate], counts: list[int], marker: str, label: str) -> None:
    """Draw a large hollow marker over the point of each of these estimates."""
    if not estimates:
        return
    x, y = _coordinates(estimates, counts)
    axes.scatter(x, y, s=150, c="none", marker=marker, edgecolors=_INK, label=label, zorder=3)


def _set_up_run_time_axes(axes: Any, counts: list[int]) -> None:
    """Label the x axis with the worker counts, make the y axis a log scale of times, and add the legend."""
    axes.set(yscale="log", xlabel="workers", ylabel="whole run", xlim=(-0.5, len(counts) - 0.5))
    axes.set_xticks(range(len(counts)), map(str, counts))
    low, high = axes.get_ylim()
    axes.set_ylim(low / 1.3, high * 1.3)  # This leaves room for the large markers.
    axes.yaxis.set_major_locator(LogLocator(subs=_ticks_in_a_decade(low, high)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_seconds(seconds)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)


def _ticks_in_a_decade(low: float, high: float) -> Any:
    """Return where a log axis has ticks within each power of ten. A wider range gets fewer."""
    if high > 300 * low:
        return (1.0,)
    if high > 3 * low:
        return (1.0, 2.0, 5.0)
    return "all"


def _label_rows(axes: Any, rows: list[tuple[str, Estimate]]) -> None:
    """Write each row's label beside its horizontal bar, with the first row at the top."""
    labels = [textwrap.fill(printable(label), 24, max_lines=3) for label, _ in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.25)


def stacked_parts(rows: list[tuple[str, Estimate]], name: str) -> str:
    """Return an SVG chart with a bar for each run, split into starting workers, loading and shutting down."""
    svg: list[str] = []
    with _drawing(name, 1.0 + _BAR_ROW_INCHES * len(rows), svg) as axes:
        ends = [0.0] * len(rows)
        for number, (part, colour) in enumerate(zip(wording.PARTS, _PART_COLOURS, strict=True)):
            widths = [wording.parts(estimate)[number] for _, estimate in rows]
            bars = axes.barh(range(len(rows)), widths, _BAR_THICKNESS, left=ends, color=colour, label=part)
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
        totals = [format_seconds(estimate.projected_seconds) for _, estimate in rows]
        axes.bar_label(bars, totals, padding=3)
        _label_rows(axes, rows)
        longest = max(*ends, 1e-6)  # An axis cannot have a length of zero.
        axes.set(xlabel="seconds in the whole run", xlim=(0, 1.25 * longest))
        axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return svg[0]


def memory(rows: list[tuple[str, Estimate]], name: str) -> str:
    """Return an SVG chart with a bar for the memory of each run, including that of its workers."""
    sizes = [estimate.memory_bytes or 0 for _, estimate in rows]
    megabytes = [size / 2**20 for size in sizes]
    labels = [format_bytes(size) if size else "-" for size in sizes]
    svg: list[str] = []
    with _drawing(name, 0.7 + _BAR_ROW_INCHES * len(rows), svg) as axes:
        bars = axes.barh(range(len(rows)), megabytes, _BAR_THICKNESS, color=_COLOURS[None])
        axes.bar_label(bars, labels, padding=3)
        _label_rows(axes, rows)
        axes.set_xlabel("MB, workers included")
    return svg[0]
