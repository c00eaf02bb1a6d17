"""Turns what a script's first run saw into the loaders to tune."""

import statistics
from dataclasses import dataclass, field, replace

from loadertune.findings.script import BATCHES_REPLAYED, LOADER_REBUILT, LOADERS_SEEN, UNSUPPORTED
from loadertune.protocol.found import BuiltAs, Flag, FoundLoader, FoundLoaders, RunLength, TrainingStep
from loadertune.results import Ban, Finding
from loadertune.results.workload import ASSUMED_BATCHES, OwnReads
from loadertune.script.inside import steps
from loadertune.script.inside.devices import devices_in_use
from loadertune.script.inside.loaders import SeenLoader, length_of
from loadertune.script.inside.rehearsal.forecast import Forecast, Rehearsal
from loadertune.script.inside.rehearsal.stand_ins import Reads
from loadertune.target import Script
from loadertune.trial import internals
from loadertune.trial.timing.step import SimulatedStep
from loadertune.units import listed

_MOST_OTHERS = 3
_NEGLIGIBLE = 0.02  # A loader whose waits are less than this share of the training's time is not tuned.
_WORKER_START_SECONDS = 0.02  # Forking a worker from a training process and ending it takes about this long.
_FORWARD_SHARE = 1 / 3  # The backward pass has twice the operations of the forward pass.
_MOST_STEPS_A_BATCH = 8  # A second loader that gives a batch more rarely than this is not trained on.
_FIRST_STEPS = 2  # One validation this early is only a trial of the validation code.
_UNKNOWN_STEPS = 500  # We dare take this many steps where the script shows no end.
# The step of a job without an optimizer is a mean over this part of its batches, so that it includes the
# results that the job writes only now and then.
_PARTS_OF_A_JOB = 4
_FEWEST_BATCHES_IN_A_PART = 8
_REPLAYED = BATCHES_REPLAYED.finding(
    "The script keeps the batches of its first pass, in a list or through `itertools.cycle`, and trains on"
    " them again. These times cover that pass alone. Later steps gain nothing, and get no new order or"
    " augmentation."
)


