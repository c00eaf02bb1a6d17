"""Durations, sizes and names, read from people and written for them."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction

from loadertune.errors import LoadertuneError

_SECONDS = {"": 1.0, "us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_BYTES = {"b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b", "ib")
}
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*([a-z]*)\s*")


def _parse(value: str | float, units: dict[str, float] | dict[str, int], complaint: str) -> float:
    number = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        number = value
    elif (match := _QUANTITY.fullmatch(str(value).lower())) and match[2] in units:
        number = float(match[1]) * units[match[2]]
    if not 0 <= number < math.inf:
        raise LoadertuneError(complaint)
    return number


def parse_duration(value: str | float, option: str, otherwise: str = "") -> float:
    """Seconds. A bare number is seconds already."""
    complaint = f"{option} needs a duration such as 50ms, 30s or 2min{otherwise}, not {value!r}."
    return _parse(value, _SECONDS, complaint)


def parse_size(value: str | int, option: str) -> int:
    """Bytes. As in Docker and SLURM, a GB is 1024 MB."""
    complaint = f"{option} needs a size with a unit, such as 512MB or 8GB, not {value!r}."
    return int(_parse(value, _BYTES, complaint))


def format_number(number: float) -> str:
    """Two digits, which is all that the noise supports."""
    return f"{number:,.0f}" if number >= 9.95 else f"{number:.1f}"


def format_seconds(seconds: float) -> str:
    if seconds >= 7200:
        return f"{format_number(seconds / 3600)} h"
    if seconds >= 300:
        return f"{format_number(seconds / 60)} min"
    if seconds >= 0.9995:
        return f"{format_number(seconds)} s"
    return f"{format_number(seconds * 1000)} ms"


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1024**4), ("GB", 1024**3), ("MB", 1024**2), ("KB", 1024)):
        if size >= scale:
            return f"{format_number(size / scale)} {unit}"
    return f"{size:.0f} bytes"


def format_size_option(size: int) -> str:
    """Returns a size to type after an option, such as `1.3GB`. `parse_size` reads it as at least `size`."""
    for unit in ("TB", "GB", "MB", "KB"):
        scale = _BYTES[unit.lower()]
        if size < scale:
            continue
        tenths = math.ceil(Fraction(10 * size, scale))
        if tenths < 100:
            return f"{tenths / 10:.1f}{unit}"
        return f"{math.ceil(Fraction(size, scale))}{unit}"
    return f"{size}B"


def counted(number: int, noun: str) -> str:
    """`counted(2, "batch")` is "2 batches"."""
    ending = "" if number == 1 else "es" if noun.endswith(("tch", "s")) else "s"
    return f"{number:,} {noun}{ending}"


def quoted(names: Sequence[str]) -> str:
    return listed([f"`{name}`" for name in names], most=3)


def listed(items: Sequence[str], most: int = 99) -> str:
    """`a, b and c`, or `a, b and 3 more`."""
    shown = [*items[:most], f"{len(items) - most:,} more"] if len(items) > most else items
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def printable(text: str) -> str:
    """Control characters are spelled out, so that a name cannot move the cursor or recolour the screen."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
