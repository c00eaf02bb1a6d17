"""Finds out, in-process, which wrappers a map-style dataset would bear. Each is tried as it is printed."""

import itertools
from typing import Any

from loadertune.execution.trial_process import attributes, seeds
from loadertune.execution.trial_process.building import BuiltLoader
from loadertune.execution.trial_process.traits import batches, cache, threads
from loadertune.execution.trial_process.traits.watching import Watched
from loadertune.model.messages import Heartbeat, Inspect, SendHeartbeat
from loadertune.remedies.printed_guard import parts_of
from loadertune.results import Traits


def traits_of(built: BuiltLoader, request: Inspect, heartbeat: SendHeartbeat) -> Traits:
    loader, keys = built.loader, _distinct_keys(built, 2 * request.samples)
    changes, parts = "", parts_of(loader.dataset)
    if any(finding.code == "dataset-changes" for finding in built.findings):
        changes = "your script changes the dataset"
    elif attributes.with_set_epoch(loader.dataset):
        changes = "samples may depend on `set_epoch`"
    with seeds.seeded(0):
        watched = Watched(loader.dataset, keys[: request.samples])
        heartbeat(Heartbeat())
        against_threads = threads.objection(watched, keys[request.samples :] or keys, request.is_thorough)
        gain = threads.gain(watched) if request.is_thorough and not against_threads else 1.0
        heartbeat(Heartbeat())
        if built.workload.ranks > 1:
            cached = cache.Verdict("each rank would fill one of its own, from a share that changes")
        else:
            cached = cache.Verdict(changes) if changes else cache.verdict(watched)
        is_fixed = not (changes or watched.draws)
        batch_seconds = batches.seconds_if_same(built, request, heartbeat) if is_fixed else 0.0
    return Traits(
        against_threads=against_threads if loader.batch_sampler else "the loader makes no batches",
        thread_gain=gain,
        draws=watched.draws,
        batch_seconds=batch_seconds,
        against_cache=cached.objection,
        caches_reads=cached.splits,
        cached_bytes=cached.bytes,
        hit_seconds=cached.hit_seconds,
        parts=tuple(sorted(parts | parts_of(loader.dataset))),
    )


def _distinct_keys(built: BuiltLoader, count: int) -> list[Any]:
    indices = built.indices.starting_at(0)
    keys = indices if built.loader.batch_sampler is None else itertools.chain.from_iterable(indices)
    return list({repr(key): key for key in itertools.islice(keys, count)}.values())
