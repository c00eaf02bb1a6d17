"""Finds the state that reading samples changes, and works out whether each change affects the samples.

Fresh copies of the dataset read a few groups of samples while their state is compared (see watching.py). Each
copy is a short-lived process that pretends to be a worker. Most datasets change nothing, and need only one
copy. The copies run one after another, since no real epoch reads one index in two processes at once.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from loadertune.analysis.flow import ignores_its_index
from loadertune.checks.changing_state.probe.read_backs import ReadBacks
from loadertune.checks.changing_state.probe.sorting import ChangedValue
from loadertune.checks.changing_state.probe.watching import (
    FEWEST_GROUPS,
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
# If a sample takes longer than this, each group of indices is cut down to one index.
_SLOW_SAMPLE_SECONDS = 0.05
_ROUNDS = 3  # A copy reads its groups in three rounds, which share the experiment's time.


class _NoAnswer(Exception):
    """A copy of the dataset failed, or did not answer in time."""


@dataclass(frozen=True)
class _History:
    """Says in which ways samples were seen to depend on what had been read before them."""

    on_other_samples: bool = False  # True if a sample depends on which other samples were read earlier.
    on_a_second_read: bool = False  # True if a sample depends on whether it has been read before.


class StateProbe(Probe):
    """Measures what state loading a sample changes, in fresh copies of the dataset."""

    def experiment(self, probed: ProbedLoader, experiment: Experiment) -> StateReport:
        """Returns a report on the state that loading changes. It is incomplete if a dataset's copy fails."""
        with quickest_like(experiment.context, probed.loader, __name__) as context:
            with_quick_starts = replace(experiment, context=context)
            try:
                return _Investigation(probed.loader, with_quick_starts).run()
            except _NoAnswer:
                return StateReport(is_complete=False)


