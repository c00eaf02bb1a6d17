"""A training script whose arguments switch on habits of real scripts: `python habits.py HABIT...`."""

import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from telling import tell
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

HABITS = set(sys.argv[1:])


class Photos(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(0.004)
        if "logs-samples" in HABITS:
            with open("skipped.log", "a") as log:
                print(index, file=log)
        return torch.full((4,), index / self.count)


class Unsplit(IterableDataset):
    """A faulty stream, of which every worker yields the whole."""

    def __iter__(self):
        return map(Photos(48).__getitem__, range(48))


class Forever:
    """A batch sampler that repeats another batch sampler's batches without end."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches


class KeepsItsIterator(DataLoader):
    """A DataLoader that starts one endless iterator as it is built, and keeps it for all epochs."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        object.__setattr__(self, "batch_sampler", Forever(self.batch_sampler))
        self.stream = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.batches)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.stream)


def prepare_files():
    """Overwrites, deletes, creates or caches files before training, as the chosen habits say."""
    if "overwrites" in HABITS:
        Path("metrics.csv").touch()
        Path("metrics.csv").write_text("epoch,loss\n")
        torch.save({}, "new.pt")
        shutil.copy2("new.pt", "best.pt")
        with sqlite3.connect("runs.db") as database:
            database.execute("create table runs (loss)")
    if "deletes" in HABITS:
        subprocess.run("cd old && rm *.pt", shell=True, check=True)
        os.rename("my runs", "older runs")
    if "fresh-output" in HABITS:
        if Path("out").is_dir():
            sys.exit("out is in use")
        os.makedirs("out/logs")
        Path("out/config.yaml").write_text("lr: 1")
    if "caches" in HABITS and not Path("data/tokens.pt").exists():
        tell("preprocessed")
        os.makedirs("data")
        torch.save({}, "data/tokens.pt")


def make_loader(dataset, **order):
    """Builds a loader for the chosen habits. Training and validation may both get theirs here."""
    kind = KeepsItsIterator if "own-iterator" in HABITS else DataLoader
    own = {"num_workers": 4, "pin_memory": True} if "slow-step" in HABITS else {"num_workers": 0}
    return kind(dataset, 8, **order, **own)


def main():
    """Trains for 12 epochs, with the distribution and validation that the chosen habits ask for."""
    prepare_files()
    photos, model = Photos(128), torch.nn.Linear(4, 1)
    order = {"shuffle": True}
    if "ddp" in HABITS:
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), "first.pt")
        dist.barrier()
        model.load_state_dict(torch.load("first.pt"))
        photos, model = Photos(256), torch.nn.parallel.DistributedDataParallel(model)
        order = {"sampler": DistributedSampler(photos)}
    training, validation = make_loader(photos, **order), None
    if "validates" in HABITS:
        validation = DataLoader(Photos(96), 8, num_workers=0)
    if "same-line" in HABITS:
        validation = make_loader(Unsplit() if "unsplit" in HABITS else Photos(96))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    kept = []
    for epoch in range(12):
        for batch in training:
            model(batch).sum().backward()
            optimizer.step()
            time.sleep(3 if "slow-step" in HABITS else 0)
        if "builds-late" in HABITS:
            validation = DataLoader(Photos(96), 8, num_workers=0)
        if "keeps-loaders" in HABITS:
            kept.append(validation := make_loader(Photos(32)))
        if validation is not None and ("rarely" not in HABITS or epoch % 3 == 2):
            with torch.no_grad():
                print(sum(model(batch).sum() for batch in validation))
    print(len(multiprocessing.active_children()), "workers alive")
    torch.save(model.state_dict(), "best.pt")
    tell("finished")


if __name__ == "__main__":
    main()
