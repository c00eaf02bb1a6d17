"""Notices when the user's code calls `hash()` on a text in a worker, and compares the workers' salts."""

import builtins
import sys
from pathlib import PurePath
from typing import Any

from loadertune.analysis.source import is_library, place_of
from loadertune.protocol.probing import Probe, ProbedFetch, ProbedLoader
from loadertune.trial import patches

_PYTHONS_HASH = hash
# A report has the line that called `hash()`, or "", and the hash that this worker gives to a fixed text.
Report = tuple[str, int]


class HashProbe(Probe):
    """Finds a line of the user's whose `hash()` gives another result in each worker."""

    _place = ""

    def after_start(self) -> None:
        """Replaces the built-in `hash()` in this worker, to notice when the user's code hashes a string."""
        patches.replace(builtins, "hash", self._noting_hash, "to see whether a stream hashes a text")

    def _noting_hash(self, value: Any, /) -> int:
        """Runs in place of `hash()`, and records the first line of the user's code that hashes a string."""
        if not self._place and _is_salted(value):
            caller = sys._getframe(1)
            code = caller.f_code
            # A `__hash__` method only serves the sets and dicts of its own process.
            if code.co_name != "__hash__" and not is_library(code.co_filename):
                self._place = place_of(code.co_filename, caller.f_lineno)
        return _PYTHONS_HASH(value)

    def after_fetch(self, fetch: ProbedFetch) -> Report | None:
        """Returns the user's line that hashed a string, or "", and this worker's hash of a fixed string.

        Only the first fetch reports, since the worker has chosen its part of the stream by then. The fixed
        string shows whether the workers' hashes differ.
        """
        if fetch.number > 0:
            return None
        return self._place, _PYTHONS_HASH("a fixed text")

    def after_reading(self, probed: ProbedLoader, reports: list[Report]) -> str:
        """Returns the user's line that hashes a string, or "" if none does or all workers hash alike."""
        salts = {salt for _, salt in reports}
        if len(salts) < 2:
            return ""
        return max(place for place, _ in reports)


def _is_salted(value: Any) -> bool:
    """Returns True for a string, bytes, a path or a tuple with one, whose hash varies by interpreter."""
    if isinstance(value, tuple):
        return any(map(_is_salted, value))
    return isinstance(value, str | bytes | PurePath)
