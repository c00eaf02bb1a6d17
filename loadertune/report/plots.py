"""Inline SVG for the HTML page. Only this module needs matplotlib."""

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

_INK = "#010203"  # replaced by currentColor, so that one drawing serves light and dark
_COLOURS = {None: "#8a8f98", "fork": "#2f81d6", "forkserver": "#1a9e77", "spawn": "#e0701a"}
_PART_COLOURS = ("#e0701a", "#2f81d6", "#c2529b")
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
    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": name}), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # glyphs that only the browser's fonts have
        figure = Figure(figsize=(5.2, height), layout="constrained")
        yield figure.subplots()
        text = io.StringIO()
        no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    drawn = text.getvalue()
    drawn = drawn[drawn.index("<svg") :].replace(_INK, "currentColor")
    drawn = re.sub(r'(?<=<g) id="[^"]*"| xmlns(:xlink)?="[^"]*"', "", drawn)
    svg.append(re.sub(r"<style.*?</style>", "", drawn, flags=re.DOTALL))


def run_time_by_workers(result: Result, name: str) -> str:
    """For each start method, the best run at each worker count, with two standard errors."""
    svg: list[str] = []
    # Figures from a stand-in step do not compare with those from a script's own.
    estimates = [estimate for estimate in result.estimates if estimate.real_steps] or list(result.estimates)
    counts = sorted({estimate.settings.num_workers for estimate in estimates})
    with _drawing(name, 3.4, svg) as axes:
        for context, colour in _COLOURS.items():
            own = (e for e in estimates if e.settings.multiprocessing_context == context)
            best_last = sorted(own, key=lambda e: (e.eligible, -e.projected_seconds))
            best = {e.settings.num_workers: e for e in best_last}
            points = [best[count] for count in counts if count in best]
            if points:
                axes.errorbar(
                    [counts.index(e.settings.num_workers) for e in points],
                    [e.projected_seconds for e in points],
                    [abs(min(2 * e.error, 0.9) * e.projected_seconds) for e in points],
                    color=colour,
                    marker="o",
                    markersize=4,
                    capsize=3,
                    label=context or "no workers",
                )
        chosen = [e for e in estimates if e.settings == result.recommendation.settings]
        ruled_out = [e for e in estimates if not e.eligible]
        for label, marker, marked in (("recommended", "o", chosen), ("ruled out", "X", ruled_out)):
            if marked:
                x = [counts.index(e.settings.num_workers) for e in marked]
                y = [e.projected_seconds for e in marked]
                axes.scatter(x, y, 150, "none", marker=marker, edgecolors=_INK, label=label, zorder=3)
        axes.set(yscale="log", xlabel="workers", ylabel="whole run", xlim=(-0.5, len(counts) - 0.5))
        axes.set_xticks(range(len(counts)), map(str, counts))
        low, high = axes.get_ylim()
        axes.set_ylim(low / 1.3, high * 1.3)
        axes.yaxis.set_major_locator(LogLocator(subs=_ticks_in_a_decade(low, high)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_seconds(seconds)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return svg[0]


def _ticks_in_a_decade(low: float, high: float) -> Any:
    """The wider the axis's range, the fewer ticks each power of ten gets."""
    if high > 300 * low:
        return (1.0,)
    if high > 3 * low:
        return (1.0, 2.0, 5.0)
    return "all"


def _label_rows(axes: Any, rows: list[tuple[str, Estimate]]) -> None:
    labels = [textwrap.fill(printable(label), 24, max_lines=3) for label, _ in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.25)


def stacked_parts(rows: list[tuple[str, Estimate]], name: str) -> str:
    svg: list[str] = []
    with _drawing(name, 1.0 + 0.48 * len(rows), svg) as axes:
        left = [0.0] * len(rows)
        for number, (part, colour) in enumerate(zip(wording.PARTS, _PART_COLOURS, strict=True)):
            widths = [wording.parts(estimate)[number] for _, estimate in rows]
            bars = axes.barh(range(len(rows)), widths, 0.6, left, color=colour, label=part)
            left = [a + b for a, b in zip(left, widths, strict=True)]
        axes.bar_label(bars, [format_seconds(estimate.projected_seconds) for _, estimate in rows], padding=3)
        _label_rows(axes, rows)
        axes.set(xlabel="seconds in the whole run", xlim=(0, 1.25 * max(*left, 1e-6)))
        axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return svg[0]


def memory(rows: list[tuple[str, Estimate]], name: str) -> str:
    svg: list[str] = []
    with _drawing(name, 0.7 + 0.48 * len(rows), svg) as axes:
        sizes = [estimate.memory_bytes or 0 for _, estimate in rows]
        bars = axes.barh(range(len(rows)), [size / 2**20 for size in sizes], 0.6, color=_COLOURS[None])
        axes.bar_label(bars, [format_bytes(size) if size else "-" for size in sizes], padding=3)
        _label_rows(axes, rows)
        axes.set_xlabel("MB, workers included")
    return svg[0]
