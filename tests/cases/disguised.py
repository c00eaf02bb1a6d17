"""The hazards again, inside wrappers and other types, and more look-alikes that must raise no alarm."""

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
    def __init__(self, transform=None, n=256):
        self.transform, self.n = transform, n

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
    def __init__(self, rng, chance=0.5):
        self.rng, self.chance = rng, chance

    def __call__(self, i):
        return {
            "image": torch.arange(4.0).flip(0) + i
            if self.rng.random() < self.chance
            else torch.arange(4.0) + i
        }


def nested_coin():
    inner = Mapped(Compose(int, Flip(random.Random(0))))
    return Subset(ConcatDataset([inner, inner]), range(0, 512, 2))


def reseed_flip(_worker_id):
    info = get_worker_info()
    info.dataset.transform.rng.seed(info.seed)


def rare_reseeded_coin():
    return DataLoader(Mapped(Flip(random.Random(0), 0.05)), 32, num_workers=1, worker_init_fn=reseed_flip)


class SeededByIndex(Mapped):
    def __init__(self):
        super().__init__()
        self.rng = np.random.RandomState()

    def __getitem__(self, i):
        self.rng.seed(i)
        return self.rng.rand(3)


def fixed_seed(worker_id):
    np.random.seed(worker_id)


def noise(i):
    return i, np.random.rand()


def same_seed_every_epoch():
    return DataLoader(Mapped(noise), 32, num_workers=2, worker_init_fn=fixed_seed)


class NoisyCollate:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, samples):
        return torch.tensor(samples) + torch.rand(len(samples), generator=self.generator)


def collate_with_own_generator():
    return DataLoader(Mapped(int), 32, collate_fn=NoisyCollate())


def nested_set_epoch():
    return Subset(hazards.SetEpoch(), range(256))


def set_epoch_on_a_late_part():
    """Only the last of 30 parts has `set_epoch`, and it is too small for the checks to read a sample of."""
    plain = [(index, 0) for index in range(2000)]
    return ConcatDataset([plain] * 29 + [Subset(hazards.SetEpoch(), [0])])


class SharedEpoch(Mapped):
    def __init__(self):
        super().__init__()
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)

    def __getitem__(self, i):
        return i, int(self.epoch)


class LateCurriculum(hazards.SetEpoch):
    def load(self, i):
        return i, self.epoch >= 5


def nested_handle():
    return ConcatDataset([hazards.SharedHandle(), hazards.SharedHandle()])


class RewoundHandle(hazards.SharedHandle):
    """Every read leaves the file where it found it."""

    def load(self, i):
        try:
            return super().load(i)
        finally:
            time.sleep(0.01)
            self.file.seek(0)


class LockedHandle(hazards.SharedHandle):
    def __init__(self):
        super().__init__()
        self.lock = multiprocessing.get_context("fork").Lock()

    def load(self, i):
        with self.lock:
            return super().load(i)


@dataclasses.dataclass
class Record:
    name: str
    image: Image.Image
    array: np.ndarray
    tags: set
    half: torch.Tensor


class Batch:
    def __init__(self, records):
        self.records = records


def record(i, scale=1):
    shade = (i * scale) % 256
    return Record(
        f"é{i}", Image.new("L", (4, 4), shade), np.arange(3) * i, {"a", "b", str(i)}, torch.ones(2).bfloat16()
    )


def records():
    return DataLoader(Mapped(record), 32, shuffle=True, collate_fn=Batch)


def darker_in_workers(i):
    return record(i, 2 if get_worker_info() else 1)


def records_that_differ():
    return DataLoader(Mapped(darker_in_workers), 32, shuffle=True, collate_fn=Batch)


def big_sum(i):
    return (torch.arange(200_000.0) + i).sin().sum()


def threaded_sums():
    return Mapped(big_sum, 64)


class OtherEveryBuild(Mapped):
    def __init__(self):
        super().__init__()
        self.rows = np.random.default_rng().random((256, 4))

    def __getitem__(self, i):
        time.sleep(0.001)
        return self.rows[i]


class OneBuffer(Mapped):
    def __init__(self):
        super().__init__()
        self.buffer = torch.zeros(4)

    def __getitem__(self, i):
        return self.buffer.fill_(i)


def one_buffer():
    return DataLoader(OneBuffer(), batch_size=None)


def scale_up(_worker_id):
    get_worker_info().dataset.transform = functools.partial(np.multiply, 10)


