"""Tests that a validation loader is left untuned only if all that it costs is negligible beside training."""

from types import SimpleNamespace

import pytest

from loadertune.script.inside.observations import Observations
from loadertune.trial import internals


def may_matter(is_persistent):
    """Return True if a validation loader with 8 workers, which never kept the script waiting, is tuned."""
    no_wait = [SimpleNamespace(waited=0.0)]
    loader = SimpleNamespace(num_workers=8, persistent_workers=is_persistent)
    validation = SimpleNamespace(loader=lambda: loader, length=10)
    training = SimpleNamespace(step=SimpleNamespace(seconds=0.02), passes=5, batches=80)
    observed = SimpleNamespace(first_epoch_timings=no_wait)
    return Observations._may_matter(observed, validation, no_wait, passes=5, batches=None, training=training)


@pytest.mark.parametrize(("is_persistent", "matters"), [(False, True), (True, False)])
def test_restarting_workers_count_although_no_batch_was_waited_for(is_persistent, matters, monkeypatch):
    monkeypatch.setattr(internals, "shares_by_file_system", lambda: False)
    assert may_matter(is_persistent) == matters


def test_any_workers_count_where_they_take_a_macs_few_open_files(monkeypatch):
    monkeypatch.setattr(internals, "shares_by_file_system", lambda: True)
    assert may_matter(is_persistent=True)
