import functools
from typing import Any

import numpy as np

from loadertune.remedies.caching.printed_changes import warn_library_changed
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.decoder_cache.printed import identity_of


def key_of_member(name: str, archive: Any, member: Any) -> Any:
    """Returns the cache key of one array in an .npz file, or else None."""
    if archive.zip is None:
        return None  # The file has been closed.
    try:
        checksum = archive.zip.getinfo(f"{member}.npy").CRC
    except KeyError:
        return None
    identity = identity_of(archive.zip.fp)
    if identity is None:
        return None
    return name, (identity, member), checksum


def remember_member(store: Store, name: str, read: Any) -> Any:
    """Adds the cache to the method that reads an array from an .npz file."""

    @functools.wraps(read)
    def remembered(archive: Any, member: Any) -> Any:
        """Returns the cached array, or else reads and caches it."""
        try:
            key = key_of_member(name, archive, member)
        except Exception:
            warn_library_changed("NumPy's NpzFile")
            key = None
        if key is None:
            return read(archive, member)

        payload = store.get(key)
        if payload is not None:
            return unpack(payload)
        array = read(archive, member)
        is_plain = type(array) is np.ndarray and not array.dtype.hasobject
        if is_plain and store.accepts(key):
            store.put(key, pack(array))
        return array

    return remembered
