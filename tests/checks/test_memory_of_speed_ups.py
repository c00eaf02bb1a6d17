"""Tests the prediction of how much memory the speed-ups need."""

import pytest
from saved_speed_ups import LARGE, saved_with

from loadertune.checks.judging import memory
from loadertune.results import Settings, Traits


def footprint(*remedies, **facts):
    """Returns the predicted peak of four forked workers with these remedies, and a cache of 1 GB."""
    traits = Traits(cached_bytes=1 << 30)
    facts |= {"samples": 1000, "batches": 100, "cache_bytes": 1 << 30, "traits": traits}
    workload = saved_with(Settings(), **LARGE).workload.but(**facts)
    return memory.footprint(Settings(4, "fork", remedies=remedies), workload, [], "linux")


@pytest.mark.parametrize(
    ("facts", "size"), [({}, 1 << 30), ({"ranks": 4}, 1 << 28), ({"cache_dir": "/scratch"}, 0)]
)
def test_a_rank_counts_its_share_of_a_cache_in_memory(facts, size):
    with_cache = footprint("sample-cache", **facts)
    without_cache = footprint(**facts)
    assert with_cache.memory - without_cache.memory == size
    assert with_cache.shared_memory == without_cache.shared_memory


def test_a_pool_counts_against_shared_memory():
    assert footprint("reused-buffers").shared_memory == 4 * 4 * 1.25 * (80 << 20)
