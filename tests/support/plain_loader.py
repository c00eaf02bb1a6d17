"""Builds small loaders for the tests of frameworks, and of how a user's loader is rebuilt."""

from torch.utils.data import DataLoader

from loadertune.options import Options
from loadertune.protocol.messages import Build
from loadertune.target import parse_target
from loadertune.trial.building import builder

ROWS = list(range(64))


def loader(**attributes):
    """Returns a DataLoader of two batches, with these attributes set directly on it."""
    made = DataLoader(ROWS, 32)
    vars(made).update(attributes)
    return made


class Forever:
    """A batch sampler that repeats another batch sampler's batches without end."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches


class Repeats(DataLoader):
    """A DataLoader that keeps one endless iterator for all its epochs.

    It starts the iterator as it is built, or on first use if `lazily` is True.
    """

    def __init__(self, dataset, lazily, *arguments, **keywords):
        super().__init__(dataset, *arguments, **keywords)
        # DataLoader refuses a plain assignment to this attribute.
        vars(self)["batch_sampler"] = Forever(self.batch_sampler)
        self.batches = None if lazily else super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.batches)

    def __iter__(self):
        if not self.batches:
            self.batches = super().__iter__()
        return (next(self.batches) for _ in range(len(self)))


def built_from(make, monkeypatch):
    """Builds a loader as a trial process would, for a TARGET that names the function `make`."""
    monkeypatch.setattr(builder, "resolve", lambda _: make)
    return builder.build_target(Build(Options(parse_target("a:b")), "unused"), 0.0)
