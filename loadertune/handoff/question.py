"""Checks what `loadertune handoff` was given, before anything starts."""

import math
import re

from loadertune.errors import LoadertuneError
from loadertune.handoff.model import Shape
from loadertune.model.options import require_count

_MOST_TENSORS = 100_000


def parse_shape(text: str, dtype: str | None, tensors: int | None) -> Shape:
    parts = re.split(r"\s*[,x×]\s*", text.strip("()[] ,"))
    if not all(part.isdecimal() and int(part) for part in parts):
        raise LoadertuneError(f"--shape needs sizes from 1 up, such as 720,1280,3, not {text!r}.")
    count = 1 if tensors is None else tensors
    require_count("--tensors", count, 1)
    if count > _MOST_TENSORS:
        raise LoadertuneError(f"--tensors takes at most {_MOST_TENSORS:,}, not {count:,}.")
    return Shape(tuple(map(int, parts)), dtype or "float32", count)


def check_pace(producers: int, rate: float | None, budget_seconds: float) -> None:
    require_count("--producers", producers, 1)
    if rate is not None and not 0 < rate < math.inf:
        raise LoadertuneError(f"--rate needs batches a second, above zero, not {rate:g}.")
    if not budget_seconds:
        raise LoadertuneError("--budget must be more than zero, such as 45s.")
