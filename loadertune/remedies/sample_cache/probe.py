"""Finds out whether samples may be kept: whole, or else as they are before a random `transform`.

A cache is right only if a key always gives the same sample. A few reads cannot show that, as randomness may
be rare, so the probe also looks at what the dataset's code names. The cache must also be able to see
every later change, to the dataset and to its files. Last, the probe reads through the printed wrapper, which
both confirms the verdict and measures the size of a sample and the time of a hit.
"""

import functools
import inspect
import re
import sys
import textwrap
import time
import timeit
from typing import Any

import numpy as np
import torch

from loadertune.analysis.effects import effects_of, lasting_changes
from loadertune.remedies.printed_guard import is_yours
from loadertune.remedies.sample_cache import CacheTraits, native_reads
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_files import FILE_WATCHER
from loadertune.remedies.sample_cache.printed_reads import CachedReads, replace_transform
from loadertune.remedies.sample_cache.printed_state import LongDigest, StateHasher, UnknownState
from loadertune.trial import seeds
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState, is_shared, methods_of
from loadertune.trial.inspecting.traits import Inspection
from loadertune.trial.inspecting.variables import variables_of_function
from loadertune.trial.inspecting.watched_reads import WatchedReads, read_hashes
from loadertune.trial.reading import fields
from loadertune.trial.tracebacks import headline

# These names mean randomness wherever they are used.
_RANDOM = re.compile(
    r"rand.*|.*_rng|secrets|urandom|uuid4|bernoulli_?|multinomial|dropout.*|(normal|uniform|exponential)_"
)
# These are random in pandas, scipy, scikit-learn or torch. They count only where the user's code names them.
_RANDOM_IN_LIBRARIES = re.compile(
    r"Rand.*|r?sample|rvs|choices?|shuffle|permutation|normal|uniform|poisson|gauss"
)
# A library's transform does its work in methods with these names.
_TRANSFORM_METHODS = {"__call__", "forward", "get_params", "_get_params", "make_params"}
_DEPENDS_ON_THE_EPOCH = re.compile(r".*epoch.*|get_worker_info", re.IGNORECASE)
_NATIVE_RANDOM_CALLS = {"urandom", "getrandom", "getrandbits", "random"}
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
# The cache hears of the files that these packages read. Only Linux can show that for any other.
_HEARD_PACKAGES = {"PIL", "cv2", "h5py", "numpy", "torch", "torchvision"}
_OBSERVED_SAMPLES = 4
_SPARE_MEGABYTES = 8


def probe(inspection: Inspection) -> CacheTraits:
    if inspection.built.workload.ranks > 1:
        return CacheTraits(against_cache="each rank would fill one of its own, from a share that changes")
    if inspection.why_samples_change:
        return CacheTraits(against_cache=inspection.why_samples_change)
    if inspection.why_unsearched:
        return CacheTraits(against_cache=inspection.why_unsearched)

    watched = inspection.watched
    reason = _why_samples_vary(watched)
    if reason is None:
        return _try_wrapper(Cached, inspection, watched)

    # The randomness may all be in `transform`, so look again at a copy that has none.
    try:
        untransformed, transform = replace_transform(watched.dataset, lambda sample: sample)
        watched_without_it = WatchedReads(untransformed, watched.keys)
        reason_without_it = _why_samples_vary(watched_without_it, transform)
    except Exception:
        return CacheTraits(against_cache=reason)  # Most datasets have no `transform`.
    if reason_without_it is not None:
        return CacheTraits(against_cache=reason_without_it)
    return _try_wrapper(CachedReads, inspection, watched_without_it)


