"""Holds all our uses of private names in torch and the standard library.

Other modules call these functions as `internals.NAME`, which marks each place that depends on such a name.
tests/trial/test_internals.py fails when one moves.
"""

import argparse
import sys

import torch

from loadertune.trial.child_processes import (
    CallWhenUnpickled,
    StartTimes,
    call_first_in_spawned_children,
    call_in_spawned_children,
    forget_forkserver,
    is_importing_the_main_module,
    keep_temporary_files_in,
    share_by_file_system,
    shares_by_file_system,
    spawn_by_default,
    stop_calling_in_spawned_children,
    stop_forkserver,
    timing_starts,
)
from loadertune.trial.internals.iterators import (
    SlowExitCounter,
    disown_inherited_workers,
    drained,
    hook_iterators,
    is_plain,
    kept_iterators,
    kill_workers,
    live_iterator,
    shut_down,
    start_no_workers,
    time_shutdowns,
    using_only,
    worker_pids,
)
from loadertune.trial.internals.loaders import (
    Loader,
    as_plain,
    holds_iterator,
    index_sampler,
    index_sampler_name,
    is_end_of_construction,
    is_loader,
    reconfigure,
    reconfigured,
    settings_of,
    with_sampler,
    without_iterator,
)
from loadertune.trial.internals.takeover import (
    Takeovers,
    holds_workers,
    is_exhausted,
    starts_iterators,
    stop_persistent_workers,
)
from loadertune.trial.internals.workers import (
    around_map_fetches,
    fake_worker_info,
    fetch_one,
    fetch_uncollated,
    stream_being_collated,
)

__all__ = [
    "CallWhenUnpickled",
    "Loader",
    "SlowExitCounter",
    "StartTimes",
    "Takeovers",
    "actions_of",
    "around_map_fetches",
    "as_plain",
    "call_first_in_spawned_children",
    "call_in_spawned_children",
    "disown_inherited_workers",
    "drained",
    "fake_worker_info",
    "fetch_one",
    "fetch_uncollated",
    "forget_forkserver",
    "free_pinned_memory",
    "graphs_compiled",
    "holds_iterator",
    "holds_workers",
    "hook_iterators",
    "index_sampler",
    "index_sampler_name",
    "is_end_of_construction",
    "is_exhausted",
    "is_importing_the_main_module",
    "is_loader",
    "is_plain",
    "keep_temporary_files_in",
    "kept_iterators",
    "kill_workers",
    "live_iterator",
    "reconfigure",
    "reconfigured",
    "settings_of",
    "share_by_file_system",
    "shares_by_file_system",
    "shut_down",
    "spawn_by_default",
    "start_no_workers",
    "starts_iterators",
    "stop_calling_in_spawned_children",
    "stop_forkserver",
    "stop_persistent_workers",
    "stream_being_collated",
    "time_shutdowns",
    "timing_starts",
    "using_only",
    "version_of",
    "with_sampler",
    "without_iterator",
    "worker_pids",
]


def free_pinned_memory() -> None:
    """Empties torch's cache of pinned memory. Only builds for CUDA can, from torch 2.5."""
    empty_cache = getattr(torch._C, "_host_emptyCache", None)
    if empty_cache:
        empty_cache()


def graphs_compiled() -> int:
    """Returns a number that grows whenever `torch.compile` compiles. It does not import the compiler."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))


def version_of(tensor: torch.Tensor) -> int:
    """Returns a number that grows with each change in place. It is always 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def actions_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """Returns the arguments that have been added to a parser."""
    return parser._actions
