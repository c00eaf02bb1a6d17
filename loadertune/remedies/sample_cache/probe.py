"""Finds out whether samples may be kept: whole, or else as they are before a random `transform`.

A cache is right only if a key always gives the same sample. A few reads cannot show that, as randomness may
be rare, so the probe also looks at what the dataset's code names. It then reads through the printed wrapper,
which both confirms the verdict and measures the size of a sample and the time of a hit.
"""

import re
import textwrap
import time
from typing import Any

import numpy as np
import torch

from loadertune.analysis.effects import effects_of
from loadertune.remedies.sample_cache import CacheTraits
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_reads import CachedReads, replace_transform
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState, is_shared, methods_of
from loadertune.trial.inspecting.traits import Inspection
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
        return _try_wrapper(Cached, watched, watched.dataset)

    # The randomness may all be in `transform`, so look again at a copy that has none.
    try:
        untransformed, transform = replace_transform(watched.dataset, lambda sample: sample)
        reason_without_it = _why_samples_vary(WatchedReads(untransformed, watched.keys), transform)
    except Exception:
        return CacheTraits(against_cache=reason)  # Most datasets have no `transform`.
    if reason_without_it is not None:
        return CacheTraits(against_cache=reason_without_it)
    return _try_wrapper(CachedReads, watched, untransformed)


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


def _try_wrapper(wrapper: type[Cached], watched: WatchedReads, source: Any) -> CacheTraits:
    """Reads through the printed wrapper. `source` is a dataset whose samples are what the wrapper keeps."""
    dataset = watched.dataset
    keys = watched.keys
    caches_reads = wrapper is CachedReads
    try:
        sample_bytes = fields.shape_of(source[keys[0]], whole_storages=False).bytes
        megabytes = _SPARE_MEGABYTES + 2 * len(keys) * sample_bytes // 2**20
        cached = wrapper(dataset, megabytes=megabytes)
        if caches_reads and all(cached._read(key) is None for key in keys[:4]):
            return CacheTraits(against_cache="samples are random, and `transform` is not their last step")

        # The first pass misses and the second hits. Each must give what the dataset does from the same seed.
        for seed in (3, 4):
            with attributes.generators_rewound(dataset):
                expected = read_hashes(dataset, keys, seed)
            if read_hashes(cached, keys, seed) != expected:
                return CacheTraits(against_cache="a cached sample differed from the dataset's own")

        kept_keys = [key for key in keys if cached._starts[key] >= 0]
        began = time.perf_counter()
        for key in kept_keys:
            cached[key]
        hit_seconds = (time.perf_counter() - began) / len(kept_keys)
    except Exception as error:
        return CacheTraits(against_cache=f"keeping a sample raised {textwrap.shorten(headline(error), 100)}")

    cached_bytes = cached._used.value // len(kept_keys)
    return CacheTraits(caches_reads=caches_reads, cached_bytes=cached_bytes, hit_seconds=hit_seconds)
