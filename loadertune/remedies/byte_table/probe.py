"""Reads a few samples through the printed tables, and times a table against the steps that it replaces."""

import sys
import timeit
from typing import Any

from loadertune.remedies.byte_table import TableTraits
from loadertune.trial.inspecting.timed_reads import timed_reads
from loadertune.trial.inspecting.traits import Inspection

_MOST_TIMED = 4


def probe(inspection: Inspection) -> TableTraits:
    if "torchvision.transforms" not in sys.modules:
        return TableTraits()
    # The printed code imports Pillow, which only torchvision is sure to bring.
    from loadertune.remedies.byte_table import printed

    runs: list[tuple[list[Any], Any]] = []

    class NotingTables(printed.ByteTables):
        def run(self, steps: list[Any], image: Any) -> Any:
            if steps and printed.form_of(image) is not None:
                runs.append((steps, image))
            return super().run(steps, image)

    keys = inspection.watched.keys
    plain = inspection.plain_reads
    wrapped = printed.with_byte_tables(inspection.watched.dataset, NotingTables())
    timed_reads(wrapped, keys[:1], plain.seed)
    if not runs:
        return TableTraits()
    runs.clear()
    if timed_reads(wrapped, keys, plain.seed).samples != plain.samples and inspection.is_repeatable:
        return TableTraits()

    tables = printed.ByteTables()
    timed = runs[:_MOST_TIMED]
    saved = 0.0
    for steps, image in timed:
        saved += _seconds_of(printed.run_steps, steps, image) - _seconds_of(tables.run, steps, image)
    return TableTraits(table_saving=max(0.0, saved / len(timed) * len(runs) / len(keys)))


def _seconds_of(run: Any, steps: list[Any], image: Any) -> float:
    return min(timeit.repeat(lambda: run(steps, image), repeat=3, number=1))
