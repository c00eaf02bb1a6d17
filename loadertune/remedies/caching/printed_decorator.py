import contextlib
import functools
import warnings
from typing import Any

import torch

from loadertune.remedies.caching.printed_entries import cached_payload, entry_of
from loadertune.remedies.caching.printed_files import FILE_WATCHER
from loadertune.remedies.caching.printed_state import StateHasher, generator_states
from loadertune.remedies.caching.printed_store import open_store
from loadertune.remedies.caching.printed_values import pack, unpack

STORE = open_store(megabytes=1024)


def key_of_call(function: Any, arguments: Any, keywords: Any) -> bytes | None:
    """Returns a hash of the function and its arguments, or else None."""
    call = function, arguments, keywords, torch.get_default_dtype()
    try:
        return StateHasher({}).digest_of(call)
    except Exception as error:
        text = f"The cache is off, as it cannot see all changes: {error}"
        warnings.warn(text, stacklevel=3)
        return None


def cached(function: Any) -> Any:
    """Remembers a function's results, and gives each caller its own copy.

    A result is served only while the arguments, the function's code and
    globals, and the files that it read are as they were. It is not kept if
    the call drew random numbers, or changed an argument or a global.
    """
    if STORE is None:
        return function

    @functools.wraps(function)
    def remembered(*arguments: Any, **keywords: Any) -> Any:
        """Returns the cached result, or else calls the function."""
        key = key_of_call(function, arguments, keywords)
        if key is None:
            return function(*arguments, **keywords)
        payload = cached_payload(STORE, key)
        if payload is not None:
            return unpack(payload)
        if not STORE.accepts(key):
            return function(*arguments, **keywords)

        generators = generator_states()
        with FILE_WATCHER.watching() as files:
            # Native code may read a file unseen, so any path counts as read.
            for value in (*arguments, *keywords.values()):
                FILE_WATCHER.note(value)
            result = function(*arguments, **keywords)
        drew_nothing = generators == generator_states()
        is_repeatable = drew_nothing and files.are_unchanged()
        if is_repeatable and key == key_of_call(function, arguments, keywords):
            with contextlib.suppress(Exception):  # Not all results pickle.
                STORE.put(key, entry_of(files, pack(result)))
        return result

    vars(remembered)["cached_as"] = remembered
    return remembered