def _why_samples_vary(watched: WatchedReads, transform: Any = None) -> str | None:
    """Returns the reason that a key may give another sample later, leaving `transform` out of account."""
    state = SampleState(watched.dataset, leaving_out=transform)
    global_values = [module.get(name) for (_, name), module in state.globals.items()]
    parts = [*state.objects, *global_values, *watched.enclosed.values()]

    if watched.draws or watched.native_calls & _NATIVE_RANDOM_CALLS or any(map(_holds_a_generator, parts)):
        return "reading a sample draws random numbers"

    users_names: set[str] = set()
    for function in state.users_functions:
        users_names |= effects_of(function).words
    # A function of the user's has been read itself, so its name does not count.
    users_functions = {function.__name__ for function in state.users_functions}
    for name in _random_names(users_names, _names_in_transforms(parts)):
        if name not in users_functions:
            return f"the code that reads a sample uses `{name}`, if only rarely"

    for name in sorted(users_names):
        if _DEPENDS_ON_THE_EPOCH.fullmatch(name):
            return f"samples may depend on `{name}`"
    if watched.advanced:
        return f"samples may depend on `{watched.advanced[0]}`, which changes"
    if any(map(_is_a_shared_value, parts)):
        return "samples may depend on a value in shared memory"
    return None


def _holds_a_generator(part: Any) -> bool:
    """Returns True for a random generator, and for a bound method of one."""
    if attributes.generator_kind(part):
        return True
    return callable(part) and attributes.generator_kind(getattr(part, "__self__", None)) is not None


def _names_in_transforms(parts: list[Any]) -> set[str]:
    """Returns the names that the callable parts use when they are applied, those of libraries included."""
    names: set[str] = set()
    for part in filter(callable, parts):
        for _, method in methods_of(type(part)):
            if method.__name__ in _TRANSFORM_METHODS:
                names |= effects_of(method).words
    return names


def _random_names(users_names: set[str], transforms_names: set[str]) -> list[str]:
    """Returns the names that suggest randomness, with the surest first."""
    names = list(filter(_RANDOM.fullmatch, sorted(users_names)))
    names += filter(_RANDOM.fullmatch, sorted(transforms_names))
    names += filter(_RANDOM_IN_LIBRARIES.fullmatch, sorted(users_names))
    return names


def _is_a_shared_value(part: Any) -> bool:
    """Returns True for a value that training may set for the workers. A shared array is taken to be data."""
    if isinstance(part, np.memmap):
        return False
    if isinstance(part, torch.Tensor) and part.numel() > 1:
        return False
    return is_shared(part)


def _why_changes_would_be_missed(watched: WatchedReads, collate_fn: Any) -> str | None:
    """Returns the reason that the printed cache could not tell when a sample has gone out of date."""
    hasher = StateHasher({})
    try:
        hasher.digest_of(watched.dataset)
    except UnknownState as error:
        return f"the dataset uses {error}, so a change to its data could not be seen"

    state = SampleState(watched.dataset)
    # A worker looks at its long containers only once, so nothing that runs in it may edit them.
    with_collate = SampleState(watched.dataset, collate_fn)
    methods = {function for name, function in state.methods if name != "__init__"}
    for function in with_collate.users_functions:
        for change in lasting_changes(function, is_a_method=function in methods):
            if change.name in state.names or change.name in state.variables:
                return f"the dataset changes `{change.name}` as it reads"

    if watched.native_calls & _NETWORK_CALLS:
        return "samples come over a network, where a change could not be seen"
    for key in watched.keys[:_OBSERVED_SAMPLES]:
        with FILE_WATCHER.watching() as files:
            watched.dataset[key]
        if files.opaque_event:
            return f"reading a sample calls `{files.opaque_event}`, behind which a change could not be seen"

    reader = _native_reader(watched, state, hasher.paths)
    if reader is not None:
        return f"`{reader}` may read files in native code, where a change to them could not be seen"
    return None