@dataclass
class Observations:
    """Is made as the training loader is chosen, and filled in by the phases that follow."""

    script: Script
    training: SeenLoader
    stop_at: tuple[int, int]  # Later runs stop as the loader with this number begins this pass.
    why: str  # This says why that loader was chosen.
    learns: bool = True  # If it does not, `training` is the loader that its job spends the most time on.
    further_jobs: "list[Observations]" = field(default_factory=list)  # These are that job's other loaders.
    cuts: dict[tuple[int, int], int] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)
    length: RunLength = RunLength()
    rehearsal: Rehearsal | None = None
    framework_runs_loop: bool = False
    is_read_ahead: bool = False  # A thread of the script's fetches the training batches.
    is_replayed: bool = False  # The script keeps the first pass's batches, and reads no others.
    step_gaps: list[steps.Gap] = field(default_factory=list)  # These are from before any short epoch.
    copy_seconds: float = 0.0  # Copying a training batch to the device takes this long.
    flags: tuple[Flag, ...] = ()
    first_epochs_batches: int = 0
    epochs_ended: int = 0
    epochs_seen: int = 0  # These were followed to their very end, including validation.
    # For each other loader, this says how many epochs had ended each time that it was read.
    epochs_read_after: dict[SeenLoader, set[int]] = field(default_factory=dict)
    # For each loader that was read in the middle of an epoch, this has the training batches before each time.
    read_within_epochs: dict[SeenLoader, set[int]] = field(default_factory=dict)
    left_after: dict[SeenLoader, int] = field(default_factory=dict)  # The script took only so many batches.
    built_in_time: list[SeenLoader] = field(default_factory=list)  # These were alive as training began.
    # A framework validates with these, and takes this many batches from each if it takes fewer than all.
    frameworks_loaders: dict[SeenLoader, int | None] = field(default_factory=dict)
    first_pass: dict[SeenLoader, int] = field(default_factory=dict)  # Each one's first since training began.
    fed_at_will: set[SeenLoader] = field(default_factory=set)  # Their passes ended only when we said so.
    against_spawning: dict[SeenLoader, Finding | None] = field(default_factory=dict)
    changes: dict[SeenLoader, Finding | None] = field(default_factory=dict)  # These are to each dataset.
    own_reads: dict[SeenLoader, OwnReads] = field(default_factory=dict)
    # The steps with each other loader take this long over the whole run, by the loader's number.
    _other_steps_seconds: dict[int, float] = field(default_factory=dict)

    def takes_one_batch_a_pass(self) -> bool:
        return self.training.fetches < self.training.iterations

    def forecast(self) -> Forecast | None:
        return self.rehearsal.forecast if self.rehearsal else None

    def note_a_pass(self, used: SeenLoader) -> None:
        if used is not self.training and self.training.fetches_in_pass:
            self.read_within_epochs.setdefault(used, set()).add(self.training.fetches)

    def note_the_passes_left(self) -> None:
        """Is called as the script wants a training batch, by when it is done with any validation."""
        for used in self.first_pass:
            if used is not self.training and used.fetches_in_pass and used not in self.fed_at_will:
                self.left_after[used] = used.fetches_in_pass

    def found(self, loaders: list[SeenLoader], devices: set[str]) -> FoundLoaders:
        if not devices:
            # No step ran, but the script may have put its model on a device already.
            devices = devices_in_use() - {"cpu"}
        is_on_a_device = bool(devices - {"cpu"})
        training = self._training(is_on_a_device, self._findings(self.training), self.own_reads)
        notes = (*self.notes, *self._unseen_loaders(loaders))
        training = replace(training, findings=(*training.findings, *notes))
        others = [
            job._training(is_on_a_device, self._findings(job.training), self.own_reads)
            for job in self.further_jobs
        ]
        jobs = [job.training for job in (self, *self.further_jobs)]
        for used in loaders:
            if used not in jobs and not self.script.loader:
                neighbours = [seen for seen in loaders if seen.site.place == used.site.place]
                other = self._other(used, training, is_on_a_device, built_at_its_line=len(neighbours))
                if other:
                    others.append(other)
        others.sort(key=lambda other: other.site.place != training.site.place)

        if len(loaders) > 1 or not self.script.measures_step:
            names = listed([str(used) for used in loaders], most=8)
            message = (
                f"Loaders seen: {names}. The first tuned is {training.number}, {self.why}; --loader picks"
                " another."
            )
            training = replace(training, findings=(*training.findings, LOADERS_SEEN.finding(message)))
        if not self.script.is_checked:
            others = others[:_MOST_OTHERS]
        tuned = (training, *others)
        built = tuple(BuiltAs(used.site.place, used.settings()) for used in loaders)
        untuned = self._other_steps_seconds.keys() - {other.number for other in others}
        untuned_seconds = sum(self._other_steps_seconds[number] for number in untuned)
        return FoundLoaders(
            tuned,
            tuple(sorted(devices)),
            self.epochs_ended,
            flags=self.flags,
            built=built,
            untuned_seconds=untuned_seconds / (training.passes or 1),
            cuts=tuple(self.cuts.items()),
            needs_whole_passes=self.script.needs_whole_passes,
        )

    def _unseen_loaders(self, loaders: list[SeenLoader]) -> list[Finding]:
        forecast = self.forecast()
        if forecast is None or self.script.loader:
            return []
        built = {used.site.place for used in loaders}
        notes = []
        for place, reads in forecast.others.items():
            if isinstance(place, str) and place not in built and reads.is_sure:
                message = (
                    f"The loader at {place} was not tuned, since the script builds it only after"
                    f" {reads.starts[0]:,} batches. Build it before training begins."
                )
                notes.append(UNSUPPORTED.finding(message, level="note"))
        return notes

    def _training(
        self, is_on_a_device: bool, findings: tuple[Finding, ...], own_reads: dict[SeenLoader, OwnReads]
    ) -> FoundLoader:
        used = self.training
        gaps = self._training_gaps()
        plan = self._plan()
        epochs = plan.epochs
        passes_from = plan.source
        if self.is_replayed:
            epochs = 1
            passes_from = "its only pass over the loader"
            findings = (*findings, _REPLAYED)
        step = _step(gaps if self.learns else _in_parts(gaps), is_on_a_device, self.copy_seconds)
        if self.is_read_ahead:
            step = replace(step, overlap_seconds=step.seconds)
        can_be_fed = bool(gaps) and not self.takes_one_batch_a_pass()
        return FoundLoader(
            number=used.number,
            site=used.site,
            stop_at=self.stop_at,
            step=step,
            passes=epochs,
            passes_from=passes_from,
            batches=plan.batches,
            most_real_steps=self._steps_short_of_the_end() if can_be_fed else 0,
            cycle=steps.cycle_length(gaps),
            findings=findings,
            fed_from=self.stop_at[1],
            own_reads=own_reads.get(used, OwnReads()),
            learns=self.learns,
        )

    def _training_gaps(self) -> list[steps.Gap]:
        """Returns the gaps from the first in which the model learned, or those in which it did not."""
        gaps = self.step_gaps or self.training.gaps
        for place, gap in enumerate(gaps):
            if gap.learned:
                return gaps[place:]
        return [gap for gap in self.training.gaps if not gap.learned]

    def _batches_an_epoch(self) -> int | None:
        forecast = self.forecast()
        limits = (self.training.length, self.length.batches, forecast.batches_a_pass if forecast else None)
        return min(filter(None, limits), default=None)

    def _plan(self) -> RunLength:
        """Returns the run's epochs, the batches in each and, where they are known, the batches in all."""
        epochs = self.length.epochs
        batches = self._batches_an_epoch()
        source = self.length.source
        in_all = self.length.steps
        if in_all and self.length.counts_updates:
            in_all *= steps.cycle_length(self._training_gaps())
        if epochs and batches:
            in_all = min(in_all or epochs * batches, epochs * batches)

        forecast = self.forecast()
        if forecast and forecast.is_complete:
            rehearsed = forecast.batches_of_one_loader
            # A way out that the rehearsal could not follow may be the limit that a variable names.
            has_a_named_limit = forecast.may_end_sooner and self.length.counts_updates
            if rehearsed != in_all and not (has_a_named_limit and in_all and in_all < rehearsed):
                in_all = rehearsed
                source = forecast.source
        if in_all:
            epochs = max(1, round(in_all / (batches or in_all)))
            batches = min(batches or in_all, in_all)
        return RunLength(epochs, batches, in_all, source=source)

    def batches_in_all(self) -> int:
        """Where the script shows no number of epochs, this is for one."""
        plan = self._plan()
        return plan.steps or (plan.epochs or 1) * (plan.batches or ASSUMED_BATCHES)

    def _steps_short_of_the_end(self) -> int:
        plan = self._plan()
        limits = (self.length.steps, plan.steps or plan.batches)
        return min(filter(None, limits), default=_UNKNOWN_STEPS) - 1

    def _other(
        self, used: SeenLoader, training: FoundLoader, is_on_a_device: bool, built_at_its_line: int
    ) -> FoundLoader | None:
        """Describes a loader that validates, or that the answer's line or flag would change too."""
        gaps = [gap for gap in used.gaps if not gap.learned]
        also_trains = len(gaps) < len(used.gaps) / 2  # It is read beside the training loader, as in `zip`.
        forecast = self.forecast()
        reads = self._rehearsed_reads(used, built_at_its_line)
        batches = self.frameworks_loaders.get(used) or self.left_after.get(used)
        if forecast and reads:
            also_trains = also_trains and reads.batches >= forecast.main.batches / _MOST_STEPS_A_BATCH
            passes = forecast.passes_during(self.batches_in_all(), reads)
            passes_from = forecast.source
            batches = round(reads.batches / len(reads.starts))
            if batches >= (used.length or length_of(used.loader()) or ASSUMED_BATCHES):
                batches = None
        elif also_trains:
            passes = training.passes or 1
            passes_from = training.passes_from
            batches = None
        else:
            passes, passes_from = self._validation_passes(used, training, was_timed=bool(gaps))
        if also_trains:
            gaps = []
        batches_a_pass = batches or used.length or used.fetches_in_pass
        self._other_steps_seconds[used.number] = passes * batches_a_pass * steps.step_of(gaps).seconds

        shares_the_line = used.site.place == training.site.place
        may_share_a_flag = self.flags and (used.site.arguments or "timeout" not in used.site.takes)
        may_matter = passes > 0 and self._may_matter(used, gaps, passes, batches, training)
        if not (shares_the_line or may_share_a_flag or may_matter or self.script.is_checked):
            return None
        is_at_hand = used in self.built_in_time or used in self.frameworks_loaders
        if not is_at_hand and not used.iterations:
            return None

        if also_trains:
            step = training.step
        elif gaps:
            step = _step(gaps, is_on_a_device)
        else:
            step = TrainingStep(_FORWARD_SHARE * training.step.seconds)
        own_pass = self.first_pass.get(used, used.iterations)
        most_real_steps = self._most_validation_steps(used)
        if batches:
            most_real_steps = min(most_real_steps, batches - 1)
        return FoundLoader(
            number=used.number,
            site=used.site,
            stop_at=training.stop_at if is_at_hand else (used.number, own_pass),
            step=step,
            passes=max(1, passes),
            passes_from=passes_from if passes else "a guess",
            batches=batches,
            most_real_steps=most_real_steps,
            findings=self._findings(used),
            fed_from=own_pass,
            also_trains=also_trains,
            own_reads=self.own_reads.get(used, OwnReads()),
            learns=self.learns,
            after_batches=self.first_epochs_batches if used in self.read_within_epochs else 0,
        )

    def _rehearsed_reads(self, used: SeenLoader, built_at_its_line: int) -> Reads | None:
        """Returns None unless the rehearsal read this loader, and as often as the steps that really ran."""
        forecast = self.forecast()
        if forecast is None:
            return None
        reads = forecast.others.get(used)
        if reads is None and used.site.place in forecast.others:
            # The rehearsal could not tell this line's loaders apart, and added their passes up.
            reads = forecast.others[used.site.place].for_one_of(built_at_its_line)
        if reads is None:
            return None
        real_batches = self.first_epochs_batches or self.training.fetches
        rehearsed = {start for start in reads.starts if start < real_batches}
        seen = {start for start in self.read_within_epochs.get(used, ()) if start < real_batches}
        if abs(len(rehearsed) - len(seen)) > 1:
            return None
        was_seen_after_epochs = self.epochs_read_after.get(used, set()) - {0}
        if not reads.is_sure and was_seen_after_epochs and used not in self.read_within_epochs:
            return None
        return reads

    def _validation_passes(self, used: SeenLoader, training: FoundLoader, was_timed: bool) -> tuple[int, str]:
        """Returns how many passes the whole run would make over a loader, and how we know."""
        if used in self.frameworks_loaders:
            return self.length.validations or 0, self.length.source
        within_epochs = sorted(self.read_within_epochs.get(used, ()))
        if len(within_epochs) > 1 or (within_epochs and within_epochs[0] > _FIRST_STEPS):
            between = within_epochs[-1] - (within_epochs[-2] if within_epochs[1:] else 0)
            return self.batches_in_all() // between, f"one after every {between} training batches"
        read_after = self.epochs_read_after.get(used, set())
        validations = len(read_after - {0})
        if not validations:
            passes = 1 if read_after and was_timed else 0
            return passes, "one was seen"
        epochs = max(self.epochs_seen, *read_after)
        passes = max(1, round((training.passes or 1) * validations / epochs))
        if epochs == 1:
            return passes, "one after the first epoch"
        return passes, f"{validations} in the first {epochs} epochs"

    def _most_validation_steps(self, used: SeenLoader) -> int:
        if used not in self.fed_at_will or not self.script.measures_step:
            return 0
        if used.keeps_its_iterator:
            return used.length or 0
        return _UNKNOWN_STEPS

    def _may_matter(
        self, used: SeenLoader, gaps: list[steps.Gap], passes: int, batches: int | None, training: FoundLoader
    ) -> bool:
        """Returns False if even a high estimate of this loader's waits is negligible beside training."""
        training_gaps = self.step_gaps or self.training.gaps
        if not gaps or not training_gaps:
            return True
        loader = used.loader()
        if loader is not None and loader.num_workers > 0 and internals.shares_by_file_system():
            return True  # However quick its workers are, they take open files that training may need.
        workers = 1 if loader is None else max(1, loader.num_workers)
        batches = batches or used.length or length_of(loader) or ASSUMED_BATCHES
        longest_wait = max(gap.waited for gap in gaps)
        waits = passes * longest_wait * (1 + batches / workers)
        if loader is not None and not loader.persistent_workers:
            # Many workers may have a short pass ready at once, and yet take long to start and to end.
            waits += passes * loader.num_workers * _WORKER_START_SECONDS

        seconds_a_batch = training.step.seconds + statistics.median(gap.waited for gap in training_gaps)
        training_seconds = seconds_a_batch * (training.passes or 1) * (training.batches or ASSUMED_BATCHES)
        return waits > _NEGLIGIBLE * training_seconds

    def _findings(self, used: SeenLoader) -> tuple[Finding, ...]:
        findings = (self.changes.get(used), self.against_spawning.get(used), _against_persisting(used))
        return tuple(finding for finding in findings if finding)


