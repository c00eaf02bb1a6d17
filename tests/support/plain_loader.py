"""Small loaders, for the tests of frameworks and of rebuilding."""

from torch.utils.data import DataLoader

from loadertune.options import Options
from loadertune.protocol.messages import Build
from loadertune.target import parse_target
from loadertune.trial.building import builder

ROWS = list(range(64))


def loader(**attributes):
    made = DataLoader(ROWS, 32)
    vars(made).update(attributes)
    return made


class Forever:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        while True:
            yield from self.batches


class Repeats(DataLoader):
    """Starts its iterator as it is built, or else on first use."""

    def __init__(self, dataset, lazily, *arguments, **keywords):
        super().__init__(dataset, *arguments, **keywords)
        vars(self)["batch_sampler"] = Forever(self.batch_sampler)
        self.batches = None if lazily else super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.batches)

    def __iter__(self):
        self.batches = self.batches or super().__iter__()
        return (next(self.batches) for _ in range(len(self)))


def built_from(make, monkeypatch):
    monkeypatch.setattr(builder, "resolve", lambda _: make)
    return builder.build_target(Build(Options(parse_target("a:b")), "unused"), 0.0)
