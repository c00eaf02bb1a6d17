"""Streams that are too long to count, split in right and wrong ways, and a few short ones."""

import itertools
import random
import time
import zlib

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


def place():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def seed_for(order):
    info = get_worker_info()
    if order == "by-seed":
        return info.seed if info else random.getrandbits(32)
    if order == "by-id":
        return 7 + place()[0]
    if order == "by-epoch":
        return info.seed - info.id if info else random.getrandbits(32)
    return {"alike": 7, "system": None}[order]


def ordered(items, order):
    items = list(items)
    if order == "global":
        random.shuffle(items)
    elif order not in (None, "after"):
        np.random.default_rng(seed_for(order)).shuffle(items)
    return items


def share_of(items, split):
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
    each = -(-len(items) // count)
    if split == "no-end":
        return items[number * each :]
    return items[number * each : (number + 1) * each]


class Files(IterableDataset):
    def __init__(self, files, rows, order=None, split="stride", noisy=False, buffer=0):
        self.files, self.rows, self.order, self.split = files, rows, order, split
        self.noisy, self.buffer = noisy, buffer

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
        time.sleep(0.0005)
        return (row + torch.rand(2), row % 7 == 0) if self.noisy else row


class Limited(IterableDataset):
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
    def __iter__(self):
        number, count = place()
        for row in range(200_000):
            time.sleep(0.0002)
            if row % count == number:
                yield row


class Packed(IterableDataset):
    def __init__(self, documents, order=None, twice=False, wait=0.0):
        self.source = Files(documents // 400, 400, order)
        self.twice, self.wait = twice, wait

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
    def __init__(self, rows=1024, shuffles="after"):
        self.rows, self.shuffles = rows, shuffles

    def __iter__(self):
        order = ordered(range(self.rows), "by-epoch" if self.shuffles == "before" else None)
        mine = share_of(order, "ranges")
        if self.shuffles == "after":
            random.shuffle(mine)
        for row in mine:
            time.sleep(0.0002)
            yield row, row * 8 // self.rows


class Alternating(IterableDataset):
    def __iter__(self):
        for row in share_of(range(600), "stride"):
            yield row, row % 2


class Synthetic(IterableDataset):
    def __iter__(self):
        rng = np.random.default_rng(seed_for("by-seed"))
        for _ in share_of(range(400), "stride"):
            yield rng.normal(size=3)


class UnknownLength(IterableDataset):
    """Nothing shows whether it ends, and each worker has its own order of so many rows that none meet."""

    def __iter__(self):
        rng = np.random.default_rng()
        while rng.random() > 1e-9:
            time.sleep(0.0005)
            yield rng.integers(10**15)


def unknown_with_workers():
    return DataLoader(UnknownLength(), 32, num_workers=4)


class StoresItsShare(Files):
    def __init__(self):
        super().__init__(4000, 100)
        self.files = list(range(4000))

    def __iter__(self):
        self.files = share_of(self.files, "stride")
        for file in random.sample(self.files, len(self.files)):
            yield from map(self.sample, range(100 * file, 100 * file + 100))


class OnlyItsLengthIsDivided(IterableDataset):
    def __iter__(self):
        for row in range(100_000 // place()[1]):
            time.sleep(0.0005)
            yield row


class BillionsOfRows(IterableDataset):
    def __iter__(self):
        for row in share_of(range(5_000_000_000), "stride"):
            time.sleep(0.0005)
            yield row


class SkipsItsFirstRows(IterableDataset):
    """Keeps its first 5,000 rows for validation."""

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
        for position, row in enumerate(rows):
            if position < 5000:
                continue
            yield row


class DropsRepeats(IterableDataset):
    def __init__(self, when, rows=60_000_000):
        self.when = when
        self.rows = rows

    def __iter__(self):
        number, count = place()
        if self.when == "before":
            return itertools.islice(self.distinct(range(self.rows)), number, None, count)
        return self.distinct(range(number, self.rows, count))

    def distinct(self, rows):
        seen = set()
        for row in rows:
            text = f"boilerplate {row % 11}" if row % 7 == 6 else f"document {row}"
            if text in seen:
                continue
            seen.add(text)
            yield text


class GrowsHarder(IterableDataset):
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
    def __iter__(self):
        number, count = place()
        for file in range(500)[number::count]:
            for row in range(20_000)[number::count]:
                time.sleep(0.0005)
                yield file, row


class CutsEachRangeShort(IterableDataset):
    """Takes half of the rows, but which ones depends on the number of workers."""

    def __iter__(self):
        number, count = place()
        share = range(number * 400_000 // count, (number + 1) * 400_000 // count)
        for row in share[: len(share) // 2]:
            time.sleep(0.0005)
            yield row
