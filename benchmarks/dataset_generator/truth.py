"""Learns from plain DataLoaders which settings keep a module's data. It uses no code of loadertune.

The module's own training code runs twice without workers, under different global seeds. These references show
what is fixed and what is chance. It then runs once with each setting, which is rejected if training

- fails,
- gets other samples in some epoch, or gets them more or less often,
- gets the same random draw more often,
- gets the same order in two epochs where the references never do,
- gets batches with far fewer classes, or
- reads back other values from the dataset.

Each run has a process and a folder of its own, and a shuffled map-style dataset gets the same indices in all.
The truth knows how samples are laid out, as draft.py describes, and nothing of a module's ingredients.
"""

import collections
import importlib
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from dataset_generator.cases import MODULE_NAME
from dataset_generator.setting import ACCEPTED, Ruling, Setting
from dataset_generator.streams import NO_WAITS

# These are shares of the classes that a batch holds without workers. "About as well mixed" has no sharp edge,
# so a setting between the two is borderline, and neither verdict on it is held against the checks.
_CLEARLY_LESS_MIXED = 0.7
_AS_WELL_MIXED = 0.85

_HANG_SECONDS = 60
_PADDING = 0

Epoch = dict[str, list[Hashable]]  # It maps each field to its values, in the order that training got them.


@dataclass
class Run:
    """Everything that the training code received in one run, or the error that stopped it."""

    epochs: list[Epoch]
    classes_in_batches: list[int]  # This is the number of different labels in each full batch.
    read_back: object = None  # The training code read these values from the dataset's state.
    error: str = ""


def rulings(text: str, settings: list[Setting]) -> list[Ruling]:
    """Returns the truth about each setting, for the module with this text."""
    references = (
        _run_in_new_process(text, Setting(0), seed=1),
        _run_in_new_process(text, Setting(0), seed=2),
    )
    for reference in references:
        if reference.error:
            raise RuntimeError(f"The module fails without workers: {reference.error}")
    results = []
    for setting in settings:
        run = _run_in_new_process(text, setting, seed=3)
        results.append(_rule(run, references, setting))
    return results


def _run_in_new_process(text: str, setting: Setting, seed: int) -> Run:
    """Trains on the module whose source is `text`, in a forked process and a new folder. Returns the Run."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        process = context.Process(target=_run_and_send, args=(text, setting, seed, folder, sender))
        process.start()
        sender.close()
        run = receiver.recv()
        process.join()
    return run


def _run_and_send(text: str, setting: Setting, seed: int, folder: str, sender: Connection) -> None:
    """Writes the module into `folder`, seeds the global generators, trains, and sends back the Run."""
    Path(folder, f"{MODULE_NAME}.py").write_text(text, encoding="utf-8")
    sys.path.insert(0, folder)
    os.environ[NO_WAITS] = "1"
    os.dup2(2, 1)  # What the module prints must not mix with the rulings.
    warnings.simplefilter("ignore")
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        run = _train(setting)
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        run = Run([], [], error=f"{type(error).__name__}: {last_line}")
    sender.send(run)


def _train(setting: Setting) -> Run:
    """Runs the generated module's training code with this setting, and records every batch that it gets."""
    module = importlib.import_module(MODULE_NAME)
    loader = _with_setting(module.make(), setting)
    run = Run([{} for _ in range(module.EPOCHS)], [])

    def step(epoch: int, batch: dict[str, Any]) -> None:
        for name, column in batch.items():
            values = column.tolist()
            if column.ndim > 1:
                values = [tuple(value) for value in values]
            run.epochs[epoch].setdefault(name, []).extend(values)
        if "label" in batch and len(batch["label"]) == loader.batch_size:
            classes = set(batch["label"].tolist())
            run.classes_in_batches.append(len(classes))

    run.read_back = module.train(loader, step)
    return run


def _with_setting(own: DataLoader, setting: Setting) -> DataLoader:
    """Returns a DataLoader like the module's own, but with the setting's workers and any pasted snippet.

    A shuffled loader gets a sampler with a fixed seed, so that every run reads the same indices.
    """
    keywords: dict[str, Any] = {
        "batch_size": own.batch_size,
        "collate_fn": own.collate_fn,
        "worker_init_fn": own.worker_init_fn,
    }
    if isinstance(own.sampler, RandomSampler):
        keywords["sampler"] = RandomSampler(own.dataset, generator=torch.Generator().manual_seed(0))
    if setting.workers:
        keywords["num_workers"] = setting.workers
        keywords["persistent_workers"] = setting.persistent
        keywords["multiprocessing_context"] = "fork"
        keywords["timeout"] = _HANG_SECONDS
    dataset = own.dataset
    if setting.snippet:
        pasted: dict[str, Any] = {"__name__": "pasted"}
        exec(setting.snippet, pasted)
        keywords.update(pasted["loader_kwargs"])
        if "wrap_dataset" in pasted:
            dataset = pasted["wrap_dataset"](dataset)
    return DataLoader(dataset, **keywords)


