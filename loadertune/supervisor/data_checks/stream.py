"""The readings of a stream, which splits itself between workers and so must be checked at each worker count.

Where an epoch ends in time, its samples are counted. Where it does not, the split is tested with fake
workers: first with one that is told it is one of a million, and then as checks/stream_split/ describes.
"""

import logging
import sys
from dataclasses import replace

from loadertune.checks.comparing import ranks
from loadertune.errors import LoadertuneError
from loadertune.protocol.messages import Read, ReadShares, Waits
from loadertune.protocol.reading import MANY_WORKERS, EpochRead, Reading
from loadertune.results import Settings, Workload
from loadertune.supervisor.data_checks.base import DataChecks

logger = logging.getLogger(__name__)

_FEWEST_WAVES = 2  # A survey of the split starts fake workers at least this many times in turn.
_SHARE_FOR_A_SURVEY = 0.5  # It may take this much of the budget that is left.
_LEAST_PATIENCE_SECONDS = 2.0


class StreamChecks(DataChecks):
    """Takes the readings that check an iterable dataset, above all how it splits itself between workers.

    A *fake worker* is a copy of the dataset that is told a worker id and a worker count of our choice.
    """

    def _is_covered(self, settings: Settings) -> bool:
        """Returns True if the data of these settings was already checked as far as it can be.

        That takes a whole epoch, unless an epoch is too long to read in time.
        """
        reading = self.evidence.reading_of(settings, self._workload)
        if reading is None:
            return False
        return reading.passes[0].complete or not self._may_be_countable()

    def _read_candidate(self, settings: Settings) -> None:
        """Reads two epochs with these settings, to their end if an epoch is short enough to count."""
        counted = self._counted_epoch()
        if counted is not None:
            whole_seconds = 2 * counted.seconds + 1
        elif self._may_be_countable():
            whole_seconds = self._counting_seconds
        else:
            whole_seconds = 0.0
        request = replace(self._request(settings, (0, 1)), whole_seconds=whole_seconds)
        self._read(request, "to verify it", checks_sharding=settings.num_workers > 1)

    def _counted_epoch(self) -> EpochRead | None:
        """Returns a whole epoch that was read for comparison with the workers' samples, or None."""
        for reference in self.evidence.references:
            if reference.passes and reference.passes[0].complete:
                return reference.passes[0]
        return None

    def _may_be_countable(self) -> bool:
        """Returns True if a whole epoch may be short enough to read, so that its samples can be counted.

        It returns False once loading without workers has failed to reach the end of one in time.
        """
        return not self.evidence.references or self._counted_epoch() is not None

    def _reference_request(self, known: Reading | None) -> Read:
        """Returns the request for a read without workers, to compare with `known`, a read with workers.

        It reads whole epochs if they may end in time, and otherwise only their start.
        """
        # Epoch 0 is read twice, which shows the fields that are random.
        epochs: tuple[int, ...] = (0, 0)
        if known and known.sets_epoch:
            epochs = (0, 0, 1)
        request = replace(self._request(Settings(), epochs), is_reference=True)
        if known is None or known.passes[0].complete:
            affordable = max(self._pass_seconds, self._runner.budget.left / 4)
            return replace(request, whole_seconds=min(2.5 * self._counting_seconds, affordable))

        # Even workers did not reach the end, so only the beginning is read.
        request = replace(request, whole_seconds=self._counting_seconds / 3)
        one_of_many = self.evidence.one_of_many
        if one_of_many and one_of_many.passes and not one_of_many.passes[0].samples:
            # An empty share ends at once, which lets the last lines of `__iter__` run.
            request = replace(request, end_as_one_of=MANY_WORKERS)
        return request

    def _after_reference(self, request: Read) -> None:
        """Stops using the child process if this read told its dataset that it is one of very many workers."""
        if request.end_as_one_of and not self._pool.one_at_a_time:
            # The dataset may have stored that empty share, so its process is not used again.
            self._pool.retire_warm_processes()

    def _one_worker_like(self, settings: Settings) -> Settings:
        """Returns settings for one persistent worker, to compare with if loading without workers fails."""
        # A persistent worker keeps the stream's own count of epochs, as in-process loading does.
        return settings.but(num_workers=1, persistent_workers=True)

    def _check_sharding(self, reading: Reading) -> None:
        """Tests how an IterableDataset splits itself between workers, if an epoch cannot be counted.

        It uses fake workers, which are copies of the dataset that are told a worker id and count of our
        choice. This is done only once, and only after a read with several workers.
        """
        if self.evidence.one_of_many is not None or not reading.passes or reading.settings.num_workers < 2:
            return
        first = reading.passes[0]
        if self.evidence.references:
            can_be_counted = ranks.was_counted(reading, self.evidence)
        else:
            is_quick = first.complete and first.seconds <= self._counting_seconds / 2
            can_be_counted = is_quick and not self._pool.one_at_a_time
        if can_be_counted:
            logger.debug("Not testing the split with fake workers, since the whole epoch can be counted.")
            return
        settings = reading.settings.but(persistent_workers=False)
        self.evidence.one_of_many = self._read_as_one_of_many(settings)
        self._survey_the_split(settings, reading)
        self.judge()

    def take_reference(self, beside: Reading | None = None) -> Reading:
        """Reads the IterableDataset without workers, to compare the workers' samples with.

        That may show that an epoch's samples cannot be counted, because they cannot be told apart. The split
        between workers is then tested in another way.
        """
        reference = super().take_reference(beside)
        if not reference.failure:
            for reading in self.evidence.readings:
                self._check_sharding(reading)
        return reference

    def _read_as_one_of_many(self, settings: Settings) -> Reading:
        """Reads with one worker that is told it is one of a million. A stream that splits gives it little."""
        start_seconds = 0.0
        if settings.multiprocessing_context != "fork":
            start_seconds = 2 * self._workload.startup_seconds
        request = replace(
            self._request(settings.but(num_workers=1), (0,)),
            fake_worker_count=max(MANY_WORKERS, self._workload.samples or 0),
            start_seconds=start_seconds,
            whole_seconds=self._counting_seconds,
        )
        return self._take(request, "as one of very many workers, to see whether the stream is split")

    def _survey_the_split(self, settings: Settings, reading: Reading) -> None:
        """Records how the shares of an IterableDataset's workers relate, from the start of each share.

        Many copies of the dataset pretend to be those workers. That shows overlaps and gaps in a stream that
        is too long to count. It is left out if there is no time.
        """
        budget = self._runner.budget
        at_once = self._most_fake_workers(settings)
        context = settings.multiprocessing_context or "spawn"
        if self._can_fork():
            context = "fork"
        start = self._seconds_to_begin(settings.but(num_workers=at_once, multiprocessing_context=context))
        start = max(start, reading.first_sample_seconds)
        if not budget.fits_if_essential(_FEWEST_WAVES * start):
            logger.debug("Not testing the split with fake workers, since the budget has no room for it.")
            return

        logger.debug("Testing the split with %d fake workers at a time.", at_once)
        began = budget.spent
        budget.extend_for_essential_work(_FEWEST_WAVES * start + self._counting_seconds, "check the data")
        self._announce("Checking how the stream is split")
        request = ReadShares(
            settings,
            context,
            at_once,
            seconds=max(_FEWEST_WAVES * start, budget.left_at_most * _SHARE_FOR_A_SURVEY),
            first_seconds=3 * start + max(_LEAST_PATIENCE_SECONDS, self._counting_seconds),
            sample_seconds=reading.sample_seconds,
            is_endless=reading.endless,
        )
        self.evidence.split = self._pool.read(request, Waits()).split
        logger.debug("The fake workers showed %s.", self.evidence.split)
        self.seconds += budget.spent - began

    def _most_fake_workers(self, settings: Settings) -> int:
        """Returns how many copies of the dataset may act as workers at once: 16, or as memory allows."""
        for workers in (16, 8, 3):
            if self._runner.constraints.limit_on_one_pass(settings.but(num_workers=workers)) is None:
                return workers
        return 1

    def _can_fork(self) -> bool:
        """Returns True if the dataset copies that pretend to be workers may be forked, which is quickest.

        That needs Linux, and a read with forked workers that has worked. Under `--like` another platform
        there is no such read, and they are forked all the same, since only the cost of their start depends on
        it.
        """
        if sys.platform != "linux":
            return False
        if self._runner.space.platform != "linux":
            return True
        good_readings = [reading for reading in self.evidence.readings if reading.passes]
        return any(reading.settings.multiprocessing_context == "fork" for reading in good_readings)

    def _with_length_from(self, reading: Reading, workload: Workload) -> Workload:
        """Returns the workload with the number of batches that a whole in-process epoch had.

        A smaller number that the user gave is kept. It raises an error if the stream is empty.
        """
        first = reading.passes[0]
        if not first.complete or reading.settings != Settings():
            return workload
        if not first.samples:
            raise LoadertuneError(
                f"{workload.target} is empty: it yields no samples. Check its path and its arguments."
            )
        batches = max(1, workload.batches_in(len(first.samples)))
        if workload.batches_from == "given" and workload.batches <= batches:
            return workload
        return workload.but(batches=batches, batches_from="counted")

    def _seconds_for_a_few_samples(self) -> float:
        """Predicts the time to load a few samples, with one of the dataset's pauses between blocks."""
        seconds = super()._seconds_for_a_few_samples()
        if self._runner.forecast is not None:
            # A stream may stop between blocks, to read the next one whole.
            seconds += self._runner.forecast.model.costs.pause
        return seconds
