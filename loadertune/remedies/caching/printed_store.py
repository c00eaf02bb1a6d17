import contextlib
import hashlib
import math
import os
import struct
import sys
import warnings
import weakref
from dataclasses import astuple, dataclass
from typing import Any

from loadertune.remedies.caching.printed_shared_file import (
    CACHE_PLATFORMS,
    SharedFile,
    file_in_folder,
    file_without_a_name,
)
from loadertune.remedies.caching.printed_values import aligned_bytes

STORE_HEADER = struct.Struct("<QQQ?Q20s8s")  # It has the fields of `Header`.
# An entry begins with its key, the offset of the next older entry in its
# bucket, and the size and the checksum of its payload.
ENTRY_HEADER = struct.Struct("<20sQQQ")
FIRST_BUCKET = 64  # A bucket holds the 8-byte offset of its newest entry.
BYTES_PER_BUCKET = 1024
MOST_BUCKETS = 1 << 21


@dataclass
class Header:
    """The counters at the start of the cache's file."""

    capacity: int
    used: int = 0  # The entries take this many bytes.
    entries: int = 0
    is_full: bool = False
    refusals: int = 0  # A full store has refused this many keys since a hit.
    watched_key: bytes = b""  # This refused key shows when an epoch is over.
    generation: bytes = b""  # This is drawn anew when the store is emptied.


def checksum_of(payload: Any) -> int:
    """Returns a sum that exposes a payload half written at a power cut."""
    return int(payload.view("u8").sum())


def installed_software() -> str:
    """Returns a text that changes when any package is installed."""
    times = []
    for path in set(sys.path):
        if path.endswith("-packages") and os.path.isdir(path):
            times.append(os.stat(path).st_mtime)
    return f"format 2 {sys.version} {sorted(times)}"


