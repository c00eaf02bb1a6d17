"""Streams that are too long to count, split between workers in right and wrong ways, and a few short ones.

The checks inspect these generators as they run, so the exact shape of each `__iter__` matters.
"""

import itertools
import random
import time
import zlib

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


def place():
    """Returns this worker's id and the number of workers, or (0, 1) outside a worker."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def seed_for(order):
    """Returns the seed for a shuffle, of the kind that `order` names.

    "by-seed" and "by-id" differ between workers. "by-epoch" and "alike" are the same in all of them. "system"
    gives None, which asks for the system's entropy.
    """
    info = get_worker_info()
    if order == "by-seed":
        return info.seed if info else random.getrandbits(32)
    if order == "by-id":
        return 7 + place()[0]
    if order == "by-epoch":
        return info.seed - info.id if info else random.getrandbits(32)
    return {"alike": 7, "system": None}[order]


def ordered(items, order):
    """Returns the items as a list, shuffled as `order` says. With None or "after", they stay in order."""
    items = list(items)
    if order == "global":
        random.shuffle(items)
    elif order not in (None, "after"):
        np.random.default_rng(seed_for(order)).shuffle(items)
    return items


def share_of(items, split):
    """Returns this worker's share of the items, by the way of splitting that `split` names.

    "stride", "ranges", "hash" and the default of rounded-up ranges are correct. "floor" loses the remainder,
    and "no-end" makes the shares overlap.
    """
    number, count = place()
    if split == "stride":
        return items[number::count]
    if split == "ranges":
        return items[len(items) * number // count : len(items) * (number + 1) // count]
    if split == "hash":
        return [item for item in items if zlib.crc32(str(item).encode()) % count == number]
    if split == "floor":
        each = len(items) // count
        return items[number * each : (number + 1) * each]
    each = -(-len(items) // count)  # This division rounds up.
    if split == "no-end":
        return items[number * each :]
    return items[number * each : (number + 1) * each]


class Files(IterableDataset):
    """A stream of `files` files with `rows` rows each, which are ordered and then split between workers.

    `order` and `split` go to `ordered` and `share_of`. `buffer` is the size of a shuffle buffer, and `noisy`
    adds random numbers to each sample.
    """

    def __init__(self, files, rows, order=None, split="stride", noisy=False, buffer=0):
        self.files = files
        self.rows = rows
        self.order = order
        self.split = split
        self.noisy = noisy
        self.buffer = buffer

    def __iter__(self):
        mine = share_of(ordered(range(self.files), self.order), self.split)
        if self.order == "after":
            random.shuffle(mine)
        waiting = []
        chooser = random.Random() if self.buffer else None
        for file in mine:
            for row in range(file * self.rows, (file + 1) * self.rows):
                waiting.append(row)
                if len(waiting) > self.buffer:
                    yield self.sample(waiting.pop(chooser.randrange(len(waiting)) if chooser else 0))
        yield from map(self.sample, waiting)

    def sample(self, row):
        """Waits as if it read the row, and returns it, with noise and a label if the stream is noisy."""
        time.sleep(0.0005)
        return (row + torch.rand(2), row % 7 == 0) if self.noisy else row


class Limited(IterableDataset):
    """A split stream that stops after 100,000 rows, in the way that `how` names.

    With "islice", "endless" and "break", each worker yields that many, so the epoch grows with the workers.
    "divided" and "before" are correct, and so is "never", whose limit is never reached.
    """

    def __init__(self, how):
        self.how = how

    def __iter__(self):
        number, count = place()
        if self.how == "islice":
            rows = itertools.islice(range(number, 10_000_000, count), 100_000)
        elif self.how == "divided":
            rows = itertools.islice(range(number, 10_000_000, count), 100_000 // count)
        elif self.how == "before":
            rows = itertools.islice(range(10_000_000), number, 100_000, count)
        elif self.how == "endless":
            rows = itertools.islice(itertools.count(number, count), 100_000)
        else:
            rows = self.until_enough(range(number, 10_000_000, count))
        for row in rows:
            time.sleep(0.0005)
            yield row

    def until_enough(self, rows):
        """Yields the rows until a limit, which is beyond the stream's end unless `how` is "break"."""
        limit = 100_000 if self.how == "break" else 50_000_000
        for served, row in enumerate(rows):
            if served >= limit:
                break
            yield row


class SplitByPythonsHash(IterableDataset):
    """Each spawned worker hashes the names differently, so their shares do not add up to the stream."""

    def __iter__(self):
        number, count = place()
        for file in range(5000):
            if hash(f"part-{file}") % count == number:
                for row in range(file * 2000, (file + 1) * 2000):
                    time.sleep(0.0005)
                    yield row


class SkipsByReading(IterableDataset):
    """A correct stream in which every worker reads all rows, and yields only its own."""

    def __iter__(self):
        number, count = place()
        for row in range(200_000):
            time.sleep(0.0002)
            if row % count == number:
                yield row


