"""Datasets whose reading changes some state, and look-alikes in which that does no harm."""

import collections
import functools
import itertools
import logging
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

LENGTH = 400


class Rows(Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, i):
        return i


class Transformed(Rows):
    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, i):
        return self.transform(i)


# Later samples depend on earlier reads.


class MultiScale:
    def __init__(self, every):
        self.every = every
        self.batches = 0

    def __call__(self, samples):
        size = 1 + self.batches // self.every % 5
        self.batches += 1
        return torch.tensor(samples).repeat(size)


def counting_collate(every=10, workers=0):
    return DataLoader(Rows(), 16, collate_fn=MultiScale(every), num_workers=workers)


CALLS = 0


def harder_at_one_step(i):
    global CALLS
    CALLS += 1
    return i + (CALLS == 7777)


def global_counter(workers=0):
    return DataLoader(Transformed(harder_at_one_step), 16, num_workers=workers)


def closure_counter():
    calls = 0

    def warm_up(i):
        nonlocal calls
        calls += 1
        return i * min(1, calls // 5000)

    return Transformed(warm_up)


class ClassCounter(Rows):
    served = 0

    def __init__(self):
        self.size = 1

    def _maybe_grow(self):
        ClassCounter.served += 1
        if ClassCounter.served < 3000:
            return
        self.size = 2

    def __getitem__(self, i):
        self._maybe_grow()
        return i * self.size


class NextInGetitem(Rows):
    def __init__(self):
        self.reader = itertools.cycle(range(10_000))

    def __getitem__(self, _):
        return next(self.reader)


class Vocabulary(Rows):
    def __init__(self):
        self.ids = {}

    def __getitem__(self, i):
        return i, self.ids.setdefault(f"word{i}", len(self.ids))


class RareWords(Vocabulary):
    def __getitem__(self, i):
        if i == LENGTH - 1 and i not in self.ids:
            self.ids[i] = len(self.ids)
        return self.ids.get(i, -1)


class ScaledByTheFirst(Rows):
    scale = None

    def __getitem__(self, i):
        if self.scale is None:
            self.scale = i + 1
        return i / self.scale


class MixesWithThePrevious(Rows):
    def __init__(self):
        self.bank = collections.deque([0], maxlen=3)

    def __getitem__(self, i):
        mixed = i + self.bank[0] / 1000
        self.bank.append(i)
        return mixed


class EditsWhatItStores(Rows):
    def __init__(self):
        self.records = [{"box": np.full(4, 1.0 + i)} for i in range(LENGTH)]

    def __getitem__(self, i):
        box = self.records[i]["box"]
        box /= 2
        return box.copy()


def edits_with_restarting_workers():
    return DataLoader(EditsWhatItStores(), 16, shuffle=True, num_workers=4)


class EditsWhatItMemoizes(Rows):
    @staticmethod
    @functools.cache
    def decoded(i):
        return np.full(4, 1.0 + i)

    def __getitem__(self, i):
        image = self.decoded(i)
        image /= 2
        return image.copy()


class CachesItsNoise(Rows):
    def __init__(self):
        self.cache = {}

    def __getitem__(self, i):
        if i not in self.cache:
            self.cache[i] = i + random.random()
        return self.cache[i]


class Curriculum(IterableDataset):
    def __init__(self):
        self.seen = 0

    def __iter__(self):
        info = get_worker_info()
        for i in range(info.id, LENGTH, info.num_workers) if info else range(LENGTH):
            self.seen += 1
            yield i, self.seen > 2000


class HarderFromEpochFive(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        info = get_worker_info()
        for i in range(info.id, LENGTH, info.num_workers) if info else range(LENGTH):
            yield i, self.passes > 5


# Other code reads what the dataset records.


class CountsLabels(Rows):
    def __init__(self):
        self.label_counts = collections.Counter()

    def __getitem__(self, i):
        self.label_counts[i % 2] += 1
        return i


def class_weight(dataset):
    return dataset.label_counts[0] / dataset.label_counts[1]


class NotesBrokenFiles(Rows):
    def __init__(self):
        self.broken = []

    def __getitem__(self, i):
        try:
            return i
        except OSError:
            self.broken.append(i)
            return 0

    def broken_files(self):
        return sorted(self.broken)


VISITED = []


class Visits(Rows):
    def __init__(self, log):
        self.log = log

    def __getitem__(self, i):
        self.log.append(i)
        return i


def visits():
    return Visits(VISITED)


def coverage():
    return len(set(VISITED)) / LENGTH


# All workers write to one place.


class Converts(Rows):
    def __init__(self, name="converted.npy"):
        self.folder = tempfile.TemporaryDirectory()
        self.name = name

    def __getitem__(self, i):
        path = os.path.join(self.folder.name, self.name.format(pid=os.getpid(), index=i))
        np.full(4, i).tofile(path)
        return np.fromfile(path, int)


class ConvertsWithAProgram(Converts):
    def __getitem__(self, i):
        os.system(f"echo {i} > {self.folder.name}/out.txt")
        return Path(self.folder.name, "out.txt").read_text()


class SharedBuffer(Rows):
    def __init__(self):
        self.buffer = torch.zeros(4).share_memory_()

    def __getitem__(self, i):
        self.buffer.fill_(i)
        return self.buffer.clone()


# A generator repeats.


class BuiltOnFirstUse(Rows):
    rng = None

    def __getitem__(self, i):
        if self.rng is None:
            self.rng = np.random.default_rng(7)
        return i, self.rng.random()


RARE = random.Random(0)


def rarely_flipped(i):
    return -i if RARE.random() < 1e-6 else i


def rare_global_coin():
    return Transformed(rarely_flipped)


def torch_generator_in_a_closure():
    generator = torch.Generator().manual_seed(0)

    def noisy(i):
        return i + torch.rand((), generator=generator)

    return Transformed(noisy)


class MaskingCollate:
    generator = None

    def __call__(self, samples):
        if self.generator is None:
            info = get_worker_info()
            self.generator = torch.Generator().manual_seed(7 + (info.id if info else 0))
        return torch.tensor(samples), torch.rand(len(samples), generator=self.generator)


def seeded_by_worker_id():
    return DataLoader(Rows(), 16, collate_fn=MaskingCollate(), num_workers=4)


# The rest are correct.


class LogsItsProgress(Rows):
    def __init__(self):
        self.reads = 0
        self.seconds = 0.0

    def _report(self):
        if self.reads % 1000:
            return
        logging.getLogger("rows").info("%d reads in %.1f s", self.reads, self.seconds)

    def __getitem__(self, i):
        began = time.perf_counter()
        self.reads += 1
        self._report()
        self.seconds += time.perf_counter() - began
        return i


class LeastRecentlyUsed(Rows):
    def __init__(self):
        self.cache = {}
        self.last_used = {}
        self.clock = 0
        self.hits = 0

    def __getitem__(self, i):
        shard = i // 10
        self.clock += 1
        if shard in self.cache:
            self.hits += 1
        else:
            if len(self.cache) >= 3:
                victim = min(self.last_used, key=self.last_used.get)
                del self.cache[victim], self.last_used[victim]
            self.cache[shard] = np.arange(10 * shard, 10 * shard + 10)
        self.last_used[shard] = self.clock
        return self.cache[shard][i % 10] + np.random.rand()


class LastShard(Rows):
    number = None

    def __getitem__(self, i):
        if self.number != i // 50:
            self.number = i // 50
            self.rows = list(range(50 * self.number, 50 * self.number + 50))
        return self.rows[i % 50], np.random.default_rng().random()


class Memoized(Rows):
    def __getitem__(self, i):
        return _square(i)


@functools.lru_cache(maxsize=8)
def _square(i):
    return i * i


class ReopensNowAndThen(Rows):
    def __init__(self):
        self.file = None
        self.uses = 0

    def __getitem__(self, i):
        self.uses += 1
        if self.file is None or self.uses % 5 == 0:
            self.close()
            self.file = open(__file__, "rb")
        self.file.seek(i)
        return self.file.read(1)[0]

    def close(self):
        if self.file is not None:
            self.file.close()


class OwnBuffer(Rows):
    def __init__(self):
        self.buffer = np.zeros(4)

    def __getitem__(self, i):
        self.buffer[:] = i
        return self.buffer.copy()


class SharedCounter(Rows):
    def __init__(self):
        self.served = torch.zeros((), dtype=torch.long).share_memory_()

    def __getitem__(self, i):
        self.served += 1
        return i, bool(self.served > 10**9)

    def progress(self):
        return int(self.served)


class AppendsToALog(Converts):
    def __getitem__(self, i):
        with open(os.path.join(self.folder.name, "reads.log"), "a") as log:
            log.write(f"{i}\n")
        return i


class Resumable(IterableDataset):
    position = 0

    def __iter__(self):
        info = get_worker_info()
        mine = range(info.id, LENGTH, info.num_workers) if info else range(LENGTH)
        self.position = 0
        while self.position < len(mine):
            self.position += 1
            yield mine[self.position - 1]


class RareClasses(Rows):
    """Numbers a class when it first comes up, which none does among the first samples."""

    def __init__(self):
        self.ids = {"cat": 0}
        self.next_id = 1

    def __len__(self):
        return 5000

    def __getitem__(self, i):
        name = f"rare {i}" if i % 997 == 500 else "cat"
        if name not in self.ids:
            self.ids[name] = self.next_id
            self.next_id = self.next_id + 1
        return i, self.ids[name]


class RareClassesInAList(Rows):
    def __init__(self):
        self.names = ["cat"]

    def __len__(self):
        return 5000

    def __getitem__(self, i):
        name = f"rare {i}" if i % 997 == 500 else "cat"
        if name not in self.names:
            self.names.append(name)
        return i, self.names.index(name)


class BalancedByCycles(Rows):
    def __init__(self):
        self.pools = {label: itertools.cycle(range(100 * label, 100 * label + 100)) for label in range(3)}

    def __getitem__(self, i):
        return next(self.pools[i % 3]) + np.random.rand()


class CountsInATensor(Rows):
    def __init__(self):
        self.seen = torch.zeros((), dtype=torch.long)

    def __getitem__(self, i):
        self.seen += 1
        return i if self.seen < 1000 else 2 * i


class ConvertsInATemporaryFolder(Rows):
    def __getitem__(self, i):
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "converted.npy")
            np.save(path, np.full(8, i))
            return np.load(path)


class Words:
    def __init__(self):
        self.words = ["pad", "cat"]

    def extend(self, words):
        for word in words:
            self.words.append(word)

    def number_of(self, word):
        return self.words.index(word)


class ExtendsOnlyAList(Rows):
    def __init__(self):
        self.vocabulary = Words()

    def __getitem__(self, i):
        tokens = [i, self.vocabulary.number_of("cat")]
        tokens.extend([0, 0])
        return torch.tensor(tokens)


class ExtendsItsVocabularyRarely(ExtendsOnlyAList):
    def __len__(self):
        return 5000

    def __getitem__(self, i):
        word = "cat"
        if i % 997 == 500:
            word = f"rare {i}"
            self.vocabulary.extend([word])
        return i, self.vocabulary.number_of(word)
