"""Tests how the limits that will end a stream are read from its paused iterators."""

import itertools
import math

import numpy as np
import pytest

from loadertune.checks.stream_split.probe import limits, slices


def rows_up_to(limit):
    for served, row in enumerate(itertools.count()):
        if served >= limit:
            break
        yield row


def limits_of(stream):
    """Returns the limits that a stream has yet to reach after its first sample."""
    next(stream)
    bounds = limits.bounds_of(stream).values()
    return [bound.limit for bound in bounds if bound.counter < bound.limit]


@pytest.mark.parametrize("limit", [100_000, 1e5, 99_999.5, np.int64(100_000), np.float32(1e5)])
def test_a_limit_may_be_any_kind_of_number(limit):
    assert limits_of(rows_up_to(limit)) == [100_000]


def test_infinity_is_no_limit():
    assert limits_of(rows_up_to(math.inf)) == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [((500,), (1, 500, 1)), ((20, None), (21, None, 1)), ((3, 90, 4), (4, 90, 4))],
)
def test_a_slice_tells_its_position_its_stop_and_its_step(arguments, expected):
    rows = itertools.islice(itertools.count(), *arguments)
    next(rows)
    assert slices.state_of(rows) == expected
