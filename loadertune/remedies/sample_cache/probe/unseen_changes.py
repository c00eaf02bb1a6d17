"""Finds out whether the printed cache could fail to notice that a cached sample has gone out of date."""

import functools
import inspect
import sys
from typing import Any

from loadertune.analysis.effects import effects_of, lasting_changes
from loadertune.remedies.caching.printed_files import FILE_WATCHER
from loadertune.remedies.caching.printed_state import StateHasher, UnknownState
from loadertune.remedies.printed_guard import is_project_module
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.probe import native_reads
from loadertune.trial.inspecting.sample_state import SampleState
from loadertune.trial.inspecting.variables import variables_of_function
from loadertune.trial.inspecting.watched_reads import WatchedReads

_NETWORK_CALLS = {"recv", "recv_into", "send", "sendall"}
# These open a file in native code that the cache does not patch. A rare branch may hold one.
_NATIVE_READERS = {
    "VideoCapture",
    "VideoReader",
    "imreadmulti",
    "memory_map",
    "read_feather",
    "read_parquet",
    "read_table",
    "safe_open",
}
# The cache detects the files that these packages read. Only Linux can show that for any other.
_DETECTED_PACKAGES = {"PIL", "cv2", "h5py", "numpy", "torch", "torchvision"}
_OBSERVED_SAMPLES = 4


def why_changes_would_be_missed(cached: Cached, watched: WatchedReads, collate_fn: Any) -> str | None:
    """Returns the reason that the cache could serve a stale sample, or None if none was found.

    `watched` has read the dataset without those steps of its transform that run every time.
    """
    source = cached._source()
    hasher = StateHasher({})
    try:
        hasher.digest_of(source)
    except UnknownState as error:
        return f"the dataset uses {error}, so a change to its data could not be seen"

    state = SampleState(source)
    # A worker looks at its long containers only once, so nothing that runs in it may edit them.
    with_collate = SampleState(source, collate_fn)
    methods = {function for name, function in state.methods if name != "__init__"}
    for function in with_collate.users_functions:
        for change in lasting_changes(function, is_a_method=function in methods):
            if change.name in state.names or change.name in state.variables:
                return f"the dataset changes `{change.name}` as it reads"

    if watched.native_calls & _NETWORK_CALLS:
        return "samples come over a network, where a change could not be seen"
    for key in watched.keys[:_OBSERVED_SAMPLES]:
        with FILE_WATCHER.watching() as files:
            cached._read(key)
        if files.opaque_event:
            return f"reading a sample calls `{files.opaque_event}`, behind which a change could not be seen"

    reader = _native_reader(cached, watched.keys, state, hasher.paths)
    if reader is not None:
        return f"`{reader}` may read files in native code, where a change to them could not be seen"
    return None


def _native_reader(cached: Cached, keys: list[Any], state: SampleState, held_paths: list[Any]) -> str | None:
    """Returns the name of a function or a package that may read files undetected by the cache, or None.

    The cache would not notice a change to such a file. `held_paths` are the files that the dataset keeps
    open, which the cache's key covers already.
    """
    own_names = {function.__name__ for function in state.users_functions}
    for function in state.users_functions:
        readers = (effects_of(function).words & _NATIVE_READERS) - own_names
        if readers:
            return min(readers)

    if not native_reads.can_be_observed():
        unknown_packages = _packages_used_by(state) - _DETECTED_PACKAGES
        return min(unknown_packages, default=None)
    for key in keys[:_OBSERVED_SAMPLES]:
        read = functools.partial(cached._read, key)
        reader = native_reads.undetected_read(read, held_paths)
        if reader is not None:
            return reader
    return None


def _packages_used_by(state: SampleState) -> set[str]:
    """Returns the installed packages whose objects the dataset holds, or its code refers to."""
    values = list(state.objects)
    for function in state.users_functions:
        for variable in variables_of_function(function):
            values.append(variable.value())
        for read in effects_of(function).reads:
            if read.scope == "import":
                values.append(sys.modules.get(read.name))
    packages = set()
    for value in values:
        module = inspect.getmodule(value) or inspect.getmodule(type(value))
        if module is not None and not is_project_module(module.__name__):
            packages.add(module.__name__.partition(".")[0])
    return packages - sys.stdlib_module_names
