"""Turns what was observed in a script's first run into the list of loaders to tune.

For each loader, the supervisor needs the step that follows a batch, how often the whole run reads the loader,
and where a later run can stop the script to take it.
"""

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

_MOST_OTHERS = 3  # At most this many loaders are tuned besides the training loader.
_NEGLIGIBLE = 0.02  # A loader whose waits are less than this share of the training's time is not tuned.
_WORKER_START_SECONDS = 0.02  # Forking a worker from a training process and ending it takes about this long.
_FORWARD_SHARE = 1 / 3  # The backward pass has twice the operations of the forward pass.
_MOST_STEPS_A_BATCH = 8  # A second loader that gives a batch more rarely than this is not trained on.
_FIRST_STEPS = 2  # One validation this early is only a trial of the validation code.
_UNKNOWN_STEPS = 500  # A later run may take this many steps if the script's length is unknown.
# The step of a job without an optimizer is a mean over this part of its batches, so that it includes the
# results that the job writes only now and then.
_PARTS_OF_A_JOB = 4
_FEWEST_BATCHES_IN_A_PART = 8
_REPLAYED = BATCHES_REPLAYED.finding(
    "The script keeps the batches of its first pass, in a list or through `itertools.cycle`, and trains on"
    " them again. These times cover that pass alone. Later steps gain nothing, and get no new order or"
    " augmentation."
)


@dataclass(frozen=True)
class _Usage:
    """How the whole run reads a loader other than the training loader."""

    passes: int
    passes_from: str  # This tells the user how the number of passes is known.
    batches: int | None  # This is the number in a pass, if the script takes fewer than the loader has.
    also_trains: bool  # True if it is read beside the training loader, as in `zip`.


