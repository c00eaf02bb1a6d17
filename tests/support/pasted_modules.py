"""Runs a remedy's snippet as a module of this process, whose workers are then forked."""

import warnings

from remedy_examples import suiting
from torch.utils.data import DataLoader

from loadertune.answer.pasting import pasting
from loadertune.answer.snippet import snippet_for


def pasted_module(snippet, folder, monkeypatch):
    """Returns the names that the snippet defines."""
    monkeypatch.syspath_prepend(folder)
    return pasting(snippet, folder)()


def snippet_of(remedy, **facts):
    return snippet_for(*suiting(remedy, **facts))


def loader_with(names, dataset, batch_size=4, **keywords):
    if "wrap_dataset" in names:
        dataset = names["wrap_dataset"](dataset)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        return DataLoader(dataset, batch_size, **{**names["loader_kwargs"], **keywords})
