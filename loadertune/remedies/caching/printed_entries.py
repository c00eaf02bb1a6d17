import os
from typing import Any

from loadertune.remedies.caching.printed_files import FILE_WATCHER, FilesRead
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack


def entry_of(files: FilesRead, payload: Any) -> Any:
    """Packs a cached value with the versions of the files it was read from."""
    return pack((files.versions, payload))


def cached_payload(store: Store, key: Any) -> Any:
    """Returns the stored value, or None if absent or if a file changed."""
    found = []

    def is_valid(entry: Any) -> bool:
        """Returns True if the files behind the entry are unchanged."""
        versions, payload = unpack(entry)
        found.append(payload)
        # An enclosing cached call depends on these files too. If it belongs
        # to another copy of this code, `os.access` is what tells it.
        for path, is_listed in versions:
            FILE_WATCHER.note(path, is_listed)
            os.access(path, os.F_OK)
        return FilesRead(versions).are_unchanged()

    if store.get(key, is_valid) is None:
        return None
    return found[0]
