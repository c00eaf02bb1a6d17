"""Results that were recorded on real machines, and variations of them."""

from dataclasses import replace
from pathlib import Path

from helpers import FIXTURES

from loadertune.report import files
from loadertune.report.comparison import compare
from loadertune.results import Finding

LINUX = files.load(FIXTURES / "result-1.json")
MAC = files.load(FIXTURES / "result-1-like-macos.json")
# This text would act as markup in HTML, rich, a Markdown table, matplotlib and a terminal.
NASTY = "<img src=x onerror=alert(1)>[red]|$x^$\x1b[2J"


def recommending(result, settings, **changes):
    """Returns a copy of the result that recommends these settings, with any other fields changed."""
    recommendation = replace(result.recommendation, settings=settings)
    return replace(result, recommendation=recommendation, **changes)


def compared(**results):
    """Returns what `loadertune compare` makes of these results, each named by its keyword."""
    named_results = [(Path(f"{name}.json"), result) for name, result in results.items()]
    return compare(named_results)


def nasty():
    """Returns a result whose target, torch version and finding hold markup that a report must escape."""
    workload = replace(MAC.workload, target=NASTY)
    machine = replace(MAC.machine, torch=NASTY)
    finding = Finding(NASTY, NASTY, "problem", NASTY)
    return replace(MAC, workload=workload, machine=machine, findings=(finding,))
