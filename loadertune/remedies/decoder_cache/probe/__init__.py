"""Finds the decoders in which a dataset spends its time, and what is left of a read once they hit.

It reads a few samples through the printed wrapper, with every decoder that the dataset could be using. The
store notes each call. A second pass, from another seed, shows which calls come again in a later epoch.
"""

import importlib
import os
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.probe import ProbeStore
from loadertune.remedies.decoder_cache import DecoderTraits
from loadertune.remedies.decoder_cache.decoders import DECODERS, Decoder
from loadertune.remedies.decoder_cache.printed import CachedDecoders
from loadertune.remedies.decoder_cache.probe.fixed_work import fixed_work_of
from loadertune.trial.inspecting.timed_reads import timed_reads
from loadertune.trial.inspecting.traits import Inspection

_LEAST_SAVED_SHARE = 0.04  # A decoder is remembered if that saves this share of a sample's time.
# A cache hit is taken to cost this much, and this much more for each of its bytes.
_HIT_SECONDS = 40e-6
_HIT_SECONDS_A_BYTE = 0.3e-9
_WARM_UP_SEED = 5
_LATER_EPOCH_SEED = 6


@dataclass
class _Call:
    """One call of a patched decoder."""

    target: str  # The dotted name of the decoder's function.
    source: Any  # This identifies the file or the bytes that it was given.
    options: str  # Its other arguments.
    began: float
    seconds: float = 0.0  # The time that decoding took, which is 0 for a hit.
    bytes: int = 0  # The size of the result that was stored, which is 0 for a hit.


class _RecordingStore(ProbeStore):
    """A cache that records each call of a decoder, with its time and the size of its result.

    The decoder runs between the `get` that misses and the `accepts` that follows it, so that is timed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._latest: dict[str, _Call] = {}

    def get(self, key: Any, is_valid: Any = None) -> Any:
        """Looks the key up, and records that a decoder's call has begun."""
        payload = super().get(key, is_valid)
        target, source, options = key
        call = _Call(target, source, repr(options), time.perf_counter())
        self.calls.append(call)
        self._latest[repr(key)] = call
        return payload

    def accepts(self, key: Any) -> bool:
        """Records how long the decoder took, and returns False if the cache is full.

        After a miss, the caching code calls this as soon as the decoder has returned.
        """
        call = self._latest[repr(key)]
        call.seconds = time.perf_counter() - call.began
        return super().accepts(key)

    def put(self, key: Any, payload: Any) -> None:
        """Stores a decoder's result, and records its size."""
        self._latest[repr(key)].bytes = len(payload)
        super().put(key, payload)

    def take_calls(self) -> list[_Call]:
        """Returns the calls that have been recorded so far, and starts a new list."""
        calls = self.calls
        self.calls = []
        return calls


def probe(inspection: Inspection) -> DecoderTraits:
    """Returns the decoders that are worth caching, and the time to read a sample with and without that."""
    # Windows lacks the calls that a cache needs. On macOS, the self-check needs this probe to try a cache.
    if os.name != "posix":
        return DecoderTraits()
    dataset = inspection.watched.dataset
    keys = inspection.watched.keys
    plain = inspection.plain_reads
    imported = [decoder for decoder in DECODERS.values() if decoder.library in sys.modules]

    # One sample shows whether any decoder is called, and pays for the imports.
    store = _RecordingStore()
    timed_reads(wrapped(dataset, store, imported), keys[:1], seed=_WARM_UP_SEED)
    chosen: list[Decoder] = []
    decoded_bytes = 0
    if store.take_calls():
        store = _RecordingStore()  # A new store lets that sample miss again.
        chosen, decoded_bytes = _choose_decoders(inspection, store, imported)

    reader = wrapped(dataset, store, chosen)
    hits = plain
    if chosen:
        passes = [timed_reads(reader, keys, plain.seed) for _ in range(2)]
        hits = min(passes, key=lambda reads: reads.seconds)
        if hits.samples != plain.samples and inspection.is_repeatable:
            return DecoderTraits()
    fixed_place, fixed_share = fixed_work_of(reader, dataset, keys, plain.seed)
    return DecoderTraits(
        decoders=tuple(decoder.name for decoder in chosen),
        decoded_bytes=decoded_bytes,
        decoded_seconds=hits.seconds,
        undecoded_seconds=plain.seconds,
        fixed_place=fixed_place,
        fixed_work_seconds=fixed_share * hits.seconds,
    )


