"""The store through which the caches' probes read."""

import os

from loadertune.remedies.caching.printed_shared_file import file_without_a_name
from loadertune.remedies.caching.printed_store import Store

_CAPACITY = 4 << 30  # Only what is written takes memory.


class ProbeStore(Store):
    """An empty cache for a probe to read through. Its label is random, so that no other rank shares it."""

    def __init__(self) -> None:
        label = f"probe-{os.urandom(8).hex()}"
        super().__init__(file_without_a_name(label), _CAPACITY)
