"""Whether samples may be kept: whole, or else what is read before a random `transform`."""

import contextlib
import re
import textwrap
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loadertune.execution.trial_process import attributes, fields
from loadertune.execution.trial_process.sample_state import SampleState, is_shared, methods_of, words_of
from loadertune.execution.trial_process.tracebacks import headline
from loadertune.execution.trial_process.traits.watching import Watched, read
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_reads import CachedReads, replace_transform

_RANDOM = re.compile(
    r"rand.*|.*_rng|secrets|urandom|uuid4|bernoulli_?|multinomial|dropout.*|(normal|uniform|exponential)_"
)
# These are random in pandas, scipy, scikit-learn or torch. A function of the user's is read instead.
_DRAWS = re.compile(r"Rand.*|r?sample|rvs|choices?|shuffle|permutation|normal|uniform|poisson|gauss")
_APPLY = {"__call__", "forward", "get_params", "_get_params", "make_params"}  # of a library's transform
_EPOCH = re.compile(r".*epoch.*|get_worker_info", re.IGNORECASE)
_ENTROPY = {"urandom", "getrandom", "getrandbits", "random"}


@dataclass(frozen=True)
class Verdict:
    objection: str
    splits: bool = False
    bytes: int = 0  # of one sample
    hit_seconds: float = 0.0


def verdict(watched: Watched) -> Verdict:
    if not (why := _varies(watched)):
        return _tried(Cached, watched, watched.dataset)
    with contextlib.suppress(Exception):  # most datasets have no `transform`
        plain, transform = replace_transform(watched.dataset, lambda read: read)
        if not (why := _varies(Watched(plain, watched.keys), transform)):
            return _tried(CachedReads, watched, plain)
    return Verdict(why)


def _varies(watched: Watched, transform: Any = None) -> str:
    """A source of randomness counts even where it never ran, since it may be rare."""
    state = SampleState(watched.dataset, leaving_out=transform)
    variables = [module.get(name) for (_, name), module in state.globals.items()]
    words = sorted({name for function in state.users_functions for name in words_of(function)})
    parts = [*state.objects, *variables, *watched.enclosed.values()]
    owners = [*parts, *(getattr(part, "__self__", None) for part in parts if callable(part))]
    if watched.draws or watched.native_calls & _ENTROPY or any(map(attributes.generator_kind, owners)):
        return "reading a sample draws random numbers"
    own = {function.__name__ for function in state.users_functions}
    steps = (method for part in parts if callable(part) for _, method in methods_of(type(part)))
    in_steps = sorted({name for method in steps if method.__name__ in _APPLY for name in words_of(method)})
    rare = [*filter(_RANDOM.fullmatch, words + in_steps), *filter(_DRAWS.fullmatch, words)]
    if word := next((word for word in rare if word not in own), None):
        return f"the code that reads a sample uses `{word}`, if only rarely"
    if word := next(filter(_EPOCH.fullmatch, words), None):
        return f"samples may depend on `{word}`"
    if watched.advanced:
        return f"samples may depend on `{watched.advanced[0]}`, which changes"
    return "samples may depend on a value in shared memory" * any(map(_is_a_shared_value, parts))


def _is_a_shared_value(part: Any) -> bool:
    is_data = isinstance(part, np.memmap) or (isinstance(part, torch.Tensor) and part.numel() > 1)
    return is_shared(part) and not is_data


def _tried(kind: type[Cached], watched: Watched, plain: Any) -> Verdict:
    """A miss and then hits must each give what the dataset does from the same seed."""
    dataset, keys = watched.dataset, watched.keys
    try:
        room = 2 * len(keys) * fields.shape_of(plain[keys[0]], whole_storages=False).bytes
        cached = kind(dataset, megabytes=8 + (room >> 20))
        if kind is CachedReads and all(cached._read(key) is None for key in keys[:4]):
            return Verdict("samples are random, and `transform` is not their last step")
        for seed in (3, 4):
            with attributes.generators_rewound(dataset):
                expected = read(dataset, keys, seed)
            if read(cached, keys, seed) != expected:
                return Verdict("a cached sample differed from the dataset's own")
        kept = [key for key in keys if cached._starts[key] >= 0]
        began = time.perf_counter()
        for key in kept:
            cached[key]
        seconds = (time.perf_counter() - began) / len(kept)
    except Exception as error:
        return Verdict(f"keeping a sample raised {textwrap.shorten(headline(error), 100)}")
    return Verdict("", kind is CachedReads, cached._used.value // len(kept), seconds)
