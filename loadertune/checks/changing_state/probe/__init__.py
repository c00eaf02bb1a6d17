"""Has fresh copies of the dataset watched as they read, and explains what changed in them.

Each copy is a short-lived process that poses as a worker. Most datasets change nothing, and need only one.
The copies run one after another, since no real epoch reads one index in two processes at once.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from loadertune.analysis.flow import ignores_its_index
from loadertune.checks.changing_state.probe.read_backs import ReadBacks
from loadertune.checks.changing_state.probe.sorting import Moved
from loadertune.checks.changing_state.probe.watching import (
    FIRST_SEED,
    Plan,
    Watched,
    differing_fields,
    watch_backwards,
    watch_forwards,
)
from loadertune.checks.changing_state.report import SEEN_IN_SAMPLES, Change, Effect, Scratch, StateReport
from loadertune.protocol.probing import Experiment, Probe, ProbedLoader
from loadertune.protocol.reading import SECOND_OF_TWO, FakeWorker
from loadertune.trial.inspecting.sample_state import SampleState
from loadertune.trial.reading.fake_workers import run_in_fake_workers
from loadertune.trial.reading.quick_starts import quickest_like

logger = logging.getLogger(__name__)

_FIRST_OF_TWO = FakeWorker(0, 2)
_FEEDING_EFFECTS = (Effect.FEEDS_SAMPLES, Effect.MAY_FEED_SAMPLES, Effect.CHANGES_A_SECOND_READ)
_SLOW_SAMPLE_SECONDS = 0.05  # With slower samples than this, a group has only one.


class _NoAnswer(Exception):
    """A copy of the dataset failed, or did not answer in time."""


@dataclass(frozen=True)
class _History:
    """How the samples were seen to depend on what had been read before."""

    on_other_samples: bool = False
    on_a_second_read: bool = False


class StateProbe(Probe):
    def experiment(self, probed: ProbedLoader, experiment: Experiment) -> StateReport:
        with quickest_like(experiment.context, probed.loader, __name__) as context:
            try:
                return _Investigation(probed.loader, replace(experiment, context=context)).run()
            except _NoAnswer:
                return StateReport(is_complete=False)


class _Investigation:
    def __init__(self, loader: Any, experiment: Experiment) -> None:
        self._loader = loader
        self._experiment = experiment
        self._state = SampleState(loader.dataset, loader.collate_fn)
        is_batched = loader.batch_sampler is not None
        groups = _without_repeats(experiment.groups, is_batched)
        if is_batched and experiment.sample_seconds > _SLOW_SAMPLE_SECONDS:
            groups = [group[:1] for group in groups]
        self._plan = Plan(loader.collate_fn, is_batched, groups, experiment.seconds / 3)

    def run(self) -> StateReport:
        forwards = self._in_a_copy(watch_forwards)
        self._plan = replace(self._plan, count=forwards.count or None)
        self._blame_counters_for_drift(forwards)
        history = self._history(forwards)
        changes = list(self._unexplained_changes(forwards.moved, history))

        only_second_reads_differ = history.on_a_second_read and not history.on_other_samples
        has_a_known_cause = any(change.effect in SEEN_IN_SAMPLES for change in changes)
        if only_second_reads_differ and not has_a_known_cause and self._should_repeat(forwards):
            changes.append(Change("", Effect.CHANGES_A_SECOND_READ))
        counts_passes = any(moved.counts_passes for moved in forwards.moved)
        return StateReport(tuple(changes), tuple(self._scratch(forwards)), counts_passes)

    def _unexplained_changes(self, all_moved: list[Moved], history: _History) -> Iterator[Change]:
        read_backs = ReadBacks(self._loader, self._state, self._experiment.is_a_script)
        for moved in all_moved:
            effect = self._effect_of(moved, history, all_moved)
            change = Change(moved.path, effect, moved.written_at, was_seen=moved.was_seen)
            # Other code may well look into a cache, since an empty one gives it the same values.
            is_filled_once = moved.reaches_samples and not moved.keeps_changing
            is_a_cache = is_filled_once and effect is Effect.NONE_ON_SAMPLES
            if moved.is_the_users and not is_a_cache:
                change = replace(change, read_back_at=read_backs.place_that_reads(moved))
            if effect in _FEEDING_EFFECTS:
                change = replace(change, sample_read_at=read_backs.place_that_reads_a_sample(moved))

            if effect is not Effect.NONE_ON_SAMPLES or change.read_back_at:
                yield change
            else:
                logger.debug("Reading changes %s, but no sample and no other code needs it.", moved.path)

    def _should_repeat(self, forwards: Watched) -> bool:
        """A stream may give other samples in each pass with good reason, if it counts its passes."""
        return bool(self._plan.groups) or not forwards.something_advances

    def _blame_counters_for_drift(self, forwards: Watched) -> None:
        """If samples drift just as a counter does, it is to blame, although the source shows no way."""
        if not forwards.unrepeatable or any(moved.may_feed_samples for moved in forwards.moved):
            return
        counters = [moved for moved in forwards.moved if moved.was_seen and moved.keeps_changing]
        if not counters or not self._plan.groups:
            return
        if forwards.unrepeatable - self._fields_that_copies_disagree_on(watch_forwards, forwards):
            others = [moved for moved in forwards.moved if moved not in counters]
            forwards.moved = [replace(counter, reaches_samples=True) for counter in counters] + others

    def _effect_of(self, moved: Moved, history: _History, all_moved: list[Moved]) -> Effect:
        if moved.shrinks and moved.reaches_samples:
            return Effect.STORES_A_SHARE
        if not moved.reaches_samples or moved.starts_afresh:
            return Effect.NONE_ON_SAMPLES
        if moved.counts_passes:
            is_a_count = moved.is_a_number and moved.is_the_users
            return Effect.COUNTS_EPOCHS if is_a_count else Effect.NONE_ON_SAMPLES

        # Where something keeps changing, a cache beside it is not to blame.
        has_a_likelier_cause = any(other.may_feed_samples and other.was_seen for other in all_moved)
        is_to_blame = moved.was_seen and (moved.keeps_changing or not has_a_likelier_cause)
        if is_to_blame and (history.on_other_samples or history.on_a_second_read):
            if moved.keeps_changing and self._ignores_the_index():
                return Effect.REPLACES_THE_INDEX
            if history.on_other_samples or moved.is_a_number:
                return Effect.FEEDS_SAMPLES
            return Effect.CHANGES_A_SECOND_READ
        return Effect.MAY_FEED_SAMPLES if moved.keeps_changing else Effect.NONE_ON_SAMPLES

    def _ignores_the_index(self) -> bool:
        getitems = [method for name, method in self._state.methods if name == "__getitem__"]
        own = getattr(type(self._loader.dataset), "__getitem__", None)
        users = [method for method in getitems if method is own or method in self._state.users_functions]
        is_map_style = bool(self._plan.groups)
        return is_map_style and any(ignores_its_index(method.__code__) for method in users)

    def _history(self, forwards: Watched) -> _History:
        suspects = [moved for moved in forwards.moved if moved.was_seen and moved.reaches_samples]
        has_unexplained_repeats = bool(forwards.unrepeatable) and self._should_repeat(forwards)
        if not (suspects or has_unexplained_repeats) or not forwards.is_comparable or forwards.count < 3:
            return _History()
        backwards = self._in_a_copy(watch_backwards)
        on_other_samples: set[str] = set()
        on_a_second_read = set(forwards.unrepeatable)
        for read, hashes in backwards.hashes.items():
            differing = differing_fields(hashes, forwards.hashes.get(read, hashes))
            if read.seed == FIRST_SEED:
                on_other_samples |= differing
            else:
                on_a_second_read |= differing

        noise: set[str] = set()
        if not any(moved.may_feed_samples for moved in suspects):
            # A field that differs in every read, although nothing keeps changing, has a generator that we
            # cannot see. If its first reads agree, though, a stored sample is edited in place.
            noise |= forwards.unrepeatable & on_other_samples
        if (on_other_samples | on_a_second_read) - noise:
            # Before the history is blamed for the rest, two more copies show what differs without it.
            noise |= self._fields_that_copies_disagree_on(watch_forwards, forwards)
            noise |= self._fields_that_copies_disagree_on(watch_backwards, backwards)
        return _History(bool(on_other_samples - noise), bool(on_a_second_read - noise))

    def _fields_that_copies_disagree_on(self, task: Callable[..., Watched], first: Watched) -> set[str]:
        """Such a field is seeded by the system or the clock, so its differences prove nothing."""
        second = self._in_a_copy(task)
        fields: set[str] = set()
        for read, hashes in second.hashes.items():
            fields |= differing_fields(hashes, first.hashes.get(read, hashes))
        for read, hashes in second.third_round.items():
            fields |= differing_fields(hashes, first.third_round.get(read, hashes))
        return fields

    def _scratch(self, forwards: Watched) -> Iterator[Scratch]:
        if forwards.rewritten_files:
            # A name with the process's or the worker's id in it is another name in another worker.
            in_another_worker = self._in_a_copy(watch_forwards, SECOND_OF_TWO).rewritten_files
            for path, place in forwards.rewritten_files.items():
                if path in in_another_worker:
                    yield Scratch(path, place)
        for moved in forwards.moved:
            if moved.shared_buffer and moved.reaches_samples:
                yield Scratch(moved.path, moved.written_at, moved.shared_buffer == "by pickling")

    def _in_a_copy(self, task: Callable[..., Watched], worker: FakeWorker = _FIRST_OF_TWO) -> Watched:
        experiment = self._experiment
        answers = run_in_fake_workers(
            functools.partial(task, self._plan),
            self._loader,
            [worker],
            experiment.context,
            experiment.longest_wait,
            experiment.show_progress,
        )
        if worker not in answers:
            raise _NoAnswer
        return answers[worker]


def _without_repeats(groups: list[Any], is_batched: bool) -> list[Any]:
    """In a short epoch, the groups share indices. A repeat would be taken for another sample's read."""
    seen: set[str] = set()
    distinct = []
    for group in groups:
        indices = [index for index in (group if is_batched else [group]) if repr(index) not in seen]
        seen.update(map(repr, indices))
        if indices:
            distinct.append(indices if is_batched else group)
    return distinct
