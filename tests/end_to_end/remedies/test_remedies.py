"""Every remedy's printed code in real workers, then what is particular to each."""

import pytest
from helpers import linux_only, run_pasted, workload_with
from remedy_examples import KINDS, PLAIN, suiting

from loadertune.answer.snippet import snippet_for
from loadertune.results import Settings
from loadertune.results.workload import SMALL_TENSOR_BYTES


@linux_only
@pytest.mark.parametrize("remedy", [r for r in KINDS if not r.flag], ids=lambda remedy: remedy.name)
@pytest.mark.long
def test_a_pasted_remedy_delivers_the_data_and_calls_the_users_worker_init(remedy, tmp_path):
    snippet = snippet_for(*suiting(remedy, has_worker_init=True, worker_init="hazards:reseed"))
    body = """\
import hazards
arguments = {"worker_init_fn": hazards.reseed} | loader_kwargs
batches = list(torch.utils.data.DataLoader(hazards.OwnRng(), 32, **arguments))
print([i for ids, _ in batches for i in ids.tolist()] == list(range(512)))
print(len({x for _, draws in batches for x in draws.tolist()}))"""
    assert run_pasted(snippet, body, tmp_path).split() == ["True", "512"]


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
