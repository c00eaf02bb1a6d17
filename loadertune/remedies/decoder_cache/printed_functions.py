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


def remember_result(store: Store, name: str, decode: Any) -> Any:
    """Wraps a function whose first argument is a file or a file's bytes."""

    @functools.wraps(decode, updated=())
    def remembered(*arguments: Any, **keywords: Any) -> Any:
        if not arguments:
            return decode(**keywords)
        source, *options = arguments
        plain = str | numbers.Number | np.dtype | type | None
        given = *options, *keywords.values()
        identity = None
        if all(isinstance(value, plain) for value in given):
            identity = identity_of(source)
        if identity is None:
            return decode(*arguments, **keywords)

        is_open = isinstance(source, io.IOBase)
        start = source.tell() if is_open else 0
        # Some libraries tell a file's format from the end of its name.
        suffix = os.path.splitext(str(getattr(source, "name", "")))[1]
        if isinstance(source, str):
            suffix = os.path.splitext(source)[1]
        key = name, identity, (suffix, start, options, keywords)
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
