"""A validation loader is left untuned only if all that it costs is negligible beside training."""

from types import SimpleNamespace

import pytest

from loadertune.script.inside.observations import Observations


@pytest.mark.parametrize(("is_persistent", "matters"), [(False, True), (True, False)])
def test_restarting_workers_count_although_no_batch_was_waited_for(is_persistent, matters):
    no_wait = [SimpleNamespace(waited=0.0)]
    loader = SimpleNamespace(num_workers=8, persistent_workers=is_persistent)
    validation = SimpleNamespace(loader=lambda: loader, length=10)
    training = SimpleNamespace(step=SimpleNamespace(seconds=0.02), passes=5, batches=80)
    seen = SimpleNamespace(step_gaps=no_wait)
    assert Observations._may_matter(seen, validation, no_wait, 5, None, training) == matters
