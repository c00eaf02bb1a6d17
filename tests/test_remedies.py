"""One suite over every remedy, then what is particular to each."""

import ast
from dataclasses import replace

import pytest
from helpers import ROOT, linux_only, run_pasted, workload_with

from loadertune.model.costs import BatchCost, Costs, Sharing, StartCost
from loadertune.model.workload import SMALL_TENSOR_BYTES
from loadertune.remedies import REMEDIES, usable
from loadertune.results import CONTEXTS, BatchShape, Epoch, Settings, Trial, Usage
from loadertune.snippet import WIDTH, snippet_for

every_remedy = pytest.mark.parametrize("remedy", REMEDIES.values(), ids=REMEDIES)
PLAIN = workload_with(import_seconds=1.0, batch=BatchShape(4096, 4096, 2, 2))


def with_remedy(remedy):
    """In the first start method that it suits."""
    plain = (Settings(2, context) for context in CONTEXTS)
    return next(s for s in plain if usable(remedy.name, s, PLAIN, "linux")).adding(remedy.name)


@every_remedy
def test_its_snippet_stands_alone_and_holds_its_files_code(remedy):
    snippet = snippet_for(with_remedy(remedy), PLAIN)
    source = (ROOT / type(remedy).__module__.replace(".", "/") / "printed.py").read_text(encoding="utf-8")
    assert {line for line in source.splitlines() if "def init_worker" not in line} <= set(
        snippet.splitlines()
    )
    assert ("loadertune" not in snippet, max(map(len, snippet.splitlines())) <= WIDTH) == (True, True)
    assert ast.parse(snippet, feature_version=(3, 10)).body[-1].targets[0].id == "loader_kwargs"


@linux_only
@every_remedy
def test_pasted_it_delivers_the_data_and_calls_the_users_worker_init(remedy, tmp_path):
    own = workload_with(has_worker_init=True, worker_init="hazards:reseed")
    body = """\
import hazards
arguments = {"worker_init_fn": hazards.reseed} | loader_kwargs
batches = list(torch.utils.data.DataLoader(hazards.OwnRng(), 32, **arguments))
print([i for ids, _ in batches for i in ids.tolist()] == list(range(512)))
print(len({x for _, draws in batches for x in draws.tolist()}))"""
    assert run_pasted(snippet_for(with_remedy(remedy), own), body, tmp_path).split() == ["True", "512"]


@every_remedy
def test_it_is_not_offered_where_its_code_cannot_go(remedy):
    settings, needs_init = with_remedy(remedy), any(code.in_worker for code in remedy.code(PLAIN))
    assert not usable(remedy.name, settings, workload_with(trainer_keywords=("num_workers",)), "linux")
    assert usable(remedy.name, settings, workload_with(has_worker_init=True), "linux") != needs_init


@every_remedy
def test_the_cost_model_expects_it_to_save_something_and_to_cost_nothing(remedy):
    costs = Costs(BatchCost(0.1, 0.4), BatchCost(0.1, 0.4), send=0.01, receive=0.01)
    start = StartCost(serial=0.1, parallel=2, parallel_cpu=2, stall=5)

    def seconds(costs, start):
        return (
            costs.cold.cpu,
            costs.send,
            costs.receive,
            start.start_seconds(4, 2),
            start.shutdown_seconds(4, 2),
        )

    before, after = seconds(costs, start), seconds(remedy.costs(costs), remedy.start_cost(start, PLAIN))
    assert after != before or remedy.cures
    assert all(new <= old for new, old in zip(after, before, strict=True))
    assert remedy.sharing(Sharing(), PLAIN).copied_tensors <= PLAIN.batch.shape.tensors


@every_remedy
def test_a_healthy_trial_shows_no_symptom(remedy):
    alone = Trial(Settings(), epochs=(Epoch(0, 0.1, (), 10, 1, 0, True),), usage=Usage(0, 0, 1, 0, 10, 1))
    trial = replace(alone, settings=Settings(2, "fork"), usage=Usage(0, 0, 0.01, 1, 10, 0.5))
    assert not remedy.is_shown_by(replace(trial, batch=PLAIN.batch.shape), alone)


@every_remedy
def test_it_is_in_the_manual(remedy):
    assert f"| `{remedy.name}` |" in (ROOT / "docs" / "method.md").read_text(encoding="utf-8")


def test_unsafe_combinations_are_left_out():
    assert not usable("by-value", Settings(2, "forkserver"), PLAIN, "linux")
    assert not usable("by-value", Settings(2, "fork", pin_memory=True), PLAIN, "linux")
    assert not usable("preload", Settings(2, "forkserver"), PLAIN, "darwin")


@linux_only
def test_sending_by_value_keeps_type_strides_and_aliasing(tmp_path):
    body = f"""\
base, edge = torch.arange(12.0).reshape(3, 4), {SMALL_TENSOR_BYTES // 4}
sent = [base, base.t(), base[1], base.bfloat16(), base > 3, torch.empty(0), base.to_sparse()]
sent += [torch.ones(edge), torch.ones(edge + 1)]
(got,) = torch.utils.data.DataLoader([sent], batch_size=None, **loader_kwargs)
assert all(a.dtype == b.dtype and a.to_dense().equal(b.to_dense()) for a, b in zip(sent, got))
got[0][1, 0] = -1
print(got[1].stride(), got[2][0].item(), got[0].is_shared(), got[-2].is_shared(), got[-1].is_shared())"""
    snippet = snippet_for(Settings(1, "fork", remedies=("by-value",)), PLAIN)
    assert run_pasted(snippet, body, tmp_path) == "(1, 4) -1.0 False False True"


@linux_only
def test_one_thread_holds_blas_to_one_and_names_opencv_only_where_it_is_used(tmp_path):
    settings = Settings(1, "fork", remedies=("one-thread",))
    body = """\
def threads(_):
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
print(*torch.utils.data.DataLoader([0], collate_fn=threads, **loader_kwargs))"""
    assert run_pasted(snippet_for(settings, PLAIN), body, tmp_path) == "{1}"
    assert "cv2.setNumThreads" in snippet_for(settings, workload_with(thread_controls=("cv2",)))


@linux_only
def test_reseeding_reaches_every_kind_of_generator_and_keeps_pairs_in_step(tmp_path):
    body = """\
import field_hazards
loader = torch.utils.data.DataLoader(field_hazards.PairedFlips(), 16, sampler=range(64), **loader_kwargs)
image, mask, *others = map(torch.cat, zip(*loader, *loader))
print(image.equal(mask), *(len(draws.unique()) for draws in (image, *others)))"""
    snippet = snippet_for(Settings(2, "fork", remedies=("reseed",)), workload_with(torch_generators=True))
    assert run_pasted(snippet, body, tmp_path) == "True 128 128 128 128"
