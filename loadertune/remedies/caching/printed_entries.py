import os
from typing import Any

from loadertune.remedies.caching.printed_files import FILE_WATCHER, FilesRead
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack


def entry_of(files: FilesRead, payload: Any) -> Any:
    """Joins a payload with the versions of the files that it came from."""
    return pack((files.versions, payload))


def kept_payload(store: Store, key: Any) -> Any:
    """Returns None if nothing is kept, or one of its files has changed."""
    found = []

    def is_valid(entry: Any) -> bool:
        versions, payload = unpack(entry)
        found.append(payload)
        # A cached call around this one must hear of these files too.
        for path, is_listed in versions:
            FILE_WATCHER.note(path, is_listed)
            os.access(path, os.F_OK)  # This tells another copy of this code.
        return FilesRead(versions).are_unchanged()

    if store.get(key, is_valid) is None:
        return None
    return found[0]
