"""The shared memory that speed-ups need."""

from saved_speed_ups import LARGE, saved_with

from loadertune.checks.judging import memory
from loadertune.results import Settings, Traits


def test_a_cache_and_a_pool_count_against_shared_memory():
    facts = {"samples": 1000, "batches": 100, "cache_bytes": 1 << 30, "traits": Traits(cached_bytes=1 << 30)}
    workload = saved_with(Settings(), **facts, **LARGE).workload

    def shared(*remedies):
        return memory.footprint(Settings(4, "fork", remedies=remedies), workload, [], "linux").shared_memory

    assert shared("sample-cache") - shared() == 1 << 30
    assert shared("reused-buffers") == 4 * 4 * 1.25 * (80 << 20)