def _rule(run: Run, references: tuple[Run, Run], setting: Setting) -> Ruling:
    """Accepts or rejects a run with workers, by comparing it with two reference runs without workers."""
    if run.error:
        return Ruling("rejected", "error", run.error)
    first, second = references
    for number, epoch in enumerate(run.epochs):
        if "tokens" in first.epochs[number]:
            difference = _difference_in_tokens(epoch, first.epochs[number], setting.workers)
        else:
            difference = _difference_in_samples(epoch, first.epochs[number], second.epochs[number])
        if difference:
            return Ruling("rejected", "samples", f"epoch {number} {difference}")

    if first.read_back == second.read_back and run.read_back != first.read_back:
        return Ruling("rejected", "read-back", "the training code reads back other values")
    repeats = _repeated_draws(run)
    usual_repeats = max(_repeated_draws(first), _repeated_draws(second))
    if repeats > usual_repeats:
        return Ruling("rejected", "draws", f"{repeats} draws are repeats, not {usual_repeats}")
    if _distinct_orders(run) < min(_distinct_orders(first), _distinct_orders(second)):
        return Ruling("rejected", "order", "epochs repeat their order")
    return _rule_on_mixing(run, references)


def _difference_in_samples(epoch: Epoch, first: Epoch, second: Epoch) -> str:
    """Says how an epoch's samples differ from those in two reference runs, or returns "" if they do not.

    The order of the samples and their random `noise` field are ignored.
    """
    rows = epoch.get("row", [])
    usual_rows = first["row"]
    if len(rows) != len(usual_rows):
        return f"has {len(rows)} samples, not {len(usual_rows)}"
    if len(set(rows)) != len(set(usual_rows)):
        return f"has {len(set(rows))} distinct rows, not {len(set(usual_rows))}"

    def differs(view: Callable[[Epoch, str], object], name: str) -> bool:
        """Returns True if the two references agree on this view of a field, and the epoch does not."""
        usual = view(first, name)
        return view(epoch, name) != usual and view(second, name) == usual

    if differs(_sorted_values, "row"):
        return "has other rows"
    for name in sorted(first.keys() - {"row", "noise"}):
        # In a shuffled stream, a counter's values fall on other rows in each run, but are the same values.
        if differs(_values_by_row, name) or differs(_sorted_values, name):
            return f"has other values of `{name}`"
    return ""


def _sorted_values(epoch: Epoch, name: str) -> list[Hashable]:
    """Returns all the values of one field in an epoch, whatever rows they belong to."""
    return sorted(epoch[name])


def _values_by_row(epoch: Epoch, name: str) -> list[tuple[Hashable, Hashable]]:
    """Returns the sorted (row, value) pairs of one field in an epoch."""
    return sorted(zip(epoch["row"], epoch[name], strict=True))


def _difference_in_tokens(epoch: Epoch, reference: Epoch, workers: int) -> str:
    """Says how an epoch's packed tokens differ from those in a reference run, or returns "" if they do not.

    Only the counts of tokens are compared, because workers cut the blocks at other places. A small difference
    is allowed, because each worker may drop the last tokens, which fill no block.
    """
    block_length = len(reference["tokens"][0])
    tokens = _token_counts(epoch)
    usual = _token_counts(reference)
    lost = (usual - tokens).total()
    gained = (tokens - usual).total()
    if lost >= workers * block_length or gained >= block_length:
        return f"lacks {lost} of {usual.total()} tokens, and has {gained} others"
    return ""


def _token_counts(epoch: Epoch) -> collections.Counter[int]:
    """Counts how often each token occurs in an epoch's packed blocks, without the padding."""
    counts: collections.Counter[int] = collections.Counter()
    for block in epoch.get("tokens", []):
        counts.update(block)
    del counts[_PADDING]
    return counts


def _repeated_draws(run: Run) -> int:
    """Returns how many of a run's random numbers repeat an earlier one, over all its epochs."""
    draws = []
    for epoch in run.epochs:
        draws += epoch.get("noise", [])
    return len(draws) - len(set(draws))


def _distinct_orders(run: Run) -> int:
    """Returns in how many different orders the run's epochs delivered their samples."""
    name = "tokens" if "tokens" in run.epochs[0] else "row"
    return len({tuple(epoch[name]) for epoch in run.epochs})


def _rule_on_mixing(run: Run, references: tuple[Run, Run]) -> Ruling:
    """Judges whether the run's batches hold about as many different classes as those of the references."""
    if not run.classes_in_batches:
        return ACCEPTED
    classes = statistics.mean(run.classes_in_batches)
    usual = statistics.mean(references[0].classes_in_batches + references[1].classes_in_batches)
    if classes >= _AS_WELL_MIXED * usual:
        return ACCEPTED
    outcome = "rejected" if classes < _CLEARLY_LESS_MIXED * usual else "borderline"
    return Ruling(outcome, "mixing", f"a batch holds {classes:.1f} classes, not {usual:.1f}")


def main() -> None:
    """Reads a module and settings as JSON from standard input, and prints the ruling on each setting as JSON.

    comparison.py runs this in a process of its own.
    """
    request = json.load(sys.stdin)
    settings = [Setting(**fields) for fields in request["settings"]]
    answers = rulings(request["text"], settings)
    json.dump([vars(ruling) for ruling in answers], sys.stdout)