class Store:
    """The cache, which is a hash table in one shared file of bounded size.

    The file has a header, the buckets, and then the entries. An entry is
    linked into its bucket only once it is whole, so a writer may be killed at
    any point. A full store keeps what it has, unless a whole epoch goes by
    without a hit. Then it starts again empty.
    """

    def __init__(self, file: SharedFile, capacity: int) -> None:
        """Uses what the file holds, unless it was made for another size."""
        self.file = file
        self.capacity = capacity
        self.buckets = max(1, min(capacity // BYTES_PER_BUCKET, MOST_BUCKETS))
        self.first_entry = FIRST_BUCKET + 8 * self.buckets
        self.salt = installed_software()
        with contextlib.suppress(OSError), file.locked():
            header = self.header()
            if header.capacity == capacity:
                header.is_full = False  # The disk may have room again.
                self._write_header(header)
            else:
                self._clear()

    def get(self, key: Any, is_valid: Any = None) -> Any:
        """Returns a private copy of the key's newest payload, or else None.

        A payload for which `is_valid` returns False counts as a miss.
        """
        try:
            payload = self._find(self._digest(key))
            if payload is None:
                return None
            if is_valid and not is_valid(payload):
                return None
            if self.header().refusals:
                self._forget_refusals()
        except OSError:
            return None
        return payload

    def accepts(self, key: Any) -> bool:
        """Returns False if the store is full, so that `put` is pointless."""
        try:
            return not self.header().is_full or self._makes_room_for(key)
        except OSError:
            return False

    def put(self, key: Any, payload: Any) -> None:
        """Adds an entry if it fits, and otherwise marks the store as full."""
        digest = self._digest(key)
        checksum = checksum_of(payload)
        with contextlib.suppress(OSError), self.file.locked():
            header = self.header()
            size = ENTRY_HEADER.size + len(payload)
            room = self.capacity - self.first_entry
            if header.capacity != self.capacity or size > room:
                return
            try:
                fits = header.used + size <= room
                if not fits or not self.file.has_room_for(size):
                    raise OSError("The cache is full.")
                self._append(header, digest, payload, checksum)
            except OSError:
                header.is_full = True
                self._write_header(header)

    def header(self) -> Header:
        data = self.file.read(STORE_HEADER.size, 0)
        return Header(*STORE_HEADER.unpack(data))

    def _write_header(self, header: Header) -> None:
        self.file.write(STORE_HEADER.pack(*astuple(header)), 0)

    def _digest(self, key: Any) -> bytes:
        """Returns the 20 bytes that stand for a key in the file."""
        text = ascii((self.salt, key))
        return hashlib.sha256(text.encode()).digest()[:20]

    def _bucket_of(self, digest: bytes) -> int:
        """Returns the offset in the file of this key's bucket."""
        number = int.from_bytes(digest[:8], "little") % self.buckets
        return FIRST_BUCKET + 8 * number

    def _newest_in(self, bucket: int) -> int:
        """Returns the offset of the bucket's newest entry, or 0 if empty."""
        return int.from_bytes(self.file.read(8, bucket), "little")

    def _find(self, digest: bytes) -> Any:
        """Returns a copy of the key's payload, or None if it has none.

        The copy is made without the lock, so that readers do not hold up
        writers. An entry is not overwritten until the store is emptied, so the
        copy is right if the generation is the same before and after it.
        """
        if self._locate(digest) is None:
            return None  # A miss is always safe, so it waits for no writer.
        with self.file.locked(only_to_read=True):
            header = self.header()
            entry = self._locate(digest)
        if entry is None or header.capacity != self.capacity:
            return None
        offset, size, checksum = entry
        payload = aligned_bytes(size)
        count = self.file.read_into(payload, offset)
        with self.file.locked(only_to_read=True):
            if self.header().generation != header.generation:
                return None
        if count != size or checksum_of(payload) != checksum:
            return None
        return payload

    def _locate(self, digest: bytes) -> tuple[int, int, int] | None:
        """Returns the offset, size and checksum of the newest payload."""
        offset = self._newest_in(self._bucket_of(digest))
        limit = self.capacity
        while self.first_entry <= offset < limit:
            entry_header = self.file.read(ENTRY_HEADER.size, offset)
            found, older, size, checksum = ENTRY_HEADER.unpack(entry_header)
            if found == digest and size < self.capacity and size % 8 == 0:
                return offset + len(entry_header), size, checksum
            limit = offset  # Older entries come earlier in the file.
            offset = older
        return None

    def _append(
        self,
        header: Header,
        digest: bytes,
        payload: Any,
        checksum: int,
    ) -> None:
        """Writes a new entry, and only then links it into its bucket."""
        offset = self.first_entry + header.used
        bucket = self._bucket_of(digest)
        older = self._newest_in(bucket)
        entry_header = ENTRY_HEADER.pack(digest, older, len(payload), checksum)
        self.file.write(entry_header, offset)
        self.file.write(payload, offset + len(entry_header))
        header.used += len(entry_header) + len(payload)
        header.entries += 1
        self._write_header(header)
        self.file.write(offset.to_bytes(8, "little"), bucket)

    def _makes_room_for(self, key: Any) -> bool:
        """Returns True if there is room, after emptying a useless store.

        A full store is useless once an epoch goes by without a hit, which
        shows when a refused key comes again. One key is watched at a time,
        each for twice as long as the last, since an epoch's length is not
        known. A key that comes again at once is only a file read twice.
        """
        digest = self._digest(key)
        with self.file.locked():
            header = self.header()
            if not header.is_full:
                return True
            header.refusals += 1
            last_power_of_two = 2 ** int(math.log2(header.refusals))
            waited = header.refusals - last_power_of_two
            if waited == 0:
                header.watched_key = digest
            elif digest == header.watched_key and waited >= header.entries:
                self._clear()
                return True
            self._write_header(header)
        return False

    def _forget_refusals(self) -> None:
        """Records that a full store has had a hit, so it is still useful."""
        with self.file.locked():
            header = self.header()
            header.refusals = 0
            self._write_header(header)

    def _clear(self) -> None:
        """Empties the store, and starts a new generation of entries."""
        self.file.file.truncate(0)
        self._write_header(Header(self.capacity, generation=os.urandom(8)))


OPEN_STORES: Any = weakref.WeakValueDictionary()  # The keys are folders.


def open_store(megabytes: int, folder: str | None = None) -> Store | None:
    """Returns the one cache that all of this process's loaders share.

    It is in memory, unless a folder is given. If it cannot be opened, this
    warns and returns None, and the data is then read as usual.
    """
    if sys.platform not in CACHE_PLATFORMS:
        warnings.warn(f"The cache is off on {sys.platform}.", stacklevel=2)
        return None
    store: Store | None = OPEN_STORES.get(folder)
    if store is not None:
        return store
    try:
        if folder is None:
            file = file_without_a_name(f"loader-cache-{megabytes}")
        else:
            path = os.path.abspath(os.path.expanduser(folder))
            file = file_in_folder(path)
    except OSError as error:
        warnings.warn(f"The cache is off: {error}.", stacklevel=2)
        return None
    store = Store(file, megabytes << 20)
    OPEN_STORES[folder] = store
    return store