def _choose_decoders(
    inspection: Inspection, store: _RecordingStore, candidates: list[Decoder]
) -> tuple[list[Decoder], int]:
    """Returns the decoders whose caching saves enough time, and the bytes that they store for a sample.

    It reads the samples twice, from different seeds, as two epochs would.
    """
    keys = inspection.watched.keys
    plain = inspection.plain_reads
    with_all = wrapped(inspection.watched.dataset, store, candidates)
    timed_reads(with_all, keys, plain.seed)
    first_calls = store.take_calls()
    timed_reads(with_all, keys, seed=_LATER_EPOCH_SEED)
    second_calls = store.take_calls()

    least_saving = _LEAST_SAVED_SHARE * plain.seconds * len(keys)
    chosen = []
    decoded_bytes = 0
    for decoder in candidates:
        first = _calls_of(decoder, first_calls)
        second = _calls_of(decoder, second_calls)
        if _saved_seconds(first, second) >= least_saving:
            chosen.append(decoder)
            decoded_bytes += _bytes_a_sample(first, second, len(keys))
    return chosen, decoded_bytes


def wrapped(dataset: Any, store: Store, decoders: list[Decoder]) -> CachedDecoders:
    """Returns the dataset in the wrapper that users paste, caching these decoders' results in `store`."""
    replacers = {}
    for decoder in decoders:
        for patch in decoder.patches:
            module = importlib.import_module(f"{DecoderTraits.__module__}.{patch.module}")
            replacers[patch.target] = getattr(module, patch.replacer)
    return CachedDecoders(dataset, store, replacers)


def _calls_of(decoder: Decoder, calls: list[_Call]) -> list[_Call]:
    """Returns those of the calls that went to one of this decoder's functions."""
    targets = {patch.target for patch in decoder.patches}
    return [call for call in calls if call.target in targets]


def _saved_seconds(first: list[_Call], second: list[_Call]) -> float:
    """Returns the time that a decoder's calls in the `first` epoch would save if they were cache hits.

    Nothing is saved if the `second` epoch mostly reads the same files with other arguments, as it does for a
    random crop of a sound.
    """
    options_by_source = defaultdict(set)
    for call in first:
        options_by_source[call.source].add(call.options)
    same_file = [call for call in second if call.source in options_by_source]
    same_options = [call for call in same_file if call.options in options_by_source[call.source]]
    if len(same_options) < len(same_file) / 4:
        return 0.0

    saved = 0.0
    for call in first:
        if call.bytes:  # The call was a miss, and its result was stored.
            saved += call.seconds - _HIT_SECONDS - call.bytes * _HIT_SECONDS_A_BYTE
    return saved


def _bytes_a_sample(first: list[_Call], second: list[_Call], samples: int) -> int:
    """Returns the bytes that caching a decoder takes for each sample, from its calls in two passes.

    Only a sample's own files count, which are those that both passes read. A file that is drawn at random,
    as for a mosaic, belongs to another sample. Even so, a sample that decodes anything counts as one file.
    """
    misses = [call for call in first if call.bytes]
    sources_again = {call.source for call in second}
    all_bytes = 0
    own_bytes = 0
    for call in misses:
        all_bytes += call.bytes
        if call.source in sources_again:
            own_bytes += call.bytes
    mean_file_bytes = all_bytes // len(misses)
    least_bytes = mean_file_bytes * min(len(misses), samples)
    return max(own_bytes, least_bytes) // samples
