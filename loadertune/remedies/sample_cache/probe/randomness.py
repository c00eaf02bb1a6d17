"""Finds out whether `dataset[key]` may give another sample in a later epoch, which would rule out a cache.

A few reads cannot show that a dataset is fixed, as randomness may be rare. So this also looks at what the
dataset's code names.
"""

import re
from typing import Any

import numpy as np
import torch

from loadertune.analysis.effects import effects_of
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState, is_shared, methods_of
from loadertune.trial.inspecting.watched_reads import WatchedReads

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
_DRAWS = "reading a sample draws random numbers"


def why_samples_vary(watched: WatchedReads, transform: Any = None) -> str | None:
    """Returns the reason that the same index may give another sample later, or None if none was found.

    Any randomness in `transform` is ignored, since the cache will run that part anew.
    """
    if watched.draws or watched.native_calls & _NATIVE_RANDOM_CALLS:
        return _DRAWS
    state = SampleState(watched.dataset, leaving_out=transform)
    reason = why_code_varies(state, list(watched.enclosed.values()))
    if reason is None and watched.advanced:
        return f"samples may depend on `{watched.advanced[0]}`, which changes"
    return reason


def why_code_varies(state: SampleState, enclosed: list[Any]) -> str | None:
    """Returns the reason that the code in `state` may give another result later, or None if none shows.

    `state` describes a dataset or one step of a transform. This runs nothing, and judges by the objects that
    the code holds and the names that it uses. `enclosed` has the values in the code's closures.
    """
    global_values = [module.get(name) for (_, name), module in state.globals.items()]
    parts = [*state.objects, *global_values, *enclosed]
    if any(map(_holds_a_generator, parts)):
        return _DRAWS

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
    if any(map(_is_a_shared_value, parts)):
        return "samples may depend on a value in shared memory"
    return None


def _holds_a_generator(part: Any) -> bool:
    """Returns True for a random generator, and for a bound method of one."""
    if attributes.generator_kind(part):
        return True
    return callable(part) and attributes.generator_kind(getattr(part, "__self__", None)) is not None


def _names_in_transforms(parts: list[Any]) -> set[str]:
    """Returns the names that the callables among these objects use in `__call__`, `forward` and the like.

    Libraries' transforms are included, so that a name such as `rand` reveals one that is only rarely random.
    """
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
    """Returns True for a value in shared memory, which training could change while workers read it.

    A memory-mapped array, or a shared tensor of several elements, is taken to be data and does not count.
    """
    if isinstance(part, np.memmap):
        return False
    if isinstance(part, torch.Tensor) and part.numel() > 1:
        return False
    return is_shared(part)
