"""Helpers that inspect a dataset as a trial process does, to learn whether threads or a cache are safe."""

from helpers import workload_with
from torch.utils.data import DataLoader, Dataset

from loadertune.protocol.messages import Inspect
from loadertune.trial.building.builder import BuiltLoader
from loadertune.trial.inspecting.traits import traits_of
from loadertune.trial.sampling import Indices


def built(dataset, **more):
    """Returns the BuiltLoader that a trial process would hold for this dataset. `more` goes to DataLoader."""
    loader = DataLoader(dataset, 8, **more)
    workload = workload_with(samples=len(dataset), batch_size=8, batches=len(loader))
    return BuiltLoader(loader, workload, None, Indices(loader, 0, False))


def traits(dataset, **more):
    """Inspects the dataset in this process, and returns the traits that decide which wrappers suit it."""
    return traits_of(built(dataset, **more), Inspect(16, True, 60), lambda _: None)


def made(read, **attributes):
    """Returns a dataset of 200 samples that has these attributes, and whose `__getitem__` is `read`."""
    dataset_class = type("Made", (Dataset,), {"__getitem__": read, "__len__": lambda _: 200})
    dataset = dataset_class()
    vars(dataset).update(attributes)
    return dataset


def counts(self, i):
    """A `__getitem__` for `made`, which changes the dataset's state on every read."""
    self.reads += 1
    return i


def rarely_decodes(self, i):
    """A `__getitem__` for `made`, which calls the dataset's `decode` only for the last sample."""
    return self.decode(i) if i == 199 else i
