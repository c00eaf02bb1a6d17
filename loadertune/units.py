"""Parses the durations and sizes that users type, and formats numbers and names for them to read."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction

from loadertune.errors import LoadertuneError

_SECONDS_IN = {"": 1.0, "us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_BYTES_IN = {
    "b": 1,
    **dict.fromkeys(("k", "kb", "kib"), 1024),
    **dict.fromkeys(("m", "mb", "mib"), 1024**2),
    **dict.fromkeys(("g", "gb", "gib"), 1024**3),
    **dict.fromkeys(("t", "tb", "tib"), 1024**4),
}
_SIZE_UNITS = ("TB", "GB", "MB", "KB")

# A duration is written in hours from two hours up, and in minutes from five minutes up.
_SHORTEST_IN_HOURS = 2 * _SECONDS_IN["h"]
_SHORTEST_IN_MINUTES = 5 * _SECONDS_IN["min"]
_ROUNDS_TO_A_SECOND = 0.9995  # In milliseconds, this would be written as 1,000.
_ROUNDS_TO_TEN = 9.95

# These are control characters but for the newline, the marks that reverse text, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER_AND_UNIT = re.compile(r"\s*(?P<number>(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(?P<unit>[a-z]*)\s*")


def _parse_quantity(value: str | float, units: Mapping[str, float], complaint: str) -> float:
    """Return a number as it is, or text such as "50ms" multiplied by the size of its unit.

    Raises LoadertuneError with `complaint` unless the result is finite and not negative.
    """
    if isinstance(value, int | float) and not isinstance(value, bool):
        number = value
    else:
        match = _NUMBER_AND_UNIT.fullmatch(str(value).lower())
        if match is None or match["unit"] not in units:
            raise LoadertuneError(complaint)
        number = float(match["number"]) * units[match["unit"]]
    if not 0 <= number < math.inf:
        raise LoadertuneError(complaint)
    return number


def parse_duration(value: str | float, option: str, otherwise: str = "") -> float:
    """Return a duration such as "50ms" in seconds. A bare number is taken to be seconds.

    An error names `option`, and adds `otherwise` to say what else that option accepts.
    """
    complaint = f"{option} needs a duration such as 50ms, 30s or 2min{otherwise}, not {value!r}."
    return _parse_quantity(value, _SECONDS_IN, complaint)


def parse_size(value: str | int, option: str) -> int:
    """Return a size such as "8GB" in bytes. As in Docker and SLURM, a GB is 1024 MB."""
    complaint = f"{option} needs a size with a unit, such as 512MB or 8GB, not {value!r}."
    return int(_parse_quantity(value, _BYTES_IN, complaint))


def format_number(number: float) -> str:
    """Return a number with one decimal below ten, and none above. Timings are too noisy for more digits."""
    if number >= _ROUNDS_TO_TEN:
        return f"{number:,.0f}"
    return f"{number:.1f}"


def format_seconds(seconds: float) -> str:
    """Return a duration in the unit that suits it, such as "45 ms" or "12 min"."""
    if seconds >= _SHORTEST_IN_HOURS:
        hours = seconds / _SECONDS_IN["h"]
        return f"{format_number(hours)} h"
    if seconds >= _SHORTEST_IN_MINUTES:
        minutes = seconds / _SECONDS_IN["min"]
        return f"{format_number(minutes)} min"
    if seconds >= _ROUNDS_TO_A_SECOND:
        return f"{format_number(seconds)} s"
    milliseconds = seconds * 1000
    return f"{format_number(milliseconds)} ms"


def format_bytes(size: float) -> str:
    """Return a size in the largest unit that it reaches, such as "1.5 GB"."""
    for unit in _SIZE_UNITS:
        unit_bytes = _BYTES_IN[unit.lower()]
        if size >= unit_bytes:
            return f"{format_number(size / unit_bytes)} {unit}"
    return f"{size:.0f} bytes"


def format_size_option(size: int) -> str:
    """Return a size to type after an option, such as `1.3GB`.

    It is rounded up, so that `parse_size` reads it as at least `size`.
    """
    for unit in _SIZE_UNITS:
        in_this_unit = Fraction(size, _BYTES_IN[unit.lower()])
        if in_this_unit < 1:
            continue
        to_one_decimal = math.ceil(in_this_unit * 10) / 10
        if to_one_decimal < 10:
            return f"{to_one_decimal:.1f}{unit}"
        return f"{math.ceil(in_this_unit)}{unit}"
    return f"{size}B"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun in the singular or the plural: `counted(2, "batch")` is "2 batches"."""
    if number == 1:
        ending = ""
    elif noun.endswith(("tch", "s")):
        ending = "es"
    else:
        ending = "s"
    return f"{number:,} {noun}{ending}"


def quoted(names: Sequence[str]) -> str:
    """Return up to three names in backticks as a list for a sentence, with a count of any others."""
    in_backticks = [f"`{name}`" for name in names]
    return listed(in_backticks, most=3)


def listed(items: Sequence[str], most: int = 99) -> str:
    """Return items as a list for a sentence: "a, b and c", or with `most=2`, "a, b and 3 more"."""
    shown = list(items[:most])
    if len(items) > most:
        shown.append(f"{len(items) - most:,} more")
    if not shown:
        return ""
    all_but_the_last = ", ".join(shown[:-1])
    last = shown[-1]
    if all_but_the_last and last:
        return f"{all_but_the_last} and {last}"
    return all_but_the_last or last


def printable(text: str) -> str:
    """Return text with its control characters spelled out, so that it cannot command a terminal."""
    return _CONTROLS.sub(_spelled_out, text)


def _spelled_out(character: re.Match[str]) -> str:
    """Return a matched character as its Python escape sequence."""
    return character[0].encode("unicode_escape").decode()