@dataclass
class Observations:
    """Everything that a script's first run has shown about its training loader and its other loaders.

    It is created when the training loader is chosen, and the phases that follow fill it in.
    """

    script: Script
    training: SeenLoader
    stop_at: tuple[int, int]  # Later runs stop as the loader with this number begins this pass.
    why: str  # This says why that loader was chosen.
    # False for a script that never trains. `training` is then the loader that it spends the most time on,
    # and `further_jobs` describes its other loaders.
    learns: bool = True
    further_jobs: "list[Observations]" = field(default_factory=list)
    # For each pass that we cut before training, by loader number and pass number, this has its batches.
    cuts: dict[tuple[int, int], int] = field(default_factory=dict)
    notes: list[Finding] = field(default_factory=list)
    length: RunLength = RunLength()
    rehearsal: Rehearsal | None = None
    framework_runs_loop: bool = False
    is_read_ahead: bool = False  # A thread of the script's fetches the training batches.
    is_replayed: bool = False  # The script keeps the first pass's batches, and reads no others.
    # These are from before we cut any epoch short.
    first_epoch_timings: list[steps.StepTiming] = field(default_factory=list)
    copy_seconds: float = 0.0  # Copying a training batch to the device takes this long.
    flags: tuple[Flag, ...] = ()
    first_epochs_batches: int = 0
    epochs_ended: int = 0
    epochs_seen: int = 0  # These were followed to their very end, including validation.
    # For each other loader, this says how many epochs had ended each time that it was read.
    epochs_read_after: dict[SeenLoader, set[int]] = field(default_factory=dict)
    # For each loader that was read in the middle of an epoch, this has the training batches before each time.
    read_within_epochs: dict[SeenLoader, set[int]] = field(default_factory=dict)
    # For each loader whose pass the script left early by itself, this has the batches that it took.
    batches_before_break: dict[SeenLoader, int] = field(default_factory=dict)
    built_before_training: list[SeenLoader] = field(default_factory=list)
    # A framework validates with these, and takes this many batches from each if it takes fewer than all.
    frameworks_loaders: dict[SeenLoader, int | None] = field(default_factory=dict)
    # For each loader, this has the number of its first pass since training began.
    first_pass: dict[SeenLoader, int] = field(default_factory=dict)
    cut_by_us: set[SeenLoader] = field(default_factory=set)  # The passes of these went on until we cut them.
    # For each loader, these have the reason why its workers cannot be spawned, the script's change to its
    # dataset, and the script's own reads of its samples.
    against_spawning: dict[SeenLoader, Finding | None] = field(default_factory=dict)
    changes: dict[SeenLoader, Finding | None] = field(default_factory=dict)
    own_reads: dict[SeenLoader, OwnReads] = field(default_factory=dict)
    # The steps with each other loader take this long over the whole run, by the loader's number.
    _other_steps_seconds: dict[int, float] = field(default_factory=dict)

    def takes_one_batch_a_pass(self) -> bool:
        """Return True if the script starts a new pass for each batch, as with `next(iter(loader))`."""
        return self.training.fetches < self.training.iterations

    def forecast(self) -> Forecast | None:
        """Return the prediction of how the whole run reads each loader, or None if there is none."""
        return self.rehearsal.forecast if self.rehearsal else None

    def note_a_pass(self, seen_loader: SeenLoader) -> None:
        """Record that a pass over another loader begins in the middle of a training epoch, if it does.

        The training batches between such passes show how often the script validates.
        """
        if seen_loader is not self.training and self.training.fetches_in_pass:
            self.read_within_epochs.setdefault(seen_loader, set()).add(self.training.fetches)

    def note_the_passes_left(self) -> None:
        """Record how many batches the script took from each other loader whose pass it left unfinished.

        A script may validate on only the first few batches, and then `break`. This is called when the script
        asks for a training batch, by which time it is done with any validation.
        """
        for seen_loader in self.first_pass:
            if (
                seen_loader is not self.training
                and seen_loader.fetches_in_pass
                and seen_loader not in self.cut_by_us
            ):
                self.batches_before_break[seen_loader] = seen_loader.fetches_in_pass

    def found(self, loaders: list[SeenLoader], devices: set[str]) -> FoundLoaders:
        """Return the result of the script's first run: its training loader, and others worth tuning.

        `loaders` are all that the script has built, and `devices` are those that hold its model.
        """
        if not devices:
            # No step ran, but the script may have put its model on a device already.
            devices = devices_in_use() - {"cpu"}
        is_on_a_device = bool(devices - {"cpu"})
        training = self._describe_training_loader(
            is_on_a_device, self._findings(self.training), self.own_reads
        )
        notes = (*self.notes, *self._notes_on_unbuilt_loaders(loaders))
        training = replace(training, findings=(*training.findings, *notes))
        others = self._describe_other_loaders(loaders, training, is_on_a_device)

        if len(loaders) > 1 or not self.script.measures_step:
            names = listed([str(seen_loader) for seen_loader in loaders], most=8)
            message = (
                f"Loaders seen: {names}. Loader {training.number} was taken as the main one, {self.why}. To"
                " choose another, give --loader."
            )
            training = replace(training, findings=(*training.findings, LOADERS_SEEN.finding(message)))
        if not self.script.is_checked:
            others = others[:_MOST_OTHERS]

        built = tuple(BuiltAs(seen_loader.site.place, seen_loader.settings()) for seen_loader in loaders)
        tuned_numbers = {other.number for other in others}
        untuned_numbers = self._other_steps_seconds.keys() - tuned_numbers
        untuned_seconds = sum(self._other_steps_seconds[number] for number in untuned_numbers)
        return FoundLoaders(
            tuned=(training, *others),
            devices=tuple(sorted(devices)),
            epochs_ended=self.epochs_ended,
            flags=self.flags,
            built=built,
            untuned_seconds=untuned_seconds / (training.passes or 1),
            cuts=tuple(self.cuts.items()),
            needs_whole_passes=self.script.needs_whole_passes,
        )

    def _describe_other_loaders(
        self, loaders: list[SeenLoader], training: FoundLoader, is_on_a_device: bool
    ) -> list[FoundLoader]:
        """Describe each loader worth tuning besides the training loader, such as a validation loader.

        Those that are built at the same line of source as the training loader come first, since an edit of
        that line changes them too.
        """
        others = []
        described = [self.training]
        for job in self.further_jobs:
            findings = self._findings(job.training)
            others.append(job._describe_training_loader(is_on_a_device, findings, self.own_reads))
            described.append(job.training)

        for seen_loader in loaders:
            if seen_loader in described or self.script.loader:
                continue
            neighbours = [other for other in loaders if other.site.place == seen_loader.site.place]
            other = self._describe_other_loader(seen_loader, training, is_on_a_device, len(neighbours))
            if other:
                others.append(other)
        others.sort(key=lambda other: other.site.place != training.site.place)
        return others

    def _notes_on_unbuilt_loaders(self, loaders: list[SeenLoader]) -> list[Finding]:
        """Return a note for each loader that the script would build only later than we stopped it."""
        forecast = self.forecast()
        if forecast is None or self.script.loader:
            return []
        built = {seen_loader.site.place for seen_loader in loaders}
        notes = []
        for place, reads in forecast.others.items():
            if isinstance(place, str) and place not in built and reads.is_sure:
                message = (
                    f"The loader at {place} was not tuned, since the script builds it only after"
                    f" {reads.starts[0]:,} batches. Build it before training begins."
                )
                notes.append(UNSUPPORTED.finding(message, level="note"))
        return notes

    def _describe_training_loader(
        self, is_on_a_device: bool, findings: tuple[Finding, ...], own_reads: dict[SeenLoader, OwnReads]
    ) -> FoundLoader:
        """Return what is needed to tune the training loader without the rest of the script.

        That includes the time of its step, the number of epochs and batches, and the point at which a later
        run stops the script to take the loader.
        """
        seen_loader = self.training
        timings = self._training_timings()
        plan = self._plan()
        epochs = plan.epochs
        passes_from = plan.source
        if self.is_replayed:
            epochs = 1
            passes_from = "its only pass over the loader"
            findings = (*findings, _REPLAYED)
        timings_to_use = timings if self.learns else _in_parts(timings)
        step = _training_step(timings_to_use, is_on_a_device, self.copy_seconds)
        if self.is_read_ahead:
            step = replace(step, overlap_seconds=step.seconds)
        most_real_steps = 0
        if timings and not self.takes_one_batch_a_pass():
            most_real_steps = self._most_training_steps()
        return FoundLoader(
            number=seen_loader.number,
            site=seen_loader.site,
            stop_at=self.stop_at,
            step=step,
            passes=epochs,
            passes_from=passes_from,
            batches=plan.batches,
            most_real_steps=most_real_steps,
            cycle=steps.cycle_length(timings),
            findings=findings,
            fed_from=self.stop_at[1],
            own_reads=own_reads.get(seen_loader, OwnReads()),
            learns=self.learns,
        )

    def _training_timings(self) -> list[steps.StepTiming]:
        """Return the training loader's step timings, from the first with a backward pass or optimizer step.

        If there is no such step, as in an inference job, the timings of its other steps are returned.
        """
        timings = self.first_epoch_timings or self.training.timings
        for place, timing in enumerate(timings):
            if timing.learned:
                return timings[place:]
        return [timing for timing in self.training.timings if not timing.learned]

    def _batches_an_epoch(self) -> int | None:
        """Return the smallest known limit on the batches in a training epoch, or None if none is known."""
        limits = [self.training.length, self.length.batches]
        forecast = self.forecast()
        if forecast:
            limits.append(forecast.batches_a_pass)
        known_limits = [limit for limit in limits if limit]
        return min(known_limits, default=None)

    def _plan(self) -> RunLength:
        """Return the run's epochs, the batches in each and, where they are known, the batches in all.

        The figures come from the script's loops, variables and flags. A dry run of its loops overrides them,
        if that got to the end of training.
        """
        epochs = self.length.epochs
        batches = self._batches_an_epoch()
        source = self.length.source
        in_all = self.length.steps
        if in_all and self.length.counts_updates:
            in_all *= steps.cycle_length(self._training_timings())
        if epochs and batches:
            in_all = min(in_all or epochs * batches, epochs * batches)

        forecast = self.forecast()
        if forecast and forecast.is_complete:
            rehearsed = forecast.batches_of_one_loader
            # A `break` with an unknown condition may be at a limit such as `max_steps`.
            has_a_named_limit = forecast.may_end_sooner and self.length.counts_updates
            ends_at_that_limit = has_a_named_limit and in_all and in_all < rehearsed
            if rehearsed != in_all and not ends_at_that_limit:
                in_all = rehearsed
                source = forecast.source
        if in_all:
            epochs = max(1, round(in_all / (batches or in_all)))
            batches = min(batches or in_all, in_all)
        return RunLength(epochs, batches, in_all, source=source)

    def batches_in_all(self) -> int:
        """Return the training batches in the whole run, or in one epoch if the epochs are unknown."""
        plan = self._plan()
        return plan.steps or (plan.epochs or 1) * (plan.batches or ASSUMED_BATCHES)

    def _most_training_steps(self) -> int:
        """Return how many steps a later run may take, which is one fewer than would finish the training.

        A script that finished would go on to save or publish its model.
        """
        plan = self._plan()
        limits = (self.length.steps, plan.steps or plan.batches)
        known_limits = [limit for limit in limits if limit]
        return min(known_limits, default=_UNKNOWN_STEPS) - 1

    def _describe_other_loader(
        self, seen_loader: SeenLoader, training: FoundLoader, is_on_a_device: bool, built_at_its_line: int
    ) -> FoundLoader | None:
        """Describe a loader other than the training loader, or return None if it should not be tuned.

        It is tuned if the time spent waiting for it may matter. It is also tuned if the same line of source
        builds the training loader, or the same command-line flag may set both, since the answer would then
        change it too. `built_at_its_line` counts the loaders that its line of source builds.
        """
        usage = self._usage_of(seen_loader, training, built_at_its_line)
        passes = usage.passes
        batches = usage.batches
        timings = []
        if not usage.also_trains:
            timings = [timing for timing in seen_loader.timings if not timing.learned]
        batches_a_pass = batches or seen_loader.length or seen_loader.fetches_in_pass
        step_seconds = steps.step_of(timings).seconds
        self._other_steps_seconds[seen_loader.number] = passes * batches_a_pass * step_seconds

        site = seen_loader.site
        shares_the_line = site.place == training.site.place
        may_share_a_flag = self.flags and (site.arguments or "timeout" not in site.takes)
        may_matter = passes > 0 and self._may_matter(seen_loader, timings, passes, batches, training)
        if not (shares_the_line or may_share_a_flag or may_matter or self.script.is_checked):
            return None

        own_pass = self.first_pass.get(seen_loader, seen_loader.iterations)
        if seen_loader in self.built_before_training or seen_loader in self.frameworks_loaders:
            stop_at = training.stop_at
        elif seen_loader.iterations:
            stop_at = (seen_loader.number, own_pass)
        else:
            return None  # It was built late and never read, so a later run has no place to stop for it.

        if usage.also_trains:
            step = training.step
        elif timings:
            step = _training_step(timings, is_on_a_device)
        else:
            step = TrainingStep(_FORWARD_SHARE * training.step.seconds)
        most_real_steps = self._most_validation_steps(seen_loader)
        if batches:
            most_real_steps = min(most_real_steps, batches - 1)
        passes_from = usage.passes_from if passes else "a guess"
        after_batches = 0
        if seen_loader in self.read_within_epochs:
            after_batches = self.first_epochs_batches
        return FoundLoader(
            number=seen_loader.number,
            site=site,
            stop_at=stop_at,
            step=step,
            passes=max(1, passes),
            passes_from=passes_from,
            batches=batches,
            most_real_steps=most_real_steps,
            findings=self._findings(seen_loader),
            fed_from=own_pass,
            also_trains=usage.also_trains,
            own_reads=self.own_reads.get(seen_loader, OwnReads()),
            learns=self.learns,
            after_batches=after_batches,
        )

    def _usage_of(self, seen_loader: SeenLoader, training: FoundLoader, built_at_its_line: int) -> _Usage:
        """Return how often the whole run iterates over a loader other than the training loader, and how far.

        The figures come from a dry run of the script's loops, or else from what it really did while we
        watched. `built_at_its_line` counts the loaders that were built at the same line of source as this
        one.
        """
        without_learning = [timing for timing in seen_loader.timings if not timing.learned]
        also_trains = len(without_learning) < len(seen_loader.timings) / 2
        forecast = self.forecast()
        reads = self._rehearsed_reads(seen_loader, built_at_its_line)

        if forecast and reads:
            is_read_often = reads.batches >= forecast.main.batches / _MOST_STEPS_A_BATCH
            passes = forecast.passes_during(self.batches_in_all(), reads)
            length = seen_loader.length or length_of(seen_loader.loader()) or ASSUMED_BATCHES
            batches_a_pass = round(reads.batches / len(reads.starts))
            batches = batches_a_pass if batches_a_pass < length else None
            return _Usage(passes, forecast.source, batches, also_trains=also_trains and is_read_often)
        if also_trains:
            return _Usage(training.passes or 1, training.passes_from, batches=None, also_trains=True)
        passes, passes_from = self._validation_passes(seen_loader, training, was_timed=bool(without_learning))
        batches = self.frameworks_loaders.get(seen_loader) or self.batches_before_break.get(seen_loader)
        return _Usage(passes, passes_from, batches, also_trains=False)

    def _rehearsed_reads(self, seen_loader: SeenLoader, built_at_its_line: int) -> Reads | None:
        """Return the passes and batches that a dry run of the script's loops counted for this loader.

        The result is None if it counted none, or if it disagrees with the passes that we saw during the real
        steps. `built_at_its_line` counts the loaders that were built at the same line of source as this one.
        """
        forecast = self.forecast()
        if forecast is None:
            return None
        reads = forecast.others.get(seen_loader)
        if reads is None and seen_loader.site.place in forecast.others:
            # The rehearsal could not tell this line's loaders apart, and added their passes up.
            reads = forecast.others[seen_loader.site.place].for_one_of(built_at_its_line)
        if reads is None:
            return None
        real_batches = self.first_epochs_batches or self.training.fetches
        rehearsed = {start for start in reads.starts if start < real_batches}
        real_starts = self.read_within_epochs.get(seen_loader, ())
        really_seen = {start for start in real_starts if start < real_batches}
        if abs(len(rehearsed) - len(really_seen)) > 1:
            return None
        was_seen_after_epochs = self.epochs_read_after.get(seen_loader, set()) - {0}
        if not reads.is_sure and was_seen_after_epochs and seen_loader not in self.read_within_epochs:
            return None
        return reads

    def _validation_passes(
        self, seen_loader: SeenLoader, training: FoundLoader, was_timed: bool
    ) -> tuple[int, str]:
        """Return the whole run's passes over a validation loader, and a phrase that says how we know."""
        if seen_loader in self.frameworks_loaders:
            return self.length.validations or 0, self.length.source
        within_epochs = sorted(self.read_within_epochs.get(seen_loader, ()))
        if len(within_epochs) > 1 or (within_epochs and within_epochs[0] > _FIRST_STEPS):
            previous = within_epochs[-2] if len(within_epochs) > 1 else 0
            between = within_epochs[-1] - previous
            return self.batches_in_all() // between, f"one after every {between} training batches"
        read_after = self.epochs_read_after.get(seen_loader, set())
        validations = len(read_after - {0})
        if not validations:
            passes = 1 if read_after and was_timed else 0
            return passes, "one was seen"
        epochs = max(self.epochs_seen, *read_after)
        passes = max(1, round((training.passes or 1) * validations / epochs))
        if epochs == 1:
            return passes, "one after the first epoch"
        return passes, f"{validations} in the first {epochs} epochs"

    def _most_validation_steps(self, seen_loader: SeenLoader) -> int:
        """Return how many of our batches a later run may give the script's validation loop, to time settings.

        It is 0 unless that loop went on taking batches until we ended it, and real steps may be run.
        """
        if seen_loader not in self.cut_by_us or not self.script.measures_step:
            return 0
        if seen_loader.keeps_its_iterator:
            return seen_loader.length or 0
        return _UNKNOWN_STEPS

    def _may_matter(
        self,
        seen_loader: SeenLoader,
        timings: list[steps.StepTiming],
        passes: int,
        batches: int | None,
        training: FoundLoader,
    ) -> bool:
        """Return False if even a high estimate of this loader's waits is negligible beside training."""
        training_timings = self.first_epoch_timings or self.training.timings
        if not timings or not training_timings:
            return True
        loader = seen_loader.loader()
        if loader is not None and loader.num_workers > 0 and internals.shares_by_file_system():
            return True  # However quick its workers are, they take open files that training may need.
        workers = 1 if loader is None else max(1, loader.num_workers)
        batches = batches or seen_loader.length or length_of(loader) or ASSUMED_BATCHES
        longest_wait = max(timing.waited for timing in timings)
        waits = passes * longest_wait * (1 + batches / workers)
        if loader is not None and not loader.persistent_workers:
            # Many workers may have a short pass ready at once, and yet take long to start and to end.
            waits += passes * loader.num_workers * _WORKER_START_SECONDS

        usual_wait = statistics.median(timing.waited for timing in training_timings)
        seconds_a_batch = training.step.seconds + usual_wait
        training_seconds = seconds_a_batch * (training.passes or 1) * (training.batches or ASSUMED_BATCHES)
        return waits > _NEGLIGIBLE * training_seconds

    def _findings(self, seen_loader: SeenLoader) -> tuple[Finding, ...]:
        """Return a loader's findings about dataset changes, spawning, and being rebuilt in each epoch."""
        findings = (
            self.changes.get(seen_loader),
            self.against_spawning.get(seen_loader),
            _against_persisting(seen_loader),
        )
        return tuple(finding for finding in findings if finding)