def _native_reader(watched: WatchedReads, state: SampleState, held_paths: list[Any]) -> str | None:
    """Returns a function or a package that reads files of which the cache would not hear."""
    own_names = {function.__name__ for function in state.users_functions}
    for function in state.users_functions:
        readers = (effects_of(function).words & _NATIVE_READERS) - own_names
        if readers:
            return min(readers)

    if not native_reads.can_be_observed():
        return min(_packages_used_by(state) - _HEARD_PACKAGES, default=None)
    for key in watched.keys[:_OBSERVED_SAMPLES]:
        read = functools.partial(watched.dataset.__getitem__, key)
        reader = native_reads.unheard_read(read, held_paths)
        if reader is not None:
            return reader
    return None


def _packages_used_by(state: SampleState) -> set[str]:
    """Returns the installed packages whose objects the dataset holds, or its code refers to."""
    values = list(state.objects)
    for function in state.users_functions:
        values += [variable.value() for variable in variables_of_function(function)]
        values += [
            sys.modules.get(read.name) for read in effects_of(function).reads if read.scope == "import"
        ]
    packages = set()
    for value in values:
        module = inspect.getmodule(value) or inspect.getmodule(type(value))
        if module is not None and not is_yours(module.__name__):
            packages.add(module.__name__.partition(".")[0])
    return packages - sys.stdlib_module_names


def _try_wrapper(wrapper: type[Cached], inspection: Inspection, source: WatchedReads) -> CacheTraits:
    """Reads through the printed wrapper. The samples of `source` are what the wrapper keeps."""
    dataset = inspection.watched.dataset
    keys = source.keys
    try:
        sample_bytes = fields.shape_of(source.dataset[keys[0]], whole_storages=False).bytes
        megabytes = _SPARE_MEGABYTES + 2 * len(keys) * sample_bytes // 2**20
        cached = wrapper(dataset, megabytes=megabytes)
        if wrapper is CachedReads and all(cached._read(key) is None for key in keys[:4]):
            return CacheTraits(against_cache="samples are random, and `transform` is not their last step")
        reason = _why_changes_would_be_missed(source, inspection.built.loader.collate_fn)
        if reason is not None:
            return CacheTraits(against_cache=reason)

        # The first pass misses and the second hits. Each must give what the dataset does from the same seed.
        for seed in (3, 4):
            with attributes.generators_rewound(dataset):
                expected = read_hashes(dataset, keys, seed)
            with seeds.seeded(seed):
                cached._keys.seconds = 0.0  # Otherwise it may find that the key is not worth its time.
                samples = cached.__getitems__(keys)
            if list(map(fields.hashes_of, samples)) != expected:
                return CacheTraits(against_cache="a cached sample differed from the dataset's own")
        return _measure(cached, keys)
    except Exception as error:
        return CacheTraits(against_cache=f"keeping a sample raised {textwrap.shorten(headline(error), 100)}")


def _measure(cached: Cached, keys: list[Any]) -> CacheTraits:
    """Times the hits of a cache that has read these samples, and the key that each batch needs."""
    kept_keys = [key for key in keys if cached._store.get(key) is not None]
    if not kept_keys:
        return CacheTraits(against_cache="reading changes the dataset or its files, so no sample stays valid")

    key_seconds = _seconds_for_a_key(cached._source(), cached._keys.long)
    cached._keys.seconds = 0.0
    began = time.perf_counter()
    cached.__getitems__(kept_keys)
    batch_seconds = time.perf_counter() - began
    hit_seconds = max(batch_seconds - key_seconds, 0.0) / len(kept_keys)

    return CacheTraits(
        caches_reads=isinstance(cached, CachedReads),
        cached_bytes=cached._store.used_bytes() // len(kept_keys),
        hit_seconds=hit_seconds,
        key_seconds=key_seconds,
        worker_key_seconds=_seconds_for_a_key(cached._source(), cached._keys.long, in_a_worker=True),
    )


def _seconds_for_a_key(dataset: Any, long: dict[int, LongDigest], in_a_worker: bool = False) -> float:
    def make_key() -> None:
        for digest in long.values():
            digest.checked_in_worker = in_a_worker
        StateHasher(long).digest_of(dataset)

    return min(timeit.repeat(make_key, repeat=2, number=1))
