"""A plain DataLoader, for the frameworks' look-alikes to wrap."""

from torch.utils.data import DataLoader

ROWS = list(range(64))


def loader(**attributes):
    made = DataLoader(ROWS, 32)
    vars(made).update(attributes)
    return made
