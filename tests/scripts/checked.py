"""A training script for `loadertune check`, with the faults that its arguments name."""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

FAULTS = set(sys.argv[1:])


class Photos(Dataset):
    """The training data, which raises, hangs or kills its worker if the script's arguments say so."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if "raises" in FAULTS:
            raise OSError(f"[red]{index}.jpg is missing")
        if "hangs" in FAULTS and get_worker_info():
            time.sleep(3600)
        if "dies" in FAULTS and get_worker_info():
            os.abort()
        return torch.full((4,), float(index))


class Held(IterableDataset):
    """The validation stream, which is split between workers unless the arguments include "unsplit"."""

    def __iter__(self):
        info = get_worker_info()
        rows = range(24)
        if info and "unsplit" not in FAULTS:
            rows = rows[info.id :: info.num_workers]
        return (torch.full((4,), float(row)) for row in rows)


def main():
    if "crashes" in FAULTS:
        raise KeyError("config")
    workers = 0 if "no-workers" in FAULTS else 2
    training = DataLoader(Photos(), 8, True, num_workers=workers, persistent_workers=workers > 0)
    validation = DataLoader(Held(), 8, num_workers=workers)
    weight = torch.ones((), requires_grad=True)
    for _ in range(3):
        for batch in training:
            (weight * batch).sum().backward()
        with torch.no_grad():
            print(sum(batch.sum() for batch in validation))
        torch.save(weight, "best.pt")


if __name__ == "__main__":
    main()
