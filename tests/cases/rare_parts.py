"""Large concatenations in which one small part is unsafe for several workers."""

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset


class Plain(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return float(index)


class WithGenerator(Plain):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rng.random()


class WithFile(Plain):
    def __init__(self):
        self.file = open(__file__, "rb", buffering=0)

    def __getitem__(self, index):
        self.file.seek(index)
        return float(self.file.read(1)[0])


def among_plain_parts(part, place=250, parts=300):
    return ConcatDataset([part if number == place else Plain() for number in range(parts)])


def rare_generator():
    return among_plain_parts(WithGenerator())


def rare_file_in_a_split():
    whole = among_plain_parts(WithFile())
    return Subset(whole, list(range(1, len(whole), 2)))


def rare_file_without_batches():
    return DataLoader(among_plain_parts(WithFile()), batch_size=None, shuffle=True)


def no_rare_part():
    return among_plain_parts(Plain())
