"""Large concatenations in which one small part is unsafe for several workers."""

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset


class Plain(Dataset):
    """A correct dataset of four samples."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return float(index)


class WithGenerator(Plain):
    """A faulty dataset with its own generator, from which every worker would draw the same numbers."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rng.random()


class WithFile(Plain):
    """A faulty dataset that keeps a file open, whose offset forked workers would share."""

    def __init__(self):
        self.file = open(__file__, "rb", buffering=0)

    def __getitem__(self, index):
        self.file.seek(index)
        return float(self.file.read(1)[0])


def among_plain_parts(part, place=250, parts=300):
    """Returns a ConcatDataset of `parts` parts, which has `part` at position `place` and Plain elsewhere."""
    return ConcatDataset([part if number == place else Plain() for number in range(parts)])


def rare_generator():
    """Returns a ConcatDataset in which one part of 300 has its own generator."""
    return among_plain_parts(WithGenerator())


def rare_file_in_a_split():
    """Returns every second sample of a ConcatDataset in which one part of 300 keeps a file open."""
    whole = among_plain_parts(WithFile())
    return Subset(whole, list(range(1, len(whole), 2)))


def rare_file_without_batches():
    """Returns a shuffled loader without batching, in which one part of 300 keeps a file open."""
    return DataLoader(among_plain_parts(WithFile()), batch_size=None, shuffle=True)


def no_rare_part():
    """Returns a ConcatDataset of 300 parts that are all correct."""
    return among_plain_parts(Plain())
