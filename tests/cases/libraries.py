"""Datasets that use real libraries in the ways that their manuals show."""

import os
import random
import time
from pathlib import Path

import numpy as np
from field_hazards import Slow, epoch_seed, share
from torch.utils.data import IterableDataset

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


class Augmented(Slow):
    """Applies an albumentations pipeline to the same grey image for every sample."""

    def __init__(self, transform):
        self.transform = transform

    def load(self, i):
        return self.transform(image=np.full((32, 32, 3), 128, np.uint8))["image"]


def albumentations():
    """Returns a dataset whose albumentations pipeline owns two generators, which its transforms share."""
    import albumentations as a

    return Augmented(a.Compose([a.RandomBrightnessContrast(p=1), a.CoarseDropout((3, 3), p=1)]))


def _scan(item):
    """Stands in for loading a medical scan."""
    time.sleep(0.004)
    return np.ones((1, 8, 8), np.float32)


def monai():
    """Returns a MONAI dataset.

    Each transform has a RandomState, which only MONAI's own DataLoader reseeds.
    """
    from monai import data, transforms

    steps = [_scan, transforms.RandGaussianNoise(prob=1), transforms.RandScaleIntensity(0.5, prob=1)]
    return data.Dataset(list(range(512)), transforms.Compose(steps))


class Parquet(IterableDataset):
    """A stream of Parquet files, which are shuffled and then split between workers.

    It is correct only if `alike`. Otherwise each worker shuffles its own way, so the shares overlap.
    """

    def __init__(self, folder, alike):
        import pyarrow.parquet

        self.paths = [Path(folder, f"{n}.parquet") for n in range(16)]
        self.alike = alike
        for n, path in enumerate(self.paths):
            if not path.exists():
                pyarrow.parquet.write_table(pyarrow.table({"id": range(500 * n, 500 * n + 500)}), path)

    def __iter__(self):
        import pyarrow.parquet

        first, stride = share()
        order = random.Random(epoch_seed()) if self.alike else random
        for path in order.sample(self.paths, len(self.paths))[first::stride]:
            for row in pyarrow.parquet.read_table(path).to_pylist():
                time.sleep(0.001)
                yield row["id"]


class Postgres(Slow):
    """A dataset that queries PostgreSQL. It is correct only if it connects again in each process."""

    def __init__(self, socket_folder, in_each_process):
        self.address = f"host={socket_folder} user=tests dbname=postgres"
        self.in_each_process = in_each_process
        self.owner = None
        if not in_each_process:
            self.connect()

    def connect(self):
        import psycopg

        self.connection = psycopg.connect(self.address, autocommit=True)
        self.owner = os.getpid()

    def load(self, i):
        if self.in_each_process and self.owner != os.getpid():
            self.connect()
        return self.connection.execute("select %s::int", (i,)).fetchone()[0]
