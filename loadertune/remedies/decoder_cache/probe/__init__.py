"""Finds the decoders in which a dataset spends its time, and what is left of a read once they hit.

It reads a few samples through the printed wrapper, with every decoder that the dataset could be using. The
store notes each call. A second pass, from another seed, shows which calls come again in a later epoch.
"""

import importlib
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from loadertune.remedies.caching.printed_shared_file import has_a_cache
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.probe import ProbeStore
from loadertune.remedies.decoder_cache import DecoderTraits
from loadertune.remedies.decoder_cache.decoders import DECODERS, Decoder
from loadertune.remedies.decoder_cache.printed import CachedDecoders
from loadertune.remedies.decoder_cache.probe.fixed_work import fixed_work_of
from loadertune.trial.inspecting.timed_reads import timed_reads
from loadertune.trial.inspecting.traits import Inspection

_LEAST_SAVED_SHARE = 0.04  # A decoder is remembered if that saves this share of a sample's time.
_HIT_SECONDS = 40e-6
_HIT_SECONDS_A_BYTE = 0.3e-9


@dataclass
class _Call:
    target: str
    source: Any
    options: str
    began: float
    seconds: float = 0.0  # The time that decoding took, which is 0 for a hit.
    bytes: int = 0


class _NotingStore(ProbeStore):
    """Times each decode, which runs between the `get` that misses and the `accepts` that follows it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._latest: dict[str, _Call] = {}

    def get(self, key: Any, is_valid: Any = None) -> Any:
        payload = super().get(key, is_valid)
        target, source, options = key
        call = _Call(target, source, repr(options), time.perf_counter())
        self.calls.append(call)
        self._latest[repr(key)] = call
        return payload

    def accepts(self, key: Any) -> bool:
        call = self._latest[repr(key)]
        call.seconds = time.perf_counter() - call.began
        return super().accepts(key)

    def put(self, key: Any, payload: Any) -> None:
        self._latest[repr(key)].bytes = len(payload)
        super().put(key, payload)

    def take_calls(self) -> list[_Call]:
        calls = self.calls
        self.calls = []
        return calls


def probe(inspection: Inspection) -> DecoderTraits:
    if not has_a_cache(sys.platform):
        return DecoderTraits()
    dataset = inspection.watched.dataset
    keys = inspection.watched.keys
    plain = inspection.plain_reads
    store = _NotingStore()
    imported = [decoder for decoder in DECODERS.values() if decoder.library in sys.modules]
    with_all = wrapped(dataset, store, imported)

    timed_reads(with_all, keys[:1], seed=5)
    first_calls = store.take_calls()
    chosen: list[Decoder] = []
    decoded_bytes = 0
    if first_calls:
        # That sample has paid for the imports. A new store lets it miss again.
        store = _NotingStore()
        with_all = wrapped(dataset, store, imported)
        timed_reads(with_all, keys, plain.seed)
        first_calls = store.take_calls()
        timed_reads(with_all, keys, seed=6)
        second_calls = store.take_calls()
        for decoder in imported:
            first = _calls_of(decoder, first_calls)
            second = _calls_of(decoder, second_calls)
            if _saved_seconds(first, second) >= _LEAST_SAVED_SHARE * plain.seconds * len(keys):
                chosen.append(decoder)
                decoded_bytes += _bytes_a_sample(first, second, len(keys))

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


def wrapped(dataset: Any, store: Store, decoders: list[Decoder]) -> CachedDecoders:
    """Returns the dataset as the snippet would wrap it for these decoders."""
    replacers = {}
    for decoder in decoders:
        for patch in decoder.patches:
            module = importlib.import_module(f"{DecoderTraits.__module__}.{patch.module}")
            replacers[patch.target] = getattr(module, patch.replacer)
    return CachedDecoders(dataset, store, replacers)


def _calls_of(decoder: Decoder, calls: list[_Call]) -> list[_Call]:
    targets = {patch.target for patch in decoder.patches}
    return [call for call in calls if call.target in targets]


def _saved_seconds(first: list[_Call], second: list[_Call]) -> float:
    """Returns the time that hits would save in the first pass.

    Nothing is saved where the same file is mostly read with other arguments, as for a random crop of a sound.
    """
    options_by_source = defaultdict(set)
    for call in first:
        options_by_source[call.source].add(call.options)
    again = [call for call in second if call.source in options_by_source]
    alike = [call for call in again if call.options in options_by_source[call.source]]
    if len(alike) < len(again) / 4:
        return 0.0
    misses = [call for call in first if call.bytes]
    return sum(call.seconds - _HIT_SECONDS - call.bytes * _HIT_SECONDS_A_BYTE for call in misses)


def _bytes_a_sample(first: list[_Call], second: list[_Call], samples: int) -> int:
    """Counts only a sample's own files. Those that it draws at random are other samples' own."""
    misses = [call for call in first if call.bytes]
    sources_again = {call.source for call in second}
    own_bytes = sum(call.bytes for call in misses if call.source in sources_again)
    one_file = sum(call.bytes for call in misses) // len(misses)
    return max(own_bytes // samples, one_file * min(len(misses), samples) // samples)
