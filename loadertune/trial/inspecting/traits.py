"""Answers an `Inspect` request, by running the probe of each wrapper beside a map-style dataset.

The probes share one `Inspection`, so that the dataset is watched only once. Each returns a dataclass, and the
fields of all of them become the flat mapping `Workload.traits`. remedies/wrappers.py has the other side.
"""

import functools
import importlib
import itertools
import logging
from dataclasses import asdict, dataclass
from typing import Any

from loadertune.findings.script import DATASET_CHANGES
from loadertune.protocol.messages import Heartbeat, Inspect, SendHeartbeat
from loadertune.remedies import PROBED_WRAPPERS
from loadertune.remedies.printed_guard import parts_of
from loadertune.results import Traits
from loadertune.trial import seeds
from loadertune.trial.building.builder import BuiltLoader
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState
from loadertune.trial.inspecting.timed_reads import TimedReads, timed_reads
from loadertune.trial.inspecting.watched_reads import WatchedReads

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inspection:
    """What each wrapper's probe is given, to decide whether that wrapper is safe for the dataset."""

    built: BuiltLoader
    request: Inspect
    heartbeat: SendHeartbeat  # A probe that may take seconds calls this, or it is taken to hang.
    watched: WatchedReads
    other_keys: list[Any]  # These samples were not watched, unless the dataset has no others.
    why_samples_change: str  # The reason that a later epoch may have other samples, if there is one.
    why_unsearched: str  # The reason that a generator or other state may have been missed, if there is one.

    @functools.cached_property
    def plain_reads(self) -> TimedReads:
        """A few samples' hashes and time, from the plain dataset. A wrapper must give the same hashes."""
        return timed_reads(self.watched.dataset, self.watched.keys, seed=3)

    @functools.cached_property
    def is_repeatable(self) -> bool:
        """False if the dataset itself gives other samples from the same seed."""
        again = timed_reads(self.watched.dataset, self.watched.keys, self.plain_reads.seed)
        return again.samples == self.plain_reads.samples


def traits_of(built: BuiltLoader, request: Inspect, heartbeat: SendHeartbeat) -> Traits:
    """Returns facts about the dataset that decide which wrappers, such as threads or a cache, are safe.

    Each wrapper has a `probe` module that examines the dataset. Their results are merged, by field name.
    """
    dataset = built.loader.dataset
    keys = _distinct_keys(built, 2 * request.samples)
    why_samples_change = _why_samples_change(built)
    parts_before_reading = parts_of(dataset)

    traits: Traits = {}
    with seeds.seeded(0):
        inspection = Inspection(
            built,
            request,
            heartbeat,
            watched=WatchedReads(dataset, keys[: request.samples]),
            other_keys=keys[request.samples :] or keys,
            why_samples_change=why_samples_change,
            why_unsearched=_why_unsearched(dataset),
        )
        # The outermost wrapper goes first. An inner one's probe may read the whole dataset, and state that
        # fills up on first reads can no longer be seen to change after that.
        for wrapper in reversed(PROBED_WRAPPERS):
            heartbeat(Heartbeat())
            module = importlib.import_module(f"{type(wrapper).__module__}.probe")
            found = module.probe(inspection)
            logger.debug("The probe for %s found %s.", wrapper.parameter, found)
            for name, value in asdict(found).items():
                if isinstance(value, tuple):
                    value = list(value)  # A result file has only lists, and must load as what was saved.
                traits[name] = value

    # A dataset may build some of its transforms on its first read.
    traits["parts"] = sorted(parts_before_reading | parts_of(dataset))
    return traits


def _why_samples_change(built: BuiltLoader) -> str:
    """Returns why a later epoch may give other samples for the same indices, or "" if nothing shows it."""
    if DATASET_CHANGES.first_in(built.findings) is not None:
        return "the dataset may be changed between epochs"
    state = SampleState(built.loader.dataset)
    if attributes.with_set_epoch(state.walk()):
        return "samples may depend on `set_epoch`"
    return ""


def _why_unsearched(dataset: Any) -> str:
    """Returns a phrase naming an object too large to search for RNGs and other state, or "" if none is."""
    path = attributes.unsearched(dataset)
    if path is None:
        return ""
    holder = f"`{path}`" if path else "the dataset"
    return f"{holder} holds too many objects to check them all"


def _distinct_keys(built: BuiltLoader, count: int) -> list[Any]:
    """Returns the first `count` dataset indices that the loader's sampler gives, without repeats."""
    keys = built.indices.starting_at(0)
    if built.loader.batch_sampler is not None:
        keys = itertools.chain.from_iterable(keys)
    # A key may be a list or a tensor, which cannot be compared through a set.
    by_text = {repr(key): key for key in itertools.islice(keys, count)}
    return list(by_text.values())
