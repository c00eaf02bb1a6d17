import functools
from typing import Any

import numpy as np

from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.decoder_cache.printed import identity_of


def remember_member(store: Store, name: str, read: Any) -> Any:
    """Wraps the method that takes one array out of an .npz file."""

    @functools.wraps(read)
    def remembered(archive: Any, member: Any) -> Any:
        try:
            identity = identity_of(archive.zip.fp)
            checksum = archive.zip.getinfo(f"{member}.npy").CRC
        except (AttributeError, KeyError):
            identity = None
        if identity is None:
            return read(archive, member)

        key = name, (identity, member), checksum
        payload = store.get(key)
        if payload is not None:
            return unpack(payload)
        array = read(archive, member)
        is_plain = type(array) is np.ndarray and not array.dtype.hasobject
        if is_plain and store.accepts(key):
            store.put(key, pack(array))
        return array

    return remembered
