import contextlib
import functools
import io
import multiprocessing
import numbers
import operator
import pickle
import random
import time
import warnings
from typing import Any

import numpy as np
import torch

from loadertune.remedies.printed_guard import is_as_checked
from loadertune.remedies.printed_wrapper import Wrapper
from loadertune.remedies.sample_cache.printed_files import FILE_WATCHER, FilesRead
from loadertune.remedies.sample_cache.printed_state import LongDigest, StateHasher
from loadertune.remedies.sample_cache.printed_store import Store


class SamplePickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """As arrays, tensors load faster and a view takes no more room."""
        if type(thing) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):
                return torch.from_numpy, (thing.numpy(),)
        return NotImplemented


def generator_states() -> bytes:
    torchs = torch.get_rng_state().numpy()
    return pickle.dumps((random.getstate(), np.random.get_state(), torchs))


class Keys:
    """Gives the dataset's present state as a key, where that is worth it."""

    def __init__(self, checked: str | None) -> None:
        self.checked = checked
        self.long: dict[int, LongDigest] = {}
        self.latest: bytes | None = None
        self.is_as_checked = True
        self.seconds = 0.0  # This is how long a key usually takes.
        self.latest_seconds = 0.0
        self.sample_seconds = 0.0  # This is how long the last miss took.

    def __reduce__(self) -> Any:
        return Keys, (self.checked,)  # The rest is true of one process.

    def of(self, dataset: Any) -> bytes | None:
        """Returns None if nothing may be served or kept in this state."""
        began = time.thread_time()
        hasher = StateHasher(self.long)
        try:
            key = hasher.digest_of((dataset, torch.get_default_dtype()))
        except Exception as error:
            text = f"The cache is off, as it cannot see all changes: {error}"
            warnings.warn(text, stacklevel=2)
            key = None
        self.long = hasher.long
        if key == self.latest:
            # One slow key may only have met the garbage collector.
            seconds = time.thread_time() - began
            self.seconds = min(seconds, self.latest_seconds)
            self.latest_seconds = seconds
        elif self.checked:
            self.is_as_checked = is_as_checked(dataset, self.checked)
        self.latest = key
        return key if self.is_as_checked else None

    def is_worth_it(self, samples: int) -> bool:
        """Returns False if reading these samples is quicker than a key."""
        saved = samples * self.sample_seconds
        if self.seconds < max(saved, 0.02):
            return True
        self.seconds -= saved / 50  # So it is timed again, now and then.
        return False


class Cached(Wrapper):
    """Keeps as many samples as fit in memory that all workers share.

    A sample is served only while the dataset, its transforms, the globals
    of their code and the files that it was read from are as they were.
    """

    def __init__(
        self,
        dataset: Any,
        megabytes: int,
        checked: str | None = None,
    ) -> None:
        store = Store(len(dataset), megabytes)
        super().__init__(dataset, _store=store, _keys=Keys(checked))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Only a new process shares the cache. Other copies are plain."""
        if multiprocessing.context.get_spawning_popen() is None:
            return operator.getitem, ([self.__wrapped__], 0)
        return super().__reduce_ex__(protocol)

    def __getitem__(self, index: Any) -> Any:
        return self._read_all([index], map)[0]

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        return self._read_all(indices, map)

    def _read_all(self, indices: list[Any], apply: Any) -> list[Any]:
        key = None
        if self._keys.is_worth_it(len(indices)):
            key = self._keys.of(self._source())
        if key is None:
            return list(apply(self._timed_read, indices))

        generators = generator_states()
        entries: dict[int, bytes] = {}
        fetch = functools.partial(self._fetch, key, entries)
        samples = list(apply(fetch, indices))
        # A read that draws or changes something would not repeat itself.
        may_keep = entries and generators == generator_states()
        if may_keep and key == self._keys.of(self._source()):
            for slot, entry in entries.items():
                self._store.put(slot, entry)
        return samples

    def _fetch(self, key: bytes, entries: dict[int, bytes], index: Any) -> Any:
        """Returns one sample, and adds it to `entries` if it was read."""
        is_number = isinstance(index, numbers.Integral)
        if not (is_number and 0 <= index < len(self._store.starts)):
            return self._timed_read(index)
        entry = self._store.get(index)
        if entry is not None and entry.startswith(key):
            stream = io.BytesIO(entry)
            stream.seek(len(key))
            if FilesRead(pickle.load(stream)).are_unchanged():
                return pickle.load(stream)
        if not self._store.accepts(index):
            return self._timed_read(index)

        with FILE_WATCHER.watching() as files:
            sample = self._timed_read(index)
        if files.are_unchanged():
            stream = io.BytesIO()
            stream.write(key)
            pickle.dump(files.versions, stream)
            with contextlib.suppress(Exception):  # Not all samples pickle.
                SamplePickler(stream, 5).dump(sample)
                entries[index] = stream.getvalue()
        return sample

    def _timed_read(self, index: Any) -> Any:
        began = time.perf_counter()
        sample = self._read(index)
        self._keys.sample_seconds = time.perf_counter() - began
        return sample

    def _source(self) -> Any:
        """Returns the object whose state decides what `_read` gives."""
        return self.__wrapped__

    def _read(self, index: Any) -> Any:
        return self.__wrapped__[index]


def wrap_dataset(dataset: Any) -> Any:
    return Cached(dataset, megabytes=1024)
