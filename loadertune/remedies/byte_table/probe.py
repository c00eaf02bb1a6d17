"""Reads a few samples through the printed tables, and times a table against the steps that it replaces."""

import sys
import timeit
from typing import Any

from loadertune.remedies.byte_table import TableTraits
from loadertune.trial.inspecting.timed_reads import timed_reads
from loadertune.trial.inspecting.traits import Inspection

_MOST_TIMED = 4  # This many of the table's uses are timed.


def probe(inspection: Inspection) -> TableTraits:
    """Returns the time that lookup tables save for each sample, which is 0 if they do not apply.

    A table replaces torchvision steps such as ToTensor and Normalize with one lookup for each byte. The
    saving is also 0 if the tables change a sample.
    """
    if "torchvision.transforms" not in sys.modules:
        return TableTraits()
    # The printed code imports Pillow, which only torchvision is sure to bring.
    from loadertune.remedies.byte_table import printed

    uses: list[tuple[list[Any], Any]] = []

    class RecordingTables(printed.ByteTables):
        """Records the steps and the image, each time that a table could replace those steps."""

        def run(self, steps: list[Any], image: Any) -> Any:
            if steps and printed.form_of(image) is not None:
                uses.append((steps, image))
            return super().run(steps, image)

    keys = inspection.watched.keys
    plain = inspection.plain_reads
    wrapped = printed.with_byte_tables(inspection.watched.dataset, RecordingTables())
    timed_reads(wrapped, keys[:1], plain.seed)
    if not uses:
        return TableTraits()

    uses.clear()
    with_tables = timed_reads(wrapped, keys, plain.seed)
    if with_tables.samples != plain.samples and inspection.is_repeatable:
        return TableTraits()

    tables = printed.ByteTables()
    timed = uses[:_MOST_TIMED]
    saved = 0.0
    for steps, image in timed:
        usual_seconds = _seconds_of(printed.run_steps, steps, image)
        table_seconds = _seconds_of(tables.run, steps, image)
        saved += usual_seconds - table_seconds
    saved_in_one_use = saved / len(timed)
    saved_in_a_sample = saved_in_one_use * len(uses) / len(keys)
    return TableTraits(table_saving=max(0.0, saved_in_a_sample))


def _seconds_of(run: Any, steps: list[Any], image: Any) -> float:
    """Returns the best of three timings of `run(steps, image)`."""
    return min(timeit.repeat(lambda: run(steps, image), repeat=3, number=1))
