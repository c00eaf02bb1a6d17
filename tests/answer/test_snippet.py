import warnings

import pytest
import torch
from helpers import linux_only, workload_with
from hypothesis import given, settings
from hypothesis import strategies as some

from loadertune.answer.snippet import snippet_for
from loadertune.results import CONTEXTS, Settings

PLAIN = workload_with()


@linux_only
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    some.builds(
        Settings,
        some.integers(0, 3),
        some.sampled_from(CONTEXTS),
        some.booleans(),
        some.booleans(),
        some.integers(1, 8),
    )
)
def test_torch_accepts_every_snippet(chosen):
    pasted = {}
    exec(snippet_for(chosen, workload_with(own_timeout=True)), pasted)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader = torch.utils.data.DataLoader([1], **{"timeout": 5, **pasted["loader_kwargs"]})
    assert loader.num_workers == chosen.num_workers
    assert ("multiprocessing_context" in pasted["loader_kwargs"]) == bool(chosen.num_workers)


def test_the_comment_asks_for_a_main_guard_only_where_one_is_needed():
    assert "__main__" in snippet_for(Settings(2, "spawn"), PLAIN)
    assert "__main__" not in snippet_for(Settings(2, "fork"), PLAIN)


def test_the_comment_names_the_worker_options_that_must_go():
    theirs = workload_with(own_settings=Settings(8, "fork", True))
    assert all(name in snippet_for(Settings(), theirs) for name in ("persistent_workers", "prefetch_factor"))


def test_a_name_cannot_carry_code_into_the_snippet():
    with pytest.raises(ValueError, match="module:name"):
        workload_with(worker_init="os:system; evil()")
