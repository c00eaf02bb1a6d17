"""Imports a remedy's printed snippet into the test's own process, and builds loaders with it."""

import warnings

from remedy_examples import suiting
from torch.utils.data import DataLoader

from loadertune.answer.pasting import pasting
from loadertune.answer.snippet import snippet_for


def pasted_module(snippet, folder, monkeypatch):
    """Imports the snippet as a module in `folder`, and returns the names that it defines."""
    monkeypatch.syspath_prepend(folder)
    import_snippet = pasting(snippet, folder)
    return import_snippet()


def snippet_of(remedy, **facts):
    """Returns the code that loadertune prints for this remedy, on a workload that suits it."""
    settings, workload = suiting(remedy, **facts)
    return snippet_for(settings, workload)


def loader_with(names, dataset, batch_size=4, **keywords):
    """Returns a DataLoader that uses a snippet's `loader_kwargs` and any `wrap_dataset`.

    `names` holds what the snippet defines. `keywords` override its `loader_kwargs`.
    """
    if "wrap_dataset" in names:
        dataset = names["wrap_dataset"](dataset)
    keywords = {**names["loader_kwargs"], **keywords}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        return DataLoader(dataset, batch_size, **keywords)
