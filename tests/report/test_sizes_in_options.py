"""A size that we tell the user to type must be accepted, and must be enough."""

import re
from dataclasses import replace

import pytest
from helpers import FIXTURES, workload_with
from hypothesis import example, given
from hypothesis import strategies as st

from loadertune.checks.judging import memory
from loadertune.options import parse_options
from loadertune.remedies import REMEDIES
from loadertune.remedies.flags import Room
from loadertune.report import files
from loadertune.results import BatchShape, Node, Settings
from loadertune.units import format_size_option, parse_size

MB = 1 << 20
# Every unit is as likely as every other, so that sizes near each boundary are drawn.
SIZES = st.integers(0, 5).flatmap(lambda power: st.integers(1, 1100 * 1024**power))
MACHINE = replace(files.load(FIXTURES / "result-1.json").machine, memory_free=1 << 60, like=None)


@given(SIZES.filter(lambda size: size < 1 << 53))
@example(1010 * MB)
@example(1024 * MB - 1)
@example(10 * MB - 1)
def test_a_size_reads_back_as_at_least_itself_and_little_more(size):
    read_back = parse_size(format_size_option(size), "--cache")
    assert size <= read_back <= 1.1 * size


@pytest.mark.parametrize(
    ("size", "text"), [(1010 * MB, "1010MB"), (MB, "1.0MB"), (MB + 1, "1.1MB"), (1270 * MB, "1.3GB")]
)
def test_a_size_is_rounded_up_and_has_no_comma(size, text):
    assert format_size_option(size) == text


@given(samples=st.integers(1, 10**6), sample_bytes=st.integers(1, 10 * MB))
@example(samples=777, sample_bytes=MB)
def test_the_cache_that_a_hint_names_holds_every_sample(samples, sample_bytes):
    cache = REMEDIES["sample-cache"]
    workload = workload_with(samples=samples, traits={"cached_bytes": sample_bytes})
    supposed = workload.but(**cache.flag.facts_if_given(Room(1 << 60)))
    flag, size = cache.flag.as_typed(supposed, cache.wanted_bytes(supposed)).split()
    options = parse_options("a:b", **{flag.removeprefix("--"): size})
    assert cache.warm_share(workload.but(cache_bytes=options.cache)) == 1


def limit_on(workload, **machine):
    """Return the finding for the limit that 16 workers exceed on a machine with these fields, or None."""
    node = Node("", (0,), replace(MACHINE, **machine))
    return memory.exceeded(Settings(16, "fork"), workload, node, None, [])


@given(st.integers(4 * MB, 4096 * MB))
@example(1024 * MB)
def test_the_shared_memory_that_a_fix_names_lifts_the_limit(batch_bytes):
    workload = workload_with(batches=100, batch=BatchShape(batch_bytes, batch_bytes, 1))
    sizes = re.findall(r"size=(\w+)", limit_on(workload, shared_memory_free=64 * MB).fix)
    assert len(sizes) == 2
    for size in sizes:
        assert limit_on(workload, shared_memory_free=parse_size(size, "--shm-size")) is None


@pytest.mark.parametrize("tensors", [60, 5000])
def test_the_open_files_that_a_fix_names_lift_the_limit(tensors):
    workload = workload_with(batches=100, batch=BatchShape(MB, MB, tensors))
    machine = {"platform": "linux", "shared_memory_free": None}
    fix = limit_on(workload, descriptor_limit=256, **machine).fix
    suggested_limit = int(fix.removeprefix("ulimit -n "))
    assert limit_on(workload, descriptor_limit=suggested_limit, **machine) is None
