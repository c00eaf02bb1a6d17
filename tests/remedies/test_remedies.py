"""One suite over every remedy, then what is particular to each."""

import ast
import re
from dataclasses import replace

import pytest
from helpers import ROOT, linux_only, run_pasted, workload_with

from loadertune.answer.set_up import WIDTH
from loadertune.answer.snippet import snippet_for
from loadertune.remedies import REMEDIES, usable
from loadertune.results import CONTEXTS, BatchShape, Epoch, Settings, Traits, Trial, Usage
from loadertune.results.workload import SMALL_TENSOR_BYTES

KINDS = {type(remedy): remedy for remedy in REMEDIES.values()}.values()
every_remedy = pytest.mark.parametrize("remedy", KINDS, ids=lambda remedy: remedy.name)
PLAIN = workload_with(import_seconds=1.0, batch=BatchShape(4096, 4096, 2, 2))
LARGE = PLAIN.but(batch=BatchShape(2 << 20, 2 << 20, 2, 1), epochs=3, batch_size=64, wraps=True)
WORKLOADS = [
    LARGE.but(cache_bytes=1 << 30, traits=traits) for traits in (Traits(), Traits(batch_seconds=1e-4))
]


def suiting(remedy, **facts):
    """Settings with it in the first start method that it suits, and a workload for them."""
    plain = [*(Settings(2, context) for context in CONTEXTS), Settings()]
    settings, workload = next((s, w) for s in plain for w in WORKLOADS if usable(remedy.name, s, w, "linux"))
    return settings.adding(remedy.name), workload.but(**facts)


def needs_init(remedy):
    return any(code.in_worker for code in remedy.code(*suiting(remedy)))


@every_remedy
def test_its_snippet_stands_alone_and_holds_its_files_code(remedy):
    snippet = snippet_for(*suiting(remedy))
    source = (ROOT / type(remedy).__module__.replace(".", "/") / "printed.py").read_text(encoding="utf-8")
    rewritten = re.compile(r"def init_worker|def wrap_dataset|loadertune|(megabytes|threads)=\d")
    assert {line for line in source.splitlines() if not rewritten.search(line)} <= set(snippet.splitlines())
    assert ("loadertune" not in snippet, max(map(len, snippet.splitlines())) <= WIDTH) == (True, True)
    assert ast.parse(snippet, feature_version=(3, 10)).body[-1].targets[0].id == "loader_kwargs"


@linux_only
@pytest.mark.parametrize("remedy", [r for r in KINDS if not r.flag], ids=lambda remedy: remedy.name)
def test_pasted_it_delivers_the_data_and_calls_the_users_worker_init(remedy, tmp_path):
    snippet = snippet_for(*suiting(remedy, has_worker_init=True, worker_init="hazards:reseed"))
    body = """\
import hazards
arguments = {"worker_init_fn": hazards.reseed} | loader_kwargs
batches = list(torch.utils.data.DataLoader(hazards.OwnRng(), 32, **arguments))
print([i for ids, _ in batches for i in ids.tolist()] == list(range(512)))
print(len({x for _, draws in batches for x in draws.tolist()}))"""
    assert run_pasted(snippet, body, tmp_path).split() == ["True", "512"]


@every_remedy
def test_it_is_not_offered_where_its_code_cannot_go(remedy):
    assert not usable(remedy.name, *suiting(remedy, trainer_keywords=("num_workers",)), "linux")
    assert usable(remedy.name, *suiting(remedy, has_worker_init=True), "linux") != needs_init(remedy)
    assert usable(remedy.name, *suiting(remedy, wraps=False, cache_bytes=0), "linux") != bool(remedy.flag)


@every_remedy
def test_a_healthy_trial_shows_no_symptom(remedy):
    alone = Trial(Settings(), epochs=(Epoch(0, 0.1, (), 10, 1, 0, True),), usage=Usage(0, 0, 1, 0, 10, 1))
    trial = replace(alone, settings=Settings(2, "fork"), usage=Usage(0, 0, 0.01, 1, 10, 0.5))
    assert not remedy.is_shown_by(replace(trial, batch=PLAIN.batch), alone)


@every_remedy
def test_it_is_in_the_manual(remedy):
    pages = [(ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("method.md", "speed-ups.md")]
    assert f"| `{re.sub('[0-9]+', 'N', remedy.name)}` |" in "".join(pages)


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
