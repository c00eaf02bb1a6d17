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
    SharedFile,
    file_in_folder,
    file_without_a_name,
    has_a_cache,
)
from loadertune.remedies.caching.printed_values import aligned_bytes

STORE_HEADER = struct.Struct("<QQQ?Q20s8s")  # It has the fields of `Header`.
# An entry begins with its key, the place of the next older entry in its
# bucket, and the size and the checksum of its payload.
ENTRY_HEADER = struct.Struct("<20sQQQ")
FIRST_BUCKET = 64


@dataclass
class Header:
    capacity: int
    used: int = 0  # The entries take this many bytes.
    entries: int = 0
    is_full: bool = False
    refusals: int = 0  # A full store counts these since its last hit.
    watched_key: bytes = b""
    generation: bytes = b""  # This is drawn anew when the store is emptied.


def checksum_of(payload: Any) -> int:
    """Notices a payload that a power cut left in part."""
    return int(payload.view("u8").sum())


def installed_software() -> str:
    """Returns a text that changes when any package is installed."""
    folders = {path for path in sys.path if path.endswith("-packages")}
    times = [os.stat(path).st_mtime for path in filter(os.path.isdir, folders)]
    return f"format 2 {sys.version} {sorted(times)}"


class Store:
    """A hash table in one file of bounded size, which processes share.

    The file has a header, the buckets, and then the entries. An entry is
    linked into its bucket only once it is whole, so a writer may be killed
    at any point. A full store keeps what it has, unless a whole epoch goes
    by without a hit. Then it starts again empty.
    """

    def __init__(self, file: SharedFile, capacity: int) -> None:
        self.file = file
        self.capacity = capacity
        self.buckets = max(1, min(capacity // 1024, 1 << 21))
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
        """Returns a private copy of the newest payload, or else None.

        A payload for which `is_valid` returns False counts as a miss.
        """
        try:
            payload = self._find(self._digest(key))
            if payload is None or (is_valid and not is_valid(payload)):
                return None
            if self.header().refusals:
                self._forget_refusals()
        except OSError:
            return None
        return payload

    def accepts(self, key: Any) -> bool:
        """Returns False if there is no point in calling `put`."""
        try:
            return not self.header().is_full or self._makes_room_for(key)
        except OSError:
            return False

    def put(self, key: Any, payload: Any) -> None:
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
        return hashlib.sha256(ascii((self.salt, key)).encode()).digest()[:20]

    def _bucket_of(self, digest: bytes) -> int:
        number = int.from_bytes(digest[:8], "little") % self.buckets
        return FIRST_BUCKET + 8 * number

    def _newest_in(self, bucket: int) -> int:
        return int.from_bytes(self.file.read(8, bucket), "little")

    def _find(self, digest: bytes) -> Any:
        """Copies a payload, between two looks at the store under its lock.

        A read beside a write may see any mix of old and new bytes. But an
        entry is not written again until the store is emptied, so the copy
        is right if both looks find the same generation.
        """
        if self._locate(digest) is None:
            return None  # A miss is always safe, so it waits for no writer.
        with self.file.locked(only_to_read=True):
            header = self.header()
            entry = self._locate(digest)
        if entry is None or header.capacity != self.capacity:
            return None
        place, size, checksum = entry
        payload = aligned_bytes(size)
        count = self.file.read_into(payload, place)
        with self.file.locked(only_to_read=True):
            if self.header().generation != header.generation:
                return None
        if count != size or checksum_of(payload) != checksum:
            return None
        return payload

    def _locate(self, digest: bytes) -> tuple[int, int, int] | None:
        """Returns the place, size and checksum of the newest payload."""
        place = self._newest_in(self._bucket_of(digest))
        limit = self.capacity
        while self.first_entry <= place < limit:
            start = self.file.read(ENTRY_HEADER.size, place)
            found, older, size, checksum = ENTRY_HEADER.unpack(start)
            if found == digest and size < self.capacity and size % 8 == 0:
                return place + len(start), size, checksum
            limit = place  # Older entries come earlier in the file.
            place = older
        return None

    def _append(
        self,
        header: Header,
        digest: bytes,
        payload: Any,
        checksum: int,
    ) -> None:
        place = self.first_entry + header.used
        bucket = self._bucket_of(digest)
        older = self._newest_in(bucket)
        start = ENTRY_HEADER.pack(digest, older, len(payload), checksum)
        self.file.write(start, place)
        self.file.write(payload, place + len(start))
        header.used += len(start) + len(payload)
        header.entries += 1
        self._write_header(header)
        self.file.write(place.to_bytes(8, "little"), bucket)

    def _makes_room_for(self, key: Any) -> bool:
        """Empties a full store once an epoch has gone by without a hit.

        That shows when a refused key comes again. One key is watched at a
        time, each for twice as long as the last, since an epoch's length is
        not known. A key that comes again at once is only a file read twice.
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
        with self.file.locked():
            header = self.header()
            header.refusals = 0
            self._write_header(header)

    def _clear(self) -> None:
        self.file.file.truncate(0)
        self._write_header(Header(self.capacity, generation=os.urandom(8)))


OPEN_STORES: Any = weakref.WeakValueDictionary()  # The keys are folders.


def open_store(megabytes: int, folder: str | None = None) -> Store | None:
    """Returns the one store that all of this process's loaders share.

    It returns None where there can be none. The data is then read as usual.
    """
    if not has_a_cache(sys.platform):
        warnings.warn(f"The cache is off on {sys.platform}.", stacklevel=2)
        return None
    store: Store | None = OPEN_STORES.get(folder)
    if store is not None:
        return store
    try:
        if folder is None:
            file = file_without_a_name(f"loader-cache-{megabytes}")
        else:
            file = file_in_folder(os.path.abspath(os.path.expanduser(folder)))
    except OSError as error:
        warnings.warn(f"The cache is off: {error}.", stacklevel=2)
        return None
    store = Store(file, megabytes << 20)
    OPEN_STORES[folder] = store
    return store
