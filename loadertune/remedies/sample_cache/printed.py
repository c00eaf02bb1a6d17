import contextlib
import functools
import numbers
import time
import warnings
from typing import Any

import torch

from loadertune.remedies.caching.printed_entries import cached_payload, entry_of
from loadertune.remedies.caching.printed_files import FILE_WATCHER
from loadertune.remedies.caching.printed_sharing import WrapperWithAStore
from loadertune.remedies.caching.printed_state import LongDigest, StateHasher, generator_states
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.printed_guard import is_as_checked

# A Python built for macOS 10 has no clock for one thread.
cpu_time = getattr(time, "thread_time", time.process_time)
CHEAP_KEY_SECONDS = 0.02  # A key that takes less is always worth computing.


class Keys:
    """Hashes the dataset's present state, to use as part of a cache key.

    Hashing takes time for each batch, so this also tells whether it pays.
    """

    def __init__(self, checked: str | None) -> None:
        self.checked = checked
        self.long: dict[int, LongDigest] = {}
        self.latest: bytes | None = None
        self.is_as_checked = True
        self.seconds = 0.0  # This is how long a key usually takes.
        self.latest_seconds = 0.0
        self.sample_seconds = 0.0  # This is how long the last miss took.

    def __reduce__(self) -> Any:
        return Keys, (self.checked,)  # A new process measures anew.

    def of(self, source: Any) -> bytes | None:
        """Returns the hash of `source`, or None if the cache must be off."""
        began = cpu_time()
        hasher = StateHasher(self.long)
        try:
            key = hasher.digest_of((source, torch.get_default_dtype()))
        except Exception as error:
            text = f"The cache is off, as it cannot see all changes: {error}"
            warnings.warn(text, stacklevel=2)
            key = None
        self.long = hasher.long
        if key == self.latest:
            # The garbage collector can slow one hash, so use the best of two.
            seconds = cpu_time() - began
            self.seconds = min(seconds, self.latest_seconds)
            self.latest_seconds = seconds
        elif self.checked:
            names = f"{self.checked} tuple"  # The source may be a tuple.
            self.is_as_checked = is_as_checked(source, names)
        self.latest = key
        if not self.is_as_checked:
            return None
        return key

    def is_worth_it(self, samples: int) -> bool:
        """Returns False if reading these samples is quicker than hashing."""
        saved = samples * self.sample_seconds
        if self.seconds < max(saved, CHEAP_KEY_SECONDS):
            return True
        # Lower the estimate, so that 2% of the time goes to trying again.
        self.seconds -= saved / 50
        return False


class Cached(WrapperWithAStore):
    """Caches as many samples as fit in a store that all workers share.

    A sample is served only while the dataset, its transforms, the globals of
    their code and the files that it was read from are as they were.
    """

    def __init__(
        self,
        dataset: Any,
        store: Store,
        checked: str | None = None,
    ) -> None:
        super().__init__(dataset, _store=store, _keys=Keys(checked))

    def __getitem__(self, index: Any) -> Any:
        return self._read_all([index], map)[0]

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        return self._read_all(indices, map)

    def _read_all(self, indices: list[Any], apply: Any) -> list[Any]:
        """Reads a batch through the cache, and stores what was missing.

        `apply` works like `map`, perhaps on threads. The key is a hash of the
        dataset's state, and is skipped if hashing is slower than reading.
        `_finish` then does the work that is not cached, such as a random crop.
        """
        key = None
        if self._keys.is_worth_it(len(indices)):
            key = self._keys.of(self._source())
        if key is None:
            return list(apply(self._read_plainly, indices))

        generators = self._generator_states()
        entries: dict[Any, Any] = {}
        fetch = functools.partial(self._fetch, key, entries)
        reads = list(apply(fetch, indices))
        # Keep nothing if reading drew random numbers or changed the dataset.
        may_keep = entries and generators == self._generator_states()
        if may_keep and key == self._keys.of(self._source()):
            for sample_key, entry in entries.items():
                self._store.put(sample_key, entry)
        return list(apply(self._finish, indices, reads))

    def _fetch(self, key: bytes, entries: dict[Any, Any], index: Any) -> Any:
        """Returns `_read(index)`, from the cache if it is there.

        After a miss it adds the value to `entries`, for the caller to store.
        """
        if not isinstance(index, numbers.Integral):
            return self._read(index)
        sample_key = key, int(index)
        payload = cached_payload(self._store, sample_key)
        if payload is not None:
            return unpack(payload)
        if not self._store.accepts(sample_key):
            return self._read(index)

        began = time.perf_counter()
        with FILE_WATCHER.watching() as files:
            read = self._read(index)
        self._keys.sample_seconds = time.perf_counter() - began
        if files.are_unchanged():
            with contextlib.suppress(Exception):  # Not all samples pickle.
                entries[sample_key] = entry_of(files, pack(read))
        return read

    def _read_plainly(self, index: Any) -> Any:
        """Reads a sample without the cache, and records how long it took."""
        began = time.perf_counter()
        sample = self.__wrapped__[index]
        self._keys.sample_seconds = time.perf_counter() - began
        return sample

    def _source(self) -> Any:
        """Returns the object whose state decides what `_read` gives."""
        return self.__wrapped__

    def _generator_states(self) -> Any:
        """Returns a value that changes when a random number is drawn."""
        return generator_states()

    def _read(self, index: Any) -> Any:
        """Does the part of making a sample whose result is cached."""
        return self.__wrapped__[index]

    def _finish(self, index: Any, read: Any) -> Any:
        """Makes the sample from what was cached. This runs every time."""
        return read
