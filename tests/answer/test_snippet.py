"""The keywords in a snippet, and the comment that says how to use them."""

import warnings

import pytest
import torch
from helpers import linux_only, workload_with
from hypothesis import given, settings
from hypothesis import strategies as some
from own_worker_init import result_with

from loadertune import Result
from loadertune.answer.snippet import snippet_for, snippet_for_trials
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
    snippet = snippet_for(Settings(), theirs)
    assert "persistent_workers" in snippet
    assert "prefetch_factor" in snippet


def kwargs_of(snippet):
    """Runs a snippet, and returns its `loader_kwargs`."""
    pasted = {}
    exec(snippet, pasted)
    return pasted["loader_kwargs"]


@pytest.mark.parametrize("pins_now", [False, True])
def test_without_a_device_the_user_can_give_pin_memory_beside_the_answer(pins_now):
    workload = workload_with(own_settings=Settings(), pins_untimed=pins_now)
    result = Result(**vars(result_with(Settings(1, "spawn"), workload)))
    snippet = result.recommendation.snippet
    assert torch.utils.data.DataLoader([1], pin_memory=True, **kwargs_of(snippet)).pin_memory
    assert torch.utils.data.DataLoader([1], pin_memory=True, **result.kwargs).pin_memory
    assert ("Keep your pin_memory" in snippet.replace("\n#", "")) == pins_now


def test_a_trial_is_never_left_the_users_pin_memory():
    snippet = snippet_for_trials(Settings(), workload_with(own_settings=Settings(), pins_untimed=True))
    assert kwargs_of(snippet)["pin_memory"] is False


def test_kept_settings_need_no_change_and_still_define_the_keywords():
    settings = Settings(2, "spawn")
    snippet = snippet_for(settings, workload_with(own_settings=settings))
    assert snippet.startswith("# Nothing needs changing")
    assert "Use as" not in snippet
    assert kwargs_of(snippet)["num_workers"] == 2


def test_a_name_cannot_carry_code_into_the_snippet():
    with pytest.raises(ValueError, match="module:name"):
        workload_with(worker_init="os:system; evil()")