class _Investigation:
    """Runs as many copies of the dataset as it takes to explain each change that reading makes."""

    def __init__(self, loader: Any, experiment: Experiment) -> None:
        self._loader = loader
        self._experiment = experiment
        self._state = SampleState(loader.dataset, loader.collate_fn)
        is_batched = loader.batch_sampler is not None
        groups = _without_repeats(experiment.groups, is_batched)
        if is_batched and experiment.sample_seconds > _SLOW_SAMPLE_SECONDS:
            groups = [group[:1] for group in groups]
        self._plan = Plan(loader.collate_fn, is_batched, groups, experiment.seconds / _ROUNDS)

    def run(self) -> StateReport:
        """Returns a report of the state that loading changes in ways that matter with workers.

        That includes the files and buffers that every sample overwrites.
        """
        forwards = self._run_in_a_copy(watch_forwards)
        # Later copies must read exactly as many groups as the first did.
        self._plan = replace(self._plan, count=forwards.count or None)
        self._blame_counters_for_drift(forwards)
        history = self._find_dependence_on_history(forwards)
        changes = list(self._unexplained_changes(forwards.changed_values, history))

        only_second_reads_differ = history.on_a_second_read and not history.on_other_samples
        has_a_known_cause = any(change.effect in SEEN_IN_SAMPLES for change in changes)
        if only_second_reads_differ and not has_a_known_cause and self._should_repeat(forwards):
            changes.append(Change("", Effect.CHANGES_A_SECOND_READ))
        counts_passes = any(value.counts_passes for value in forwards.changed_values)
        scratch = tuple(self._find_scratch(forwards))
        return StateReport(tuple(changes), scratch, counts_passes)

    def _unexplained_changes(self, all_values: list[ChangedValue], history: _History) -> Iterator[Change]:
        """Yields a `Change` for each changed value that affects the samples, or that other code reads.

        `history` says in which ways samples were seen to depend on earlier reads.
        """
        read_backs = ReadBacks(self._loader, self._state, self._experiment.is_a_script)
        for value in all_values:
            effect = self._effect_of(value, history, all_values)
            change = Change(value.path, effect, value.written_at, was_seen=value.was_seen)
            # Other code may safely read a cache, since an empty cache gives it the same values as a full one.
            is_filled_once = value.reaches_samples and not value.keeps_changing
            is_a_cache = is_filled_once and effect is Effect.NONE_ON_SAMPLES
            if value.is_the_users and not is_a_cache:
                change = replace(change, read_back_at=read_backs.place_that_reads(value))
            if effect in _FEEDING_EFFECTS:
                change = replace(change, sample_read_at=read_backs.place_that_reads_a_sample(value))

            if effect is not Effect.NONE_ON_SAMPLES or change.read_back_at:
                yield change
            else:
                logger.debug("Reading changes %s, but no sample and no other code needs it.", value.path)

    def _should_repeat(self, forwards: Watched) -> bool:
        """Returns True if reading the same samples again is expected to give the same values.

        That holds for every map-style dataset. A stream whose state advances, such as one that counts its
        passes, may rightly give other samples in each pass.
        """
        return bool(self._plan.groups) or not forwards.something_advances

    def _blame_counters_for_drift(self, forwards: Watched) -> None:
        """Marks the counters as affecting samples, if samples change between reads for no other known reason.

        A counter here is any value that changes with every read. This covers a dependence that the analysis
        of the source has missed. `forwards` is what the first copy of the dataset saw, and is updated in
        place.
        """
        all_values = forwards.changed_values
        if not forwards.unrepeatable or any(value.may_feed_samples for value in all_values):
            return
        counters = [value for value in all_values if value.was_seen and value.keeps_changing]
        if not counters or not self._plan.groups:
            return
        # A field that a counter drives changes in the same way in every copy, unlike a truly random one.
        random_fields = self._fields_that_copies_disagree_on(watch_forwards, forwards)
        if forwards.unrepeatable - random_fields:
            blamed = [replace(counter, reaches_samples=True) for counter in counters]
            others = [value for value in all_values if value not in counters]
            forwards.changed_values = blamed + others

    def _effect_of(self, value: ChangedValue, history: _History, all_values: list[ChangedValue]) -> Effect:
        """Decides what effect one changed value has on the samples. `all_values` has every changed value."""
        if value.shrinks and value.reaches_samples:
            return Effect.STORES_A_SHARE
        if not value.reaches_samples or value.starts_afresh:
            return Effect.NONE_ON_SAMPLES
        if value.counts_passes:
            if value.is_a_number and value.is_the_users:
                return Effect.COUNTS_EPOCHS
            return Effect.NONE_ON_SAMPLES

        # If some value keeps changing, as a counter does, then a cache beside that value is not to blame.
        has_a_likelier_cause = any(other.may_feed_samples and other.was_seen for other in all_values)
        is_to_blame = value.was_seen and (value.keeps_changing or not has_a_likelier_cause)
        if is_to_blame and (history.on_other_samples or history.on_a_second_read):
            if value.keeps_changing and self._ignores_the_index():
                return Effect.REPLACES_THE_INDEX
            if history.on_other_samples or value.is_a_number:
                return Effect.FEEDS_SAMPLES
            return Effect.CHANGES_A_SECOND_READ
        if value.keeps_changing:
            return Effect.MAY_FEED_SAMPLES
        return Effect.NONE_ON_SAMPLES

    def _ignores_the_index(self) -> bool:
        """Returns True if the dataset's `__getitem__`, or one that the user wrote, never uses its index."""
        getitems = [method for name, method in self._state.methods if name == "__getitem__"]
        own = getattr(type(self._loader.dataset), "__getitem__", None)
        users = [method for method in getitems if method is own or method in self._state.users_functions]
        is_map_style = bool(self._plan.groups)
        return is_map_style and any(ignores_its_index(method.__code__) for method in users)

    def _find_dependence_on_history(self, forwards: Watched) -> _History:
        """Finds out whether samples depend on earlier reads, by having a second copy read them backwards.

        `forwards` is what the first copy of the dataset saw, reading the same samples in their normal order.
        """
        suspects = [value for value in forwards.changed_values if value.was_seen and value.reaches_samples]
        has_unexplained_repeats = bool(forwards.unrepeatable) and self._should_repeat(forwards)
        if not suspects and not has_unexplained_repeats:
            return _History()
        if not forwards.is_comparable or forwards.count < FEWEST_GROUPS:
            return _History()
        backwards = self._run_in_a_copy(watch_backwards)
        on_other_samples: set[str] = set()
        on_a_second_read = set(forwards.unrepeatable)
        for read, hashes in backwards.hashes.items():
            differing = differing_fields(hashes, forwards.hashes.get(read, hashes))
            if read.seed == FIRST_SEED:
                on_other_samples |= differing
            else:
                on_a_second_read |= differing

        noise: set[str] = set()
        if not any(value.may_feed_samples for value in suspects):
            # A field that differs in every read, although nothing keeps changing, has a generator that we
            # cannot see. If its first reads agree, though, a stored sample is edited in place.
            noise |= forwards.unrepeatable & on_other_samples
        if (on_other_samples | on_a_second_read) - noise:
            # Before the history is blamed for the rest, two more copies show what differs without it.
            noise |= self._fields_that_copies_disagree_on(watch_forwards, forwards)
            noise |= self._fields_that_copies_disagree_on(watch_backwards, backwards)
        return _History(bool(on_other_samples - noise), bool(on_a_second_read - noise))

    def _fields_that_copies_disagree_on(self, task: Callable[..., Watched], first: Watched) -> set[str]:
        """Runs `task` in a fresh copy of the dataset, and returns the sample fields that differ from `first`.

        Both copies made the same reads with the same seeds. So such a field is seeded by the system or the
        clock, and its differences prove nothing.
        """
        second = self._run_in_a_copy(task)
        fields: set[str] = set()
        for read, hashes in second.hashes.items():
            fields |= differing_fields(hashes, first.hashes.get(read, hashes))
        for read, hashes in second.third_round.items():
            fields |= differing_fields(hashes, first.third_round.get(read, hashes))
        return fields

    def _find_scratch(self, forwards: Watched) -> Iterator[Scratch]:
        """Yields each file or buffer that every read overwrites, and that workers would have in common."""
        if forwards.rewritten_files:
            # A name with the process's or the worker's id in it is another name in another worker.
            in_another_worker = self._run_in_a_copy(watch_forwards, SECOND_OF_TWO).rewritten_files
            for path, place in forwards.rewritten_files.items():
                if path in in_another_worker:
                    yield Scratch(path, place)
        for value in forwards.changed_values:
            if value.shared_buffer and value.reaches_samples:
                is_shared_only_by_pickling = value.shared_buffer == "by pickling"
                yield Scratch(value.path, value.written_at, is_shared_only_by_pickling)

    def _run_in_a_copy(self, task: Callable[..., Watched], worker: FakeWorker = _FIRST_OF_TWO) -> Watched:
        """Runs `task` in a new process that pretends to be `worker`, and returns the task's result.

        That process has a fresh copy of the dataset. This raises `_NoAnswer` if it fails or takes too long.
        """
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
    """Returns the groups of indices without any index that an earlier group has.

    In a short epoch, the groups have indices in common. A repeated index would be mistaken for the first read
    of another sample.
    """
    seen: set[str] = set()
    distinct = []
    for group in groups:
        indices = group if is_batched else [group]
        new_indices = [index for index in indices if repr(index) not in seen]
        seen.update(map(repr, new_indices))
        if not new_indices:
            continue
        if is_batched:
            distinct.append(new_indices)
        else:
            distinct.append(group)
    return distinct
