"""The time that a tuning may take, on a clock that the test moves."""

import pytest

from loadertune.search.budget import Budget


@pytest.mark.parametrize(("run", "seconds"), [(100, 60), (2000, 100), (10**6, 600)])
def test_auto_extends_to_a_twentieth_of_the_run_or_ten_minutes(run, seconds):
    said = []
    budget = Budget(60, True, lambda *arguments: said.append(arguments), clock=lambda: 0.0)
    budget.begin()
    budget.limit_by(run)
    budget.make_room(30, "fit")
    budget.make_room(1000, "confirm")
    assert budget.deadline() == seconds
    assert said == ([(seconds, "confirm")] if seconds > 60 else [])
