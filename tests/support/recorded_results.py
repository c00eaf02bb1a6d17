"""Results that were recorded on real machines, and variations of them."""

from dataclasses import replace
from pathlib import Path

from helpers import FIXTURES

from loadertune.report import files
from loadertune.report.comparison import compare

LINUX, MAC = (files.load(FIXTURES / name) for name in ("result-1.json", "result-1-like-macos.json"))


def recommending(result, settings, **changes):
    return replace(result, recommendation=replace(result.recommendation, settings=settings), **changes)


def compared(**results):
    return compare([(Path(f"{name}.json"), result) for name, result in results.items()])
