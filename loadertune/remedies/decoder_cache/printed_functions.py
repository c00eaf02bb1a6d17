import contextlib
import functools
import io
import numbers
import os
from typing import Any

import numpy as np

from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.decoder_cache.printed import identity_of


def are_plain(values: Any) -> bool:
    """Returns True if each value's repr is enough to tell it from others."""
    plain = str | numbers.Number | np.dtype | type | None
    return all(isinstance(value, plain) for value in values)


def suffix_of(source: Any) -> str:
    """Returns a file's extension, from which a decoder may tell its format."""
    if isinstance(source, str):
        return os.path.splitext(source)[1]
    name = str(getattr(source, "name", ""))
    return os.path.splitext(name)[1]


def remember_result(store: Store, name: str, decode: Any) -> Any:
    """Adds the cache to a decoder that takes a file or its bytes first."""

    @functools.wraps(decode, updated=())
    def remembered(*arguments: Any, **keywords: Any) -> Any:
        """Returns the cached result, or else decodes and caches it."""
        if not arguments:
            return decode(**keywords)
        source, *options = arguments
        identity = None
        if are_plain([*options, *keywords.values()]):
            identity = identity_of(source)
        if identity is None:
            return decode(*arguments, **keywords)

        # A hit must leave an open file at the position where decoding would.
        is_open = isinstance(source, io.IOBase)
        start = source.tell() if is_open else 0
        key = name, identity, (suffix_of(source), start, options, keywords)
        payload = store.get(key)
        if payload is not None:
            result, end = unpack(payload)
            if is_open:
                source.seek(end)
            return result

        result = decode(*arguments, **keywords)
        if result is not None and store.accepts(key):
            end = source.tell() if is_open else 0
            if identity == identity_of(source):
                with contextlib.suppress(Exception):  # Not all results pickle.
                    store.put(key, pack((result, end)))
        return result

    return remembered