def _in_parts(timings: list[steps.StepTiming]) -> list[steps.StepTiming]:
    """Divide an inference job's step timings into a few long groups, if there are enough of them.

    The end of each group is marked like an optimizer step. The step's time is then estimated from each
    group's mean, so it includes results that the job writes only now and then.
    """
    batches = len(timings) // _PARTS_OF_A_JOB
    if batches < _FEWEST_BATCHES_IN_A_PART:
        return timings
    return steps.in_cycles_of(batches, timings)


def _training_step(
    timings: list[steps.StepTiming], is_on_a_device: bool, copy_seconds: float = 0.0
) -> TrainingStep:
    """Return the step that trials should simulate, from the timings of the script's real steps.

    Trials copy each batch to the device themselves, so `copy_seconds` is subtracted, up to half of the step.
    """
    step = steps.step_of(timings)
    seconds = max(step.seconds / 2, step.seconds - copy_seconds)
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


def _against_persisting(seen_loader: SeenLoader) -> Finding | None:
    """Return a finding that bans persistent workers if the script rebuilds this loader in each epoch."""
    loader = seen_loader.loader()
    persists_already = seen_loader.keeps_its_iterator or (loader is not None and loader.persistent_workers)
    if persists_already or not seen_loader.built_each_epoch:
        return None
    message = (
        f"The loader at {seen_loader.site.place} is built anew each epoch, so its workers cannot persist."
        " Build it before the loop to save their starts."
    )
    return LOADER_REBUILT.finding(message, bans=[Ban(persistent=True)])
