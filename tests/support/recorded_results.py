"""Results that were recorded on real machines, and variations of them."""

from dataclasses import replace
from pathlib import Path

from helpers import FIXTURES

from loadertune.report import files
from loadertune.report.comparison import compare
from loadertune.results import Finding

LINUX, MAC = (files.load(FIXTURES / name) for name in ("result-1.json", "result-1-like-macos.json"))
NASTY = "<img src=x onerror=alert(1)>[red]|$x^$\x1b[2J"


def recommending(result, settings, **changes):
    return replace(result, recommendation=replace(result.recommendation, settings=settings), **changes)


def compared(**results):
    return compare([(Path(f"{name}.json"), result) for name, result in results.items()])


def nasty():
    workload, machine = replace(MAC.workload, target=NASTY), replace(MAC.machine, torch=NASTY)
    return replace(
        MAC, workload=workload, machine=machine, findings=(Finding(NASTY, NASTY, "problem", NASTY),)
    )