class Packed(IterableDataset):
    """A stream that packs its documents' tokens into blocks of 64, and pads the last.

    With `twice`, it splits between workers a source that is already split, and so loses documents.
    """

    def __init__(self, documents, order=None, twice=False, wait=0.0):
        self.source = Files(documents // 400, 400, order)
        self.twice = twice
        self.wait = wait

    def __iter__(self):
        number, count = place() if self.twice else (0, 1)
        tokens = []
        for document in itertools.islice(self.source, number, None, count):
            tokens += [document + 1] * (10 + document % 37)
            while len(tokens) >= 64:
                time.sleep(self.wait)
                yield torch.tensor(tokens[:64])
                del tokens[:64]
        if tokens:
            yield torch.tensor(tokens + [0] * (64 - len(tokens)))


class ByClass(IterableDataset):
    """A stream that is sorted by class, and split into one range for each worker.

    If it shuffles only "after" the split, each batch holds few classes. It may also shuffle "before", or not
    at all.
    """

    def __init__(self, rows=1024, shuffles="after"):
        self.rows = rows
        self.shuffles = shuffles

    def __iter__(self):
        order = ordered(range(self.rows), "by-epoch" if self.shuffles == "before" else None)
        mine = share_of(order, "ranges")
        if self.shuffles == "after":
            random.shuffle(mine)
        for row in mine:
            time.sleep(0.0002)
            yield row, row * 8 // self.rows


class Alternating(IterableDataset):
    """A stream whose two labels alternate, so each of an even number of workers yields only one label."""

    def __iter__(self):
        for row in share_of(range(600), "stride"):
            yield row, row % 2


class Synthetic(IterableDataset):
    """A stream of random samples from the worker's seed, which persistent workers repeat in every epoch."""

    def __iter__(self):
        rng = np.random.default_rng(seed_for("by-seed"))
        for _ in share_of(range(400), "stride"):
            yield rng.normal(size=3)


class UnknownLength(IterableDataset):
    """A stream that the checks cannot verify.

    Nothing shows whether it ends, and its random rows are too many to coincide.
    """

    def __iter__(self):
        rng = np.random.default_rng()
        while rng.random() > 1e-9:
            time.sleep(0.0005)
            yield rng.integers(10**15)


def unknown_with_workers():
    """Returns a loader of the unverifiable stream, which its user already runs with four workers."""
    return DataLoader(UnknownLength(), 32, num_workers=4)


class StoresItsShare(Files):
    """A stream that stores its worker's share, so a persistent worker splits it again in each epoch."""

    def __init__(self):
        super().__init__(4000, 100)
        self.files = list(range(4000))

    def __iter__(self):
        self.files = share_of(self.files, "stride")
        for file in random.sample(self.files, len(self.files)):
            yield from map(self.sample, range(100 * file, 100 * file + 100))


class OnlyItsLengthIsDivided(IterableDataset):
    """A faulty stream of the right total length, in which every worker yields the same first rows."""

    def __iter__(self):
        for row in range(100_000 // place()[1]):
            time.sleep(0.0005)
            yield row


class BillionsOfRows(IterableDataset):
    """A correct stream of five billion rows."""

    def __iter__(self):
        for row in share_of(range(5_000_000_000), "stride"):
            time.sleep(0.0005)
            yield row


class SkipsItsFirstRows(IterableDataset):
    """A stream that holds back its first 5,000 rows for validation.

    That is correct only if `when` is "before" the split. Otherwise every worker skips 5,000 of its own.
    """

    def __init__(self, when):
        self.when = when

    def __iter__(self):
        number, count = place()
        if self.when == "before":
            training_rows = itertools.islice(range(50_000_000), 5000, None)
            return itertools.islice(training_rows, number, None, count)
        share = range(number, 50_000_000, count)
        if self.when == "after":
            return itertools.islice(share, 5000, None)
        return self.without_the_first(share)

    def without_the_first(self, rows):
        """Yields the rows after the first 5,000, which it skips by counting them."""
        for position, row in enumerate(rows):
            if position < 5000:
                continue
            yield row


class DropsRepeats(IterableDataset):
    """A stream that drops repeated texts. Unless it does so "before" the split, each worker keeps a copy."""

    def __init__(self, when, rows=60_000_000):
        self.when = when
        self.rows = rows

    def __iter__(self):
        number, count = place()
        if self.when == "before":
            return itertools.islice(self.distinct(range(self.rows)), number, None, count)
        return self.distinct(range(number, self.rows, count))

    def distinct(self, rows):
        """Yields each row's text, unless it has yielded that text before. One row in seven is boilerplate."""
        seen = set()
        for row in rows:
            text = f"boilerplate {row % 11}" if row % 7 == 6 else f"document {row}"
            if text in seen:
                continue
            seen.add(text)
            yield text


class GrowsHarder(IterableDataset):
    """A stream whose samples get longer as more have been served.

    If `counts` is "own", each worker counts only its own samples, so they grow more slowly with more workers.
    """

    def __init__(self, counts):
        self.counts = counts

    def __iter__(self):
        number, count = place()
        self.served = 0 if self.counts == "own" else number
        for row in range(number, 50_000_000, count):
            length = min(512, 64 + self.served // 20_000)
            self.served += 1 if self.counts == "own" else count
            yield row, length


class SplitsFilesAndRows(IterableDataset):
    """A faulty stream that splits both its files and each file's rows between workers, and so loses rows."""

    def __iter__(self):
        number, count = place()
        for file in range(500)[number::count]:
            for row in range(20_000)[number::count]:
                time.sleep(0.0005)
                yield file, row


class CutsEachRangeShort(IterableDataset):
    """A stream that yields half of each worker's range, so its rows depend on the number of workers."""

    def __iter__(self):
        number, count = place()
        share = range(number * 400_000 // count, (number + 1) * 400_000 // count)
        for row in share[: len(share) // 2]:
            time.sleep(0.0005)
            yield row
