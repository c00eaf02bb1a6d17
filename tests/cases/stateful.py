"""Datasets in which reading a sample changes some state, and similar ones in which that does no harm.

Each worker would change only its own copy of the state. The checks analyse this source, so the exact shape of
each case matters.
"""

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
    """A correct dataset whose sample is its index. Most cases here extend it."""

    def __len__(self):
        return LENGTH

    def __getitem__(self, i):
        return i


class Transformed(Rows):
    """A dataset whose sample is `transform(index)`."""

    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, i):
        return self.transform(i)


# In these cases, later samples depend on earlier reads.


class MultiScale:
    """A collate function that counts its batches, and changes their size after each `every` of them."""

    def __init__(self, every):
        self.every = every
        self.batches = 0

    def __call__(self, samples):
        size = 1 + self.batches // self.every % 5
        self.batches += 1
        return torch.tensor(samples).repeat(size)


def counting_collate(every=10, workers=0):
    """Returns a loader whose batches depend on a counter in its collate function."""
    return DataLoader(Rows(), 16, collate_fn=MultiScale(every), num_workers=workers)


CALLS = 0


def harder_at_one_step(i):
    """A transform that counts its calls in a global, and changes only the 7,777th sample."""
    global CALLS
    CALLS += 1
    return i + (CALLS == 7777)


def global_counter(workers=0):
    """Returns a loader whose samples depend on a counter in a global."""
    return DataLoader(Transformed(harder_at_one_step), 16, num_workers=workers)


