"""Turns what a script's first run saw into the loaders to tune."""

import math
import statistics
from dataclasses import dataclass, field, replace

from loadertune.execution.trial_process.step import SimulatedStep
from loadertune.model.found import BuiltAs, Flag, FoundLoader, FoundLoaders, RunLength, TrainingStep
from loadertune.model.target import Script
from loadertune.model.units import listed
from loadertune.results import Ban, Finding
from loadertune.results.workload import ASSUMED_BATCHES
from loadertune.script import steps
from loadertune.script.loaders import SeenLoader, length_of

_MOST_OTHERS = 3
_NEGLIGIBLE = 0.02  # of the training's time, for all that another loader waits
_FORWARD_SHARE = 1 / 3  # of a training step, since the backward pass has twice the operations
_UNKNOWN_STEPS = 500  # that we dare take where the script shows no end
_REPLAYED = Finding(
    "batches-replayed",
    "The script keeps the batches of its first pass, in a list or through `itertools.cycle`, and trains on"
    " them again. These times cover that pass alone. Later steps gain nothing, and get no new order or"
    " augmentation.",
    "problem",
)


def _most_steps(length: RunLength, batches: int | None) -> int:
    """Short of the run's last batch."""
    batches = min(filter(None, (batches, length.batches)), default=None)
    limits = filter(None, (length.steps, batches and batches * (length.epochs or 1)))
    return min(limits, default=_UNKNOWN_STEPS) - 1


