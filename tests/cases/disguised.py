"""The hazards of hazards.py again, hidden in wrappers and other types, and correct datasets that resemble
them.

tests/end_to_end/checks/test_data_checks.py has the right answer for most of them.
"""

import dataclasses
import functools
import itertools
import multiprocessing
import os
import random
import signal
import sqlite3
import threading
import time
import zipfile

import hazards
import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, get_worker_info


class Mapped(Dataset):
    """A slow dataset whose sample is `transform(index)`."""

    def __init__(self, transform=None, n=256):
        self.transform = transform
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        time.sleep(0.001)
        return self.transform(i)


class Compose:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, value):
        return functools.reduce(lambda so_far, step: step(so_far), self.steps, value)


class Flip:
    """A transform that flips its sample at random, with a generator of its own."""

    def __init__(self, rng, chance=0.5):
        self.rng = rng
        self.chance = chance

    def __call__(self, i):
        if self.rng.random() < self.chance:
            return {"image": torch.arange(4.0).flip(0) + i}
        return {"image": torch.arange(4.0) + i}


def nested_coin():
    """Returns a faulty dataset whose generator is deep inside a Subset, a ConcatDataset and a Compose."""
    inner = Mapped(Compose(int, Flip(random.Random(0))))
    return Subset(ConcatDataset([inner, inner]), range(0, 512, 2))


def reseed_flip(_worker_id):
    """A `worker_init_fn` that gives the generator of the dataset's transform the worker's own seed."""
    info = get_worker_info()
    info.dataset.transform.rng.seed(info.seed)


def rare_reseeded_coin():
    """Returns a correct loader, which rarely flips a sample, and reseeds its generator in each worker."""
    return DataLoader(Mapped(Flip(random.Random(0), 0.05)), 32, num_workers=1, worker_init_fn=reseed_flip)


class SeededByIndex(Mapped):
    """A correct dataset, which has its own generator but seeds it from the index for each sample."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.RandomState()

    def __getitem__(self, i):
        self.rng.seed(i)
        return self.rng.rand(3)


def fixed_seed(worker_id):
    """A faulty `worker_init_fn`, which gives a worker the same NumPy seed in every epoch."""
    np.random.seed(worker_id)


def noise(i):
    """Returns the index with a number from NumPy's global generator."""
    return i, np.random.rand()


def same_seed_every_epoch():
    """Returns a faulty loader, whose restarted workers repeat their random numbers in every epoch."""
    return DataLoader(Mapped(noise), 32, num_workers=2, worker_init_fn=fixed_seed)


class NoisyCollate:
    """A collate function that adds noise from its own generator, which every worker would copy."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, samples):
        return torch.tensor(samples) + torch.rand(len(samples), generator=self.generator)


def collate_with_own_generator():
    """Returns a loader whose copied random generator is in the collate function."""
    return DataLoader(Mapped(int), 32, collate_fn=NoisyCollate())


def nested_set_epoch():
    """Returns a dataset whose `set_epoch` method is hidden inside a Subset."""
    return Subset(hazards.SetEpoch(), range(256))


def set_epoch_on_a_late_part():
    """Returns a ConcatDataset of 30 parts, of which only the last has `set_epoch`.

    That part is so small that the checks are unlikely to read a sample from it.
    """
    plain = [(index, 0) for index in range(2000)]
    return ConcatDataset([plain] * 29 + [Subset(hazards.SetEpoch(), [0])])


class SharedEpoch(Mapped):
    """A correct dataset, whose `set_epoch` reaches persistent workers through shared memory."""

    def __init__(self):
        super().__init__()
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)

    def __getitem__(self, i):
        return i, int(self.epoch)


class LateCurriculum(hazards.SetEpoch):
    """A dataset whose `set_epoch` changes the samples only from epoch 5, which no short check reaches."""

    def load(self, i):
        return i, self.epoch >= 5


def nested_handle():
    """Returns a ConcatDataset whose parts hold open files, with offsets that forked workers would share."""
    return ConcatDataset([hazards.SharedHandle(), hazards.SharedHandle()])


class RewoundHandle(hazards.SharedHandle):
    """A faulty dataset with a shared file offset, which it hides by rewinding the file after each read."""

    def load(self, i):
        try:
            return super().load(i)
        finally:
            time.sleep(0.01)
            self.file.seek(0)


class LockedHandle(hazards.SharedHandle):
    """A correct dataset, whose workers share a file's offset but take a lock for each read."""

    def __init__(self):
        super().__init__()
        self.lock = multiprocessing.get_context("fork").Lock()

    def load(self, i):
        with self.lock:
            return super().load(i)


