"""A dataset of five integers. With three workers it takes milliseconds on Linux, and many seconds on a Mac.

loadertune examples/five_integers.py:loader --epochs 1 --like macos
"""

from torch.utils.data import DataLoader, Dataset


class FiveIntegers(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index


def loader():
    return DataLoader(FiveIntegers(), batch_size=1, num_workers=3)