@dataclass
class Observations:
    script: Script
    training: SeenLoader
    stop_at: tuple[int, int]
    why: str  # that one was chosen
    epochs_read_after: dict[SeenLoader, set[int]]  # how many had ended, each time that it was read
    length: RunLength = RunLength()
    has_a_trainer: bool = False
    is_replayed: bool = False  # the script keeps the first pass's batches, and reads no other
    step_gaps: list[steps.Gap] = field(default_factory=list)
    copy_seconds: float = 0.0  # of a training batch to the device
    flags: tuple[Flag, ...] = ()
    epochs_ended: int = 0
    epochs_seen: int = 0  # to their very end, validation and all
    built_in_time: list[SeenLoader] = field(default_factory=list)  # and alive, as training began
    frameworks_loaders: list[SeenLoader] = field(default_factory=list)
    first_pass: dict[SeenLoader, int] = field(default_factory=dict)  # since training began
    fed_at_will: set[SeenLoader] = field(default_factory=set)  # its passes ended only when we said so
    against_spawning: dict[SeenLoader, Finding | None] = field(default_factory=dict)
    changes: dict[SeenLoader, Finding | None] = field(default_factory=dict)  # to its dataset

    def takes_one_batch_a_pass(self) -> bool:
        return self.training.fetches < self.training.iterations

    def found(self, loaders: list[SeenLoader], devices: set[str]) -> FoundLoaders:
        is_on_a_device = bool(devices - {"cpu"})
        training = self._training(is_on_a_device)
        candidates = [] if self.script.loader else [used for used in loaders if used is not self.training]
        others = [found for used in candidates if (found := self._other(used, training, is_on_a_device))]
        others.sort(key=lambda other: other.site.place != training.site.place)
        tuned = training, *others[:_MOST_OTHERS]
        if len(loaders) > 1 or not self.script.measures_step:
            message = (
                f"Loaders seen: {listed(list(map(str, loaders)), most=8)}. The first tuned is"
                f" {training.number}, {self.why}; --loader picks another."
            )
            tuned = (
                replace(training, findings=(*training.findings, Finding("loaders-seen", message))),
                *tuned[1:],
            )
        built = tuple(BuiltAs(used.site.place, used.settings()) for used in loaders)
        return FoundLoaders(tuned, tuple(sorted(devices)), self.epochs_ended, flags=self.flags, built=built)

    def _training(self, is_on_a_device: bool) -> FoundLoader:
        used, length, gaps = self.training, self.length, self.step_gaps or self.training.gaps
        gaps = gaps[next((place for place, gap in enumerate(gaps) if gap.learned), 0) :]
        gaps = [gap for gap in used.gaps if not gap.learned] if not any(g.learned for g in gaps) else gaps
        epochs, batches = length.epochs, min(filter(None, (used.length, length.batches)), default=None)
        in_all = length.steps and length.steps * (steps.cycle_length(gaps) if length.counts_updates else 1)
        if in_all and in_all < (epochs or math.inf) * (batches or math.inf):
            epochs, batches = max(1, round(in_all / (batches or in_all))), min(batches or in_all, in_all)
        findings = self._findings(used)
        if self.is_replayed:
            epochs, length = 1, replace(length, source="its only pass over the loader")
            findings = (*findings, _REPLAYED)
        return FoundLoader(
            used.number,
            used.site,
            self.stop_at,
            _step(gaps, is_on_a_device, self.copy_seconds),
            epochs,
            length.source,
            batches,
            _most_steps(length, used.length) if gaps and not self.takes_one_batch_a_pass() else 0,
            steps.cycle_length(gaps),
            findings,
        )

    def _other(self, used: SeenLoader, training: FoundLoader, is_on_a_device: bool) -> FoundLoader | None:
        """One that validates, or that the answer's line or flag would change too."""
        gaps = [gap for gap in used.gaps if not gap.learned]
        shares_the_line = used.site.place == training.site.place
        is_at_hand = used in self.built_in_time or used in self.frameworks_loaders
        after = self.epochs_read_after.get(used, set())
        trains = len(gaps) < len(used.gaps) / 2
        if trains:  # beside the training loader, as in zip()
            passes, source, gaps = training.passes or 1, training.passes_from, []
        elif used in self.frameworks_loaders:
            passes, source = self.length.validations or 0, self.length.source
        elif seen := max(self.epochs_seen, *after, 0) if after - {0} else 0:
            passes = max(1, round((training.passes or 1) * len(after - {0}) / seen))
            source = (
                f"{len(after - {0})} in the first {seen} epochs" if seen > 1 else "one after the first epoch"
            )
        else:
            passes, source = int(bool(after and gaps)), "one was seen"
        may_share_a_flag = self.flags and (used.site.arguments or "timeout" not in used.site.takes)
        if not (
            shares_the_line or may_share_a_flag or (passes and self._may_matter(used, gaps, passes, training))
        ):
            return None
        if not (is_at_hand or used.iterations):
            return None
        step = _step(gaps, is_on_a_device) if gaps else TrainingStep(_FORWARD_SHARE * training.step.seconds)
        own_pass = used.number, self.first_pass.get(used, used.iterations)
        can_be_fed = used in self.fed_at_will and self.script.measures_step
        return FoundLoader(
            used.number,
            used.site,
            training.stop_at if is_at_hand else own_pass,
            training.step if trains else step,
            max(1, passes),
            source if passes else "a guess",
            None if used.length or not used.fetches_in_pass else used.fetches_in_pass,
            most_real_steps=can_be_fed * (used.length or 0 if used.keeps_its_iterator else _UNKNOWN_STEPS),
            findings=self._findings(used),
            fed_from=own_pass[1],
            also_trains=trains,
        )

    def _may_matter(
        self, used: SeenLoader, gaps: list[steps.Gap], passes: int, training: FoundLoader
    ) -> bool:
        loader, own = used.loader(), self.step_gaps or self.training.gaps
        if not gaps or not own:
            return True
        longest, workers = max(gap.waited for gap in gaps), loader.num_workers if loader is not None else 1
        waits = (
            passes * longest * (1 + (used.length or length_of(loader) or ASSUMED_BATCHES) / max(1, workers))
        )
        each = training.step.seconds + statistics.median(gap.waited for gap in own)
        return waits > _NEGLIGIBLE * each * (training.passes or 1) * (training.batches or ASSUMED_BATCHES)

    def _findings(self, used: SeenLoader) -> tuple[Finding, ...]:
        return tuple(
            filter(None, (self.changes.get(used), self.against_spawning.get(used), _against_persisting(used)))
        )


def _step(gaps: list[steps.Gap], is_on_a_device: bool, copy_seconds: float = 0.0) -> TrainingStep:
    """The CPU spins as it waits for a device, which is no work that a worker could delay."""
    seconds, cores, batches = steps.step_of(gaps)
    seconds, cores = max(seconds / 2, seconds - copy_seconds), 0.0 if is_on_a_device else cores
    return TrainingStep(seconds, cores, batches, SimulatedStep.products_for(seconds, cores))


def _against_persisting(used: SeenLoader) -> Finding | None:
    loader = used.loader()
    if (
        not used.built_each_epoch
        or used.keeps_its_iterator
        or (loader is not None and loader.persistent_workers)
    ):
        return None
    message = (
        f"The loader at {used.site.place} is built anew each epoch, so its workers cannot persist. Build"
        " it before the loop to save their starts."
    )
    return Finding("loader-rebuilt", message, bans=(Ban(persistent=True),))
