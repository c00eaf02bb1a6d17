"""Shorthands for asking which wrappers a dataset would bear."""

from helpers import workload_with
from torch.utils.data import DataLoader, Dataset

from loadertune.protocol.messages import Inspect
from loadertune.trial.building.builder import BuiltLoader
from loadertune.trial.inspecting.traits import traits_of
from loadertune.trial.sampling import Indices


def built(dataset, **more):
    loader = DataLoader(dataset, 8, **more)
    workload = workload_with(samples=len(dataset), batch_size=8, batches=len(loader))
    return BuiltLoader(loader, workload, None, Indices(loader, 0, False))


def traits(dataset, **more):
    return traits_of(built(dataset, **more), Inspect(16, True, 60), lambda _: None)


def made(read, **attributes):
    """A dataset whose `__getitem__` is `read`."""
    dataset = type("Made", (Dataset,), {"__getitem__": read, "__len__": lambda _: 200})()
    vars(dataset).update(attributes)
    return dataset


def counts(self, i):
    self.reads += 1
    return i


def rarely_decodes(self, i):
    return self.decode(i) if i == 199 else i
