"""The memory that speed-ups need."""

import pytest
from saved_speed_ups import LARGE, saved_with

from loadertune.checks.judging import memory
from loadertune.results import Settings, Traits


def footprint(*remedies, **facts):
    traits = Traits(cached_bytes=1 << 30)
    facts |= {"samples": 1000, "batches": 100, "cache_bytes": 1 << 30, "traits": traits}
    workload = saved_with(Settings(), **LARGE).workload.but(**facts)
    return memory.footprint(Settings(4, "fork", remedies=remedies), workload, [], "linux")


@pytest.mark.parametrize(
    ("facts", "size"), [({}, 1 << 30), ({"ranks": 4}, 1 << 28), ({"cache_dir": "/scratch"}, 0)]
)
def test_a_rank_counts_its_share_of_a_cache_in_memory(facts, size):
    assert footprint("sample-cache", **facts).memory - footprint(**facts).memory == size
    assert footprint("sample-cache", **facts).shared_memory == footprint(**facts).shared_memory


def test_a_pool_counts_against_shared_memory():
    assert footprint("reused-buffers").shared_memory == 4 * 4 * 1.25 * (80 << 20)