def closure_counter():
    """Returns a dataset whose samples change after 5,000 reads, which a closure counts."""
    calls = 0

    def warm_up(i):
        nonlocal calls
        calls += 1
        return i * min(1, calls // 5000)

    return Transformed(warm_up)


class ClassCounter(Rows):
    """A dataset whose samples change after 3,000 reads, which a helper method counts on the class."""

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
    """A dataset that ignores the index, and takes the next value from an iterator that it holds."""

    def __init__(self):
        self.reader = itertools.cycle(range(10_000))

    def __getitem__(self, _):
        return next(self.reader)


class Vocabulary(Rows):
    """A dataset that numbers words as it first sees them, so each worker would number them differently."""

    def __init__(self):
        self.ids = {}

    def __getitem__(self, i):
        return i, self.ids.setdefault(f"word{i}", len(self.ids))


class RareWords(Vocabulary):
    """A dataset whose vocabulary grows only at the very last index."""

    def __getitem__(self, i):
        if i == LENGTH - 1 and i not in self.ids:
            self.ids[i] = len(self.ids)
        return self.ids.get(i, -1)


class ScaledByTheFirst(Rows):
    """A dataset that scales every sample by a value from whichever sample it read first."""

    scale = None

    def __getitem__(self, i):
        if self.scale is None:
            self.scale = i + 1
        return i / self.scale


class MixesWithThePrevious(Rows):
    """A dataset that mixes each sample with one that it read shortly before."""

    def __init__(self):
        self.bank = collections.deque([0], maxlen=3)

    def __getitem__(self, i):
        mixed = i + self.bank[0] / 1000
        self.bank.append(i)
        return mixed


class EditsWhatItStores(Rows):
    """A dataset that halves a stored array in place on each read, so it shrinks with every epoch."""

    def __init__(self):
        self.records = [{"box": np.full(4, 1.0 + i)} for i in range(LENGTH)]

    def __getitem__(self, i):
        box = self.records[i]["box"]
        box /= 2
        return box.copy()


def edits_with_restarting_workers():
    """Returns a loader whose in-place edits are lost, because its workers restart in each epoch."""
    return DataLoader(EditsWhatItStores(), 16, shuffle=True, num_workers=4)


class EditsWhatItMemoizes(Rows):
    """A dataset that halves in place the array that a memoized function returns."""

    @staticmethod
    @functools.cache
    def decoded(i):
        return np.full(4, 1.0 + i)

    def __getitem__(self, i):
        image = self.decoded(i)
        image /= 2
        return image.copy()


class CachesItsNoise(Rows):
    """A dataset that caches a random value for each index, so each worker would keep a different one."""

    def __init__(self):
        self.cache = {}

    def __getitem__(self, i):
        if i not in self.cache:
            self.cache[i] = i + random.random()
        return self.cache[i]


class Curriculum(IterableDataset):
    """A stream whose samples change after it has yielded 2,000, which each worker would count separately."""

    def __init__(self):
        self.seen = 0

    def __iter__(self):
        info = get_worker_info()
        for i in range(info.id, LENGTH, info.num_workers) if info else range(LENGTH):
            self.seen += 1
            yield i, self.seen > 2000


class HarderFromEpochFive(IterableDataset):
    """A stream whose samples change after five passes, a count that restarted workers would lose."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        info = get_worker_info()
        for i in range(info.id, LENGTH, info.num_workers) if info else range(LENGTH):
            yield i, self.passes > 5


# In these cases, other code reads what the dataset records.


class CountsLabels(Rows):
    """A dataset that counts the labels that it has served, for `class_weight` to read."""

    def __init__(self):
        self.label_counts = collections.Counter()

    def __getitem__(self, i):
        self.label_counts[i % 2] += 1
        return i


def class_weight(dataset):
    """Stands for training code that reads the dataset's counts, which workers would never update."""
    return dataset.label_counts[0] / dataset.label_counts[1]


class NotesBrokenFiles(Rows):
    """A dataset that lists failed reads for the training code, in a branch that no check ever reaches."""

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
    """A dataset that appends each index to a list that it was given."""

    def __init__(self, log):
        self.log = log

    def __getitem__(self, i):
        self.log.append(i)
        return i


def visits():
    """Returns a dataset that records its reads in the global list that `coverage` reads."""
    return Visits(VISITED)


def coverage():
    """Stands for training code that reads the list of visited indices, which workers would never fill."""
    return len(set(VISITED)) / LENGTH


# In these cases, all workers write to one place.


class Converts(Rows):
    """A dataset that passes each sample through a scratch file, which all workers would share.

    A `name` with "{pid}" or "{index}" in it makes the dataset correct.
    """

    def __init__(self, name="converted.npy"):
        self.folder = tempfile.TemporaryDirectory()
        self.name = name

    def __getitem__(self, i):
        path = os.path.join(self.folder.name, self.name.format(pid=os.getpid(), index=i))
        np.full(4, i).tofile(path)
        return np.fromfile(path, int)


class ConvertsWithAProgram(Converts):
    """A dataset in which a shell command writes the scratch file that all workers would share."""

    def __getitem__(self, i):
        os.system(f"echo {i} > {self.folder.name}/out.txt")
        return Path(self.folder.name, "out.txt").read_text()


class SharedBuffer(Rows):
    """A dataset that builds each sample in one tensor in shared memory, which all workers would overwrite."""

    def __init__(self):
        self.buffer = torch.zeros(4).share_memory_()

    def __getitem__(self, i):
        self.buffer.fill_(i)
        return self.buffer.clone()


# In these cases, a random generator repeats its numbers.


class BuiltOnFirstUse(Rows):
    """A dataset that makes its generator on first use from a fixed seed, so all workers draw alike."""

    rng = None

    def __getitem__(self, i):
        if self.rng is None:
            self.rng = np.random.default_rng(7)
        return i, self.rng.random()


RARE = random.Random(0)


def rarely_flipped(i):
    """A transform that draws from a module's own generator, but almost never changes the sample."""
    return -i if RARE.random() < 1e-6 else i


def rare_global_coin():
    """Returns a dataset with a copied generator whose effect is too rare to show in any sample."""
    return Transformed(rarely_flipped)


def torch_generator_in_a_closure():
    """Returns a dataset whose torch generator, which every worker would copy, is in a closure."""
    generator = torch.Generator().manual_seed(0)

    def noisy(i):
        return i + torch.rand((), generator=generator)

    return Transformed(noisy)


class MaskingCollate:
    """A collate function whose generator is seeded from the worker's id, so restarted workers repeat it."""

    generator = None

    def __call__(self, samples):
        if self.generator is None:
            info = get_worker_info()
            self.generator = torch.Generator().manual_seed(7 + (info.id if info else 0))
        return torch.tensor(samples), torch.rand(len(samples), generator=self.generator)


def seeded_by_worker_id():
    """Returns a loader whose four workers draw the same random masks in every epoch."""
    return DataLoader(Rows(), 16, collate_fn=MaskingCollate(), num_workers=4)


# These cases change state too, but are correct.


class LogsItsProgress(Rows):
    """A correct dataset, whose counter and timer reach only a log line."""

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
    """A correct dataset, which keeps its three most recently used shards in a cache."""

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
    """A correct dataset, which keeps the last shard that it loaded."""

    number = None

    def __getitem__(self, i):
        if self.number != i // 50:
            self.number = i // 50
            self.rows = list(range(50 * self.number, 50 * self.number + 50))
        return self.rows[i % 50], np.random.default_rng().random()


class Memoized(Rows):
    """A correct dataset, which reads through `functools.lru_cache`."""

    def __getitem__(self, i):
        return _square(i)


@functools.lru_cache(maxsize=8)
def _square(i):
    return i * i


class ReopensNowAndThen(Rows):
    """A correct dataset, whose counter only decides when it opens its file again."""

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
    """A correct dataset, which overwrites a private buffer whole and returns a copy of it."""

    def __init__(self):
        self.buffer = np.zeros(4)

    def __getitem__(self, i):
        self.buffer[:] = i
        return self.buffer.copy()


class SharedCounter(Rows):
    """A correct dataset, whose counter is in shared memory, so that all processes see the same count."""

    def __init__(self):
        self.served = torch.zeros((), dtype=torch.long).share_memory_()

    def __getitem__(self, i):
        self.served += 1
        return i, bool(self.served > 10**9)

    def progress(self):
        return int(self.served)


class AppendsToALog(Converts):
    """A correct dataset, whose workers only append to one log file."""

    def __getitem__(self, i):
        with open(os.path.join(self.folder.name, "reads.log"), "a") as log:
            log.write(f"{i}\n")
        return i


class Resumable(IterableDataset):
    """A correct stream, which keeps its position on the dataset but resets it for each pass."""

    position = 0

    def __iter__(self):
        info = get_worker_info()
        mine = range(info.id, LENGTH, info.num_workers) if info else range(LENGTH)
        self.position = 0
        while self.position < len(mine):
            self.position += 1
            yield mine[self.position - 1]


# These cases are harder to tell apart. Each says whether it is correct.


class RareClasses(Rows):
    """A faulty dataset that numbers a class when it first sees it.

    No new class is among the first samples.
    """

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
    """A faulty dataset that numbers rare classes by their place in a list, which grows as it sees them."""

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
    """A faulty dataset that takes each class's next row from an iterator, and hides that with noise."""

    def __init__(self):
        self.pools = {label: itertools.cycle(range(100 * label, 100 * label + 100)) for label in range(3)}

    def __getitem__(self, i):
        return next(self.pools[i % 3]) + np.random.rand()


class CountsInATensor(Rows):
    """A faulty dataset whose samples change after 1,000 reads, which it counts in a private tensor."""

    def __init__(self):
        self.seen = torch.zeros((), dtype=torch.long)

    def __getitem__(self, i):
        self.seen += 1
        return i if self.seen < 1000 else 2 * i


class ConvertsInATemporaryFolder(Rows):
    """A correct dataset, which makes a new scratch folder for each sample."""

    def __getitem__(self, i):
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "converted.npy")
            np.save(path, np.full(8, i))
            return np.load(path)


class Words:
    """A vocabulary whose method `extend` has the same name as a list's."""

    def __init__(self):
        self.words = ["pad", "cat"]

    def extend(self, words):
        for word in words:
            self.words.append(word)

    def number_of(self, word):
        return self.words.index(word)


class ExtendsOnlyAList(Rows):
    """A correct dataset, which calls `extend` on a local list and never on its vocabulary."""

    def __init__(self):
        self.vocabulary = Words()

    def __getitem__(self, i):
        tokens = [i, self.vocabulary.number_of("cat")]
        tokens.extend([0, 0])
        return torch.tensor(tokens)


class ExtendsItsVocabularyRarely(ExtendsOnlyAList):
    """A faulty dataset that adds a word to its vocabulary, but only for about one sample in 1,000."""

    def __len__(self):
        return 5000

    def __getitem__(self, i):
        word = "cat"
        if i % 997 == 500:
            word = f"rare {i}"
            self.vocabulary.extend([word])
        return i, self.vocabulary.number_of(word)
