"""Finds a worker count at which shares are as small as they can be, and still hold a handful of samples."""

import functools
from dataclasses import replace

from loadertune.checks.stream_split.probe import comparing
from loadertune.checks.stream_split.probe.comparing import Marks
from loadertune.checks.stream_split.probe.posing import FakeWorkerRunner
from loadertune.checks.stream_split.probe.shares import Extent, Share
from loadertune.protocol.reading import FakeWorker

A_MILLION = 1 << 20
HANDFUL = 8  # A share needs this many samples to be compared with another.
LONG_READ = Extent(samples=2000, seconds=3.0)

_WORKER_COUNTS = (A_MILLION, 1 << 17, 1 << 14, 1 << 11, 256, 32, 4, 2)
_MOST_SKIPPING_WORKERS = 32  # A stream that reads every row to skip the others' is tried with this many.
_FIRST_FEW = 4  # Only this many workers, those with the lowest ids, are read at each worker count.
_USUAL_SAMPLES = 300
_LEAST_SECONDS = 0.25


class SmallShares:
    """The samples of a stream's first few workers, at a worker count so high that each gets only a few.

    The workers are simulated, and what one gets is its *share*. A small share can be read whole even if the
    stream is huge. Call `find` or `take_any` first.
    """

    def __init__(self, runner: FakeWorkerRunner, sample_seconds: float) -> None:
        self.runner = runner
        self.extent = Extent(_USUAL_SAMPLES, seconds=max(_LEAST_SECONDS, 2 * HANDFUL * sample_seconds))
        self.shares: list[Share] = []  # These shares have enough samples to be compared.
        # These are the shares of the first few of a million workers, however few samples they got.
        self.among_a_million: list[Share] = []
        self.noisy_fields: frozenset[str] = frozenset()  # These differ in every read, whatever the seeds.
        self._has_met_tiny_shares = False  # True if a larger count gave a worker only a few rows.

    def find(self) -> None:
        """Tries ever smaller worker counts until two workers get enough samples, and keeps those samples."""
        most = A_MILLION
        for count in _WORKER_COUNTS:
            if count > most:
                continue
            shares = self._read_first_few(count)
            if count == A_MILLION:
                self.among_a_million = shares
            fewest_samples = HANDFUL if count > _FIRST_FEW else 2
            self.shares = [share for share in shares if share.size >= fewest_samples]
            if len(self.shares) >= 2:
                return
            if any(share.has_ended and 0 < share.size < HANDFUL for share in shares):
                self._has_met_tiny_shares = True
            is_slow_to_skip = any(not share.has_ended and share.size < HANDFUL for share in shares)
            if is_slow_to_skip:
                most = _MOST_SKIPPING_WORKERS

    def take_any(self) -> None:
        """Keeps the first samples of four workers, without trying other counts, for an endless stream."""
        self.shares = self._read_first_few(_FIRST_FEW)

    def _read_first_few(self, count: int) -> list[Share]:
        """Returns the first samples of the first few workers, when each is told that there are `count`."""
        workers = [FakeWorker(number, count) for number in range(min(count, _FIRST_FEW))]
        return self.runner.read(workers, replace(self.extent, watches_calls=True))

    def marks(self, share: Share) -> Marks:
        """Returns the hashes by which a worker's rows can be recognised, leaving out noisy fields."""
        return comparing.marks_of(share, self.noisy_fields)

    @property
    def count(self) -> int:
        """The `num_workers` that the simulated workers were given."""
        return self.shares[0].worker.num_workers

    @property
    def were_read_whole(self) -> bool:
        """True if each of the simulated workers was read to the end of its part of the stream."""
        return all(share.has_ended for share in self.shares)

    @functools.cached_property
    def served(self) -> int:
        """The number of workers that get any sample, when there are `count` workers."""
        return self.runner.count_served(self.count)

    @property
    def is_one_file(self) -> bool:
        """True if only one worker gets any samples, as when a stream deals out files and has only one."""
        with_samples = [share for share in self.among_a_million if not share.is_empty]
        return len(self.shares) == 1 and len(with_samples) == 1

    @property
    def is_dealt_by_file(self) -> bool:
        """True if the stream seems to give each worker whole files, and not a selection of single rows."""
        if self.count == A_MILLION:
            return self.served < self.count
        if self._has_met_tiny_shares:
            return False
        # Where shares are ranges of files, the first of a million workers gets none.
        return self.among_a_million[0].is_empty and not any(share.has_ended for share in self.shares)

    @property
    def shows_no_end(self) -> bool:
        """True if even the last of a million workers gets samples, as it would without any split."""
        return self.count == A_MILLION and self.served == self.count

    @property
    def count_to_double(self) -> int:
        """A worker count at which each worker has at least two files or rows, so doubling it divides them."""
        if self.served == self.count:
            return self.count
        return max(2, self.served // 2)


def children_of(parent: FakeWorker) -> list[FakeWorker]:
    """Returns the workers that would get this worker's rows if there were twice as many workers.

    The first two would get them if the stream deals rows out in turn, and the last two if it cuts ranges.
    """
    count = parent.num_workers
    numbers = (parent.id, parent.id + count, 2 * parent.id, 2 * parent.id + 1)
    return [FakeWorker(number, 2 * count) for number in numbers]
