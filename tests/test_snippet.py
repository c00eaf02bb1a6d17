import ast
import warnings

import pytest
import torch
from helpers import linux_only, run_pasted
from hypothesis import given, settings
from hypothesis import strategies as some

from loadertune.host.threads import thread_controls
from loadertune.model.remedies import usable
from loadertune.model.settings import CONTEXTS, Settings
from loadertune.model.snippet import snippet_for
from loadertune.model.workload import Workload

PLAIN = Workload("a:b", 1, 1)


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
    exec(snippet_for(chosen, Workload("a:b", 1, 1, own_timeout=True)), pasted)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader = torch.utils.data.DataLoader([1], **{"timeout": 5, **pasted["loader_kwargs"]})
    assert loader.num_workers == chosen.num_workers
    assert ("multiprocessing_context" in pasted["loader_kwargs"]) == bool(chosen.num_workers)


def test_the_comment_asks_for_a_main_guard_only_where_one_is_needed():
    assert "__main__" in snippet_for(Settings(2, "spawn"), PLAIN)
    assert "__main__" not in snippet_for(Settings(2, "fork"), PLAIN)


def test_the_comment_names_the_worker_options_that_must_go():
    theirs = Workload("a:b", 1, 1, own_settings=Settings(8, "fork", True))
    assert all(name in snippet_for(Settings(), theirs) for name in ("persistent_workers", "prefetch_factor"))


def test_unsafe_combinations_are_left_out():
    assert usable("by-value", Settings(2, "fork"), PLAIN, "linux")
    assert not usable("by-value", Settings(2, "forkserver"), PLAIN, "linux")
    assert not usable("by-value", Settings(2, "fork", pin_memory=True), PLAIN, "linux")
    assert not usable("by-value", Settings(2, "fork"), Workload("a:b", 1, 1, has_worker_init=True), "linux")
    assert not usable("preload", Settings(2, "forkserver"), PLAIN, "darwin")


def test_a_name_cannot_carry_code_into_the_snippet():
    with pytest.raises(ValueError, match="module:name"):
        Workload("a:b", 1, 1, worker_init="os:system; evil()")


@linux_only
def test_remedies_compose_run_under_spawn_and_call_the_users_function(tmp_path):
    workload = Workload("a:b", 1, 1, worker_init="hazards:reseed", thread_controls=thread_controls())
    snippet = snippet_for(
        Settings(2, "spawn", remedies=("by-value", "one-thread", "private-descriptors")), workload
    )
    assert "loadertune" not in snippet
    assert sum(isinstance(node, ast.FunctionDef) for node in ast.parse(snippet).body) == 2
    body = "import hazards\nloader = torch.utils.data.DataLoader(hazards.OwnRng(), 32, **loader_kwargs)\n"
    body += "print(len({x for _, batch in loader for x in batch.tolist()}))"
    assert run_pasted(snippet, body, tmp_path) == "512"


@linux_only
def test_sending_by_value_keeps_type_strides_and_aliasing(tmp_path):
    body = """\
base = torch.arange(12.0).reshape(3, 4)
sent = [base, base.t(), base[1], base.bfloat16(), base > 3, torch.empty(0), torch.ones(50_000)]
sent.append(base.to_sparse())
(got,) = torch.utils.data.DataLoader([sent], batch_size=None, **loader_kwargs)
assert all(a.dtype == b.dtype and a.to_dense().equal(b.to_dense()) for a, b in zip(sent, got))
got[0][1, 0] = -1
print(got[1].stride(), got[2][0].item(), got[0].is_shared(), got[6].is_shared())"""
    snippet = snippet_for(Settings(1, "fork", remedies=("by-value",)), PLAIN)
    assert run_pasted(snippet, body, tmp_path) == "(1, 4) -1.0 False True"