@dataclasses.dataclass
class Record:
    """A sample that is not a tensor, and holds several types that the checks must be able to compare."""

    name: str
    image: Image.Image
    array: np.ndarray
    tags: set
    half: torch.Tensor


class Batch:
    """A user's own class of batch, which also serves as the collate function."""

    def __init__(self, records):
        self.records = records


def record(i, scale=1):
    """Returns the Record for an index. `scale` changes only the shade of its image."""
    shade = (i * scale) % 256
    return Record(
        f"é{i}", Image.new("L", (4, 4), shade), np.arange(3) * i, {"a", "b", str(i)}, torch.ones(2).bfloat16()
    )


def records():
    """Returns a correct loader whose samples and batches are objects of the user's own classes."""
    return DataLoader(Mapped(record), 32, shuffle=True, collate_fn=Batch)


def darker_in_workers(i):
    """Returns a Record whose image has another shade if it is read in a worker."""
    return record(i, 2 if get_worker_info() else 1)


def records_that_differ():
    """Returns a faulty loader, whose workers change an image deep inside each batch object."""
    return DataLoader(Mapped(darker_in_workers), 32, shuffle=True, collate_fn=Batch)


def big_sum(i):
    """Returns a sum that is large enough for torch to use threads, which changes its rounding."""
    return (torch.arange(200_000.0) + i).sin().sum()


def threaded_sums():
    """Returns a correct dataset, whose values may be rounded differently in a worker with one thread."""
    return Mapped(big_sum, 64)


class OtherEveryBuild(Mapped):
    """A dataset whose rows are random, so two builds of it never have the same data."""

    def __init__(self):
        super().__init__()
        self.rows = np.random.default_rng().random((256, 4))

    def __getitem__(self, i):
        time.sleep(0.001)
        return self.rows[i]


class OneBuffer(Mapped):
    """A faulty dataset, which returns the same tensor for every sample and overwrites it for the next."""

    def __init__(self):
        super().__init__()
        self.buffer = torch.zeros(4)

    def __getitem__(self, i):
        return self.buffer.fill_(i)


def one_buffer():
    """Returns a loader without batching, so that no collate function copies OneBuffer's reused tensor."""
    return DataLoader(OneBuffer(), batch_size=None)


def scale_up(_worker_id):
    """A `worker_init_fn` that replaces the dataset's transform, and so changes the samples."""
    get_worker_info().dataset.transform = functools.partial(np.multiply, 10)


def set_up_by_worker_init():
    """Returns a loader that gives its intended samples only with workers, which set up the dataset."""
    return DataLoader(Mapped(int), 32, shuffle=True, num_workers=2, worker_init_fn=scale_up)


class Stream(IterableDataset):
    """A stream with options that make it correct or faulty.

    Unless `sharded`, every worker yields all rows. If `shuffled` is "before", each worker shuffles its own
    way before it takes its share, which is a fault. If it is True, a worker shuffles only its share. `noisy`
    adds a random field, and `distinct` limits the number of different ids.
    """

    def __init__(self, n=300, sharded=True, shuffled=False, noisy=False, distinct=None, wait=0.0005):
        self.n = n
        self.sharded = sharded
        self.shuffled = shuffled
        self.noisy = noisy
        self.distinct = distinct or n
        self.wait = wait

    def share(self):
        """Returns the slice of the rows that this worker yields."""
        info = get_worker_info()
        return slice(info.id, None, info.num_workers) if info and self.sharded else slice(None)

    def __iter__(self):
        order = random.sample(range(self.n), self.n) if self.shuffled == "before" else range(self.n)
        mine = order[self.share()]
        for i in random.sample(mine, len(mine)) if self.shuffled is True else mine:
            time.sleep(self.wait)
            yield {"id": i % self.distinct, "noise": random.random() if self.noisy else 0.0}