def set_up_by_worker_init():
    return DataLoader(Mapped(int), 32, shuffle=True, num_workers=2, worker_init_fn=scale_up)


class Stream(IterableDataset):
    def __init__(self, n=300, sharded=True, shuffled=False, noisy=False, distinct=None, wait=0.0005):
        self.n, self.sharded, self.shuffled, self.noisy = n, sharded, shuffled, noisy
        self.distinct, self.wait = distinct or n, wait

    def share(self):
        info = get_worker_info()
        return slice(info.id, None, info.num_workers) if info and self.sharded else slice(None)

    def __iter__(self):
        order = random.sample(range(self.n), self.n) if self.shuffled == "before" else range(self.n)
        mine = order[self.share()]
        for i in random.sample(mine, len(mine)) if self.shuffled is True else mine:
            time.sleep(self.wait)
            yield {"id": i % self.distinct, "noise": random.random() if self.noisy else 0.0}


class CountsAtTheEnd(Stream):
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
    def __len__(self):
        return 100_000

    def __iter__(self):
        info = get_worker_info()
        for i in itertools.islice(itertools.count(*(info.id, info.num_workers) if info else ()), len(self)):
            time.sleep(0.0005)
            yield i


class BatchesItself(Stream):
    def __iter__(self):
        mine = torch.arange(self.n)[self.share()]
        yield from (part.clone() for part in mine.split(16))


class OnlyInWorkers(Stream):
    def share(self):
        info = get_worker_info()
        return slice(info.id, None, info.num_workers)


def sized_for_four():
    return DataLoader(hazards.CutPerWorker(), 32, num_workers=4)


class ShardsAgain(IterableDataset):
    def __init__(self, n=400):
        self.items = range(n)

    def __iter__(self):
        if info := get_worker_info():
            self.items = self.items[info.id :: info.num_workers]
        for i in self.items:
            time.sleep(0.0005)
            yield i


class LastTakesTheRest(Stream):
    def __len__(self):
        return self.n

    def share(self):
        info = get_worker_info()
        number, count = (info.id, info.num_workers) if info else (0, 1)
        each = self.n // count
        return slice(number * each, None if number == count - 1 else (number + 1) * each)


class SeededByWorker(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rng = np.random.default_rng([self.epoch, self.share().start or 0])
        for i in range(self.n)[self.share()]:
            yield i, rng.random()


class SeedsOnFirstUse(Mapped):
    rng = None

    def __getitem__(self, i):
        self.rng = self.rng or np.random.default_rng(torch.initial_seed())
        return i, self.rng.random()


class SlowFirstSample(hazards.OwnRng):
    warm = False

    def load(self, i):
        time.sleep(0 if self.warm else 1)
        self.warm = True
        return super().load(i)


def wrong_in_the_second_half(i):
    return -i if get_worker_info() and i > 128 else i


def one_at_a_time():
    return DataLoader(Mapped(wrong_in_the_second_half), batch_size=1)


class HandleAndCounter(hazards.SharedHandle):
    def __init__(self):
        super().__init__()
        self.reads = multiprocessing.get_context("fork").Value("i")


class Zipped(Mapped):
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
    import datasets

    files = [os.path.join(folder, f"{shard}.csv") for shard in range(4)]
    for shard, path in enumerate(files):
        with open(path, "w") as file:
            file.write("id,text\n" + "".join(f"{shard * 50 + i},row {i}\n" for i in range(50)))
    rows = datasets.load_dataset(
        "csv", data_files=files, split="train", streaming=streaming, cache_dir=folder
    )
    return (rows.shuffle(seed=0, buffer_size=20) if streaming else rows).with_format("torch")


def web_shards(folder, split=True):
    import webdataset

    shards = [os.path.join(folder, f"{shard}.tar") for shard in range(4)]
    for shard, path in enumerate(shards):
        with webdataset.TarWriter(path) as writer:
            for i in range(50):
                writer.write({"__key__": f"{shard}-{i}", "cls": shard * 50 + i})
    splitter = {} if split else {"workersplitter": None}
    return webdataset.WebDataset(shards, shardshuffle=False, **splitter).shuffle(20).decode().to_tuple("cls")


class Unsendable(str):
    def __reduce__(self):
        raise TypeError("cannot pickle 'Unsendable' object")


class Faulty(Mapped):
    """Misbehaves only with exactly three workers, so that one trial meets it and the next does not."""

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
    def __getitem__(self, i):
        time.sleep(4)
        return i


class Huge(Mapped):
    def __init__(self, n=10_000_000):
        super().__init__(int, n)