def _in_parts(gaps: list[steps.Gap]) -> list[steps.Gap]:
    batches = len(gaps) // _PARTS_OF_A_JOB
    return steps.in_cycles_of(batches, gaps) if batches >= _FEWEST_BATCHES_IN_A_PART else gaps


def _step(gaps: list[steps.Gap], is_on_a_device: bool, copy_seconds: float = 0.0) -> TrainingStep:
    step = steps.step_of(gaps)
    seconds = max(step.seconds / 2, step.seconds - copy_seconds)  # Trials copy each batch themselves.
    cores = step.cores
    if is_on_a_device:
        cores = min(1.0, cores)  # One thread launches its kernels, or spins as it waits for them.
    return replace(
        step,
        seconds=seconds,
        copy_seconds=step.seconds - seconds,
        cores=cores,
        products=SimulatedStep.products_for(seconds, cores),
        overlap_seconds=min(seconds, step.overlap_seconds),
    )


def _against_persisting(used: SeenLoader) -> Finding | None:
    loader = used.loader()
    persists_already = used.keeps_its_iterator or (loader is not None and loader.persistent_workers)
    if persists_already or not used.built_each_epoch:
        return None
    message = (
        f"The loader at {used.site.place} is built anew each epoch, so its workers cannot persist. Build"
        " it before the loop to save their starts."
    )
    return LOADER_REBUILT.finding(message, bans=[Ban(persistent=True)])