class CountsAtTheEnd(Stream):
    """A long stream that seeds its shuffle with a count of epochs, which it raises at the end of a pass.

    Workers that restart lose the count, and so repeat the order.
    """

    epoch = 0

    def __init__(self, n=50_000):
        super().__init__(n)
        self.epoch = 0

    def __iter__(self):
        for i in random.Random(self.epoch).sample(range(self.n), self.n)[self.share()]:
            time.sleep(self.wait)
            yield i
        self.epoch += 1


class SizedCut(IterableDataset):
    """A faulty stream, in which every worker yields as many rows as `__len__` promises for the whole."""

    def __len__(self):
        return 100_000

    def __iter__(self):
        info = get_worker_info()
        for i in itertools.islice(itertools.count(*(info.id, info.num_workers) if info else ()), len(self)):
            time.sleep(0.0005)
            yield i


class BatchesItself(Stream):
    """A correct stream that yields whole batches, whose content depends on the number of workers."""

    def __iter__(self):
        mine = torch.arange(self.n)[self.share()]
        yield from (part.clone() for part in mine.split(16))


class OnlyInWorkers(Stream):
    """A stream that assumes that it runs in a worker, and fails without one."""

    def share(self):
        info = get_worker_info()
        return slice(info.id, None, info.num_workers)


def sized_for_four():
    """Returns a loader whose epoch grows with its workers, and which its user runs with four of them."""
    return DataLoader(hazards.CutPerWorker(), 32, num_workers=4)


class ShardsAgain(IterableDataset):
    """A stream that stores its worker's share, so a persistent worker splits it again in each epoch."""

    def __init__(self, n=400):
        self.items = range(n)

    def __iter__(self):
        if info := get_worker_info():
            self.items = self.items[info.id :: info.num_workers]
        for i in self.items:
            time.sleep(0.0005)
            yield i


class LastTakesTheRest(Stream):
    """A correct stream that is split into ranges, of which the last worker's takes the remainder."""

    def __len__(self):
        return self.n

    def share(self):
        info = get_worker_info()
        number, count = (info.id, info.num_workers) if info else (0, 1)
        each = self.n // count
        return slice(number * each, None if number == count - 1 else (number + 1) * each)


class SeededByWorker(Stream):
    """A stream that seeds its noise from the worker's id and `set_epoch`, which persistent workers miss."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rng = np.random.default_rng([self.epoch, self.share().start or 0])
        for i in range(self.n)[self.share()]:
            yield i, rng.random()


class SeedsOnFirstUse(Mapped):
    """A correct dataset, which makes its generator on first use from the worker's own seed."""

    rng = None

    def __getitem__(self, i):
        self.rng = self.rng or np.random.default_rng(torch.initial_seed())
        return i, self.rng.random()


class SlowFirstSample(hazards.OwnRng):
    """A dataset with a copied generator, whose first sample takes long enough to use up a short check."""

    warm = False

    def load(self, i):
        time.sleep(0 if self.warm else 1)
        self.warm = True
        return super().load(i)


def wrong_in_the_second_half(i):
    """Returns the index, but negates it in a worker if it is above 128."""
    return -i if get_worker_info() and i > 128 else i


def one_at_a_time():
    """Returns a faulty loader with batches of one, whose first 128 batches look right."""
    return DataLoader(Mapped(wrong_in_the_second_half), batch_size=1)


class HandleAndCounter(hazards.SharedHandle):
    """A faulty dataset with a shared file offset. It holds a lock too, which does not guard the file."""

    def __init__(self):
        super().__init__()
        self.reads = multiprocessing.get_context("fork").Value("i")


