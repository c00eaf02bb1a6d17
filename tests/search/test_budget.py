"""The time that a tuning may take, on a clock that the test moves."""

import math

import pytest

from loadertune.search.budget import Budget


class Clock:
    """A clock that shows whatever time the test sets."""

    now = 0.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize(
    ("run", "seconds", "announced"),
    [(100, 60, []), (2000, 100, [(100, "confirm")]), (10**6, 600, [(600, "confirm")])],
)
def test_auto_extends_to_a_twentieth_of_the_run_or_ten_minutes(run, seconds, announced):
    said = []
    budget = Budget(60, Clock(), extends=True, announce=lambda *arguments: said.append(arguments))
    budget.resume()
    budget.limit_by(run)
    budget.make_room(30, "fit")
    budget.make_room(1000, "confirm")
    assert budget.deadline() == seconds
    assert said == announced


def test_a_given_budget_never_extends():
    budget = Budget(20, Clock())
    budget.resume()
    budget.limit_by(10**6)
    budget.raise_ceiling(100)
    budget.make_room(50, "confirm")
    assert budget.deadline() == 20


def test_time_does_not_count_while_it_is_paused():
    clock = Clock()
    budget = Budget(20, clock)
    budget.resume()
    clock.now = 5
    with budget.paused():
        assert budget.deadline() == math.inf
        clock.now = 105
    assert budget.left == 15
    assert budget.deadline() == 120


def test_a_grant_counts_from_now():
    clock = Clock()
    budget = Budget(20, clock)
    budget.resume()
    clock.now = 18
    budget.pause()
    clock.now = 50
    budget.grant(7)
    assert budget.left == 7
    assert budget.deadline() == 57