class Zipped(Mapped):
    """A faulty dataset that keeps a ZIP archive open, whose offset forked workers would share."""

    def __init__(self, folder):
        super().__init__()
        path = os.path.join(folder, f"{os.getpid()}.zip")
        with zipfile.ZipFile(path, "w") as archive:
            for i in range(self.n):
                archive.writestr(str(i), str(i) * 2000)
        self.archive = zipfile.ZipFile(path)

    def __getitem__(self, i):
        return len(self.archive.read(str(i)))


class Sqlite(Mapped):
    """A dataset that keeps a SQLite connection open.

    Forked workers that only read from it get correct data.
    """

    def __init__(self, folder):
        super().__init__()
        self.database = sqlite3.connect(os.path.join(folder, f"{os.getpid()}.db"))
        with self.database:
            self.database.execute("CREATE TABLE rows (id INTEGER PRIMARY KEY, text)")
            self.database.executemany(
                "INSERT INTO rows VALUES (?, ?)", ((i, str(i) * 99) for i in range(self.n))
            )

    def __getitem__(self, i):
        return self.database.execute("SELECT text FROM rows WHERE id = ?", (i,)).fetchone()[0]


class Hdf5(Mapped):
    """A dataset that keeps an HDF5 file open. Forked workers that only read from it get correct data."""

    def __init__(self, folder):
        import h5py

        super().__init__()
        path = os.path.join(folder, f"{os.getpid()}.h5")
        with h5py.File(path, "w") as file:
            file["rows"] = np.arange(self.n * 4096).reshape(self.n, -1)
        self.file = h5py.File(path)

    def __getitem__(self, i):
        return self.file["rows"][i]


def hugging_face(folder, streaming):
    """Writes four CSV files, and returns them as a Hugging Face dataset, or as a shuffled stream."""
    import datasets

    files = [os.path.join(folder, f"{shard}.csv") for shard in range(4)]
    for shard, path in enumerate(files):
        with open(path, "w") as file:
            file.write("id,text\n" + "".join(f"{shard * 50 + i},row {i}\n" for i in range(50)))
    rows = datasets.load_dataset(
        "csv", data_files=files, split="train", streaming=streaming, cache_dir=folder
    )
    if streaming:
        rows = rows.shuffle(seed=0, buffer_size=20)
    return rows.with_format("torch")


def web_shards(folder, split=True):
    """Writes four tar shards, and returns a WebDataset of them.

    Without `split`, each worker reads them all.
    """
    import webdataset

    shards = [os.path.join(folder, f"{shard}.tar") for shard in range(4)]
    for shard, path in enumerate(shards):
        with webdataset.TarWriter(path) as writer:
            for i in range(50):
                writer.write({"__key__": f"{shard}-{i}", "cls": shard * 50 + i})
    splitter = {} if split else {"workersplitter": None}
    dataset = webdataset.WebDataset(shards, shardshuffle=False, **splitter)
    return dataset.shuffle(20).decode().to_tuple("cls")


class Unsendable(str):
    """A sample that cannot be pickled, so a worker cannot send it to the training process."""

    def __reduce__(self):
        raise TypeError("cannot pickle 'Unsendable' object")


class Faulty(Mapped):
    """A dataset that hangs, lingers, crashes or fails to send a sample, as `fault` says.

    It does so only with exactly three workers, so that one trial meets the fault and the next does not. Any
    other `fault` is the name of a signal that the worker sends to itself.
    """

    def __init__(self, fault):
        super().__init__(int, 128)
        self.fault = fault

    def __getitem__(self, i):
        info = get_worker_info()
        if info and info.num_workers == 3:
            if self.fault == "deadlock":
                threading.Event().wait()
            elif self.fault == "linger":
                threading.Thread(target=time.sleep, args=(60,)).start()
            elif self.fault == "kill-host":
                os.kill(os.getppid(), signal.SIGKILL)
            elif self.fault == "unsendable":
                return Unsendable()
            else:
                os.kill(os.getpid(), getattr(signal, self.fault))
        return i


class Slow(Mapped):
    """A correct dataset in which each sample takes four seconds."""

    def __getitem__(self, i):
        time.sleep(4)
        return i


class Huge(Mapped):
    """A correct dataset of ten million samples."""

    def __init__(self, n=10_000_000):
        super().__init__(int, n)
