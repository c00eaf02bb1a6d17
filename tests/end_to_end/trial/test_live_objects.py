"""Live objects, and the keywords of a result, can be sent to real processes."""

from dataclasses import replace

import torch
from helpers import FIXTURES, linux_only, live
from torch.utils.data import DataLoader, TensorDataset

import loadertune
from loadertune.report import files
from loadertune.results import Settings
from loadertune.trial.building import live_objects


@linux_only
def test_a_loader_in_use_is_copied_and_left_as_it_was():
    table = torch.arange(64)
    scale = 2
    loader = DataLoader(
        TensorDataset(table),
        8,
        collate_fn=lambda rows: scale * len(rows),
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    assert sum(loader) == 128
    before = dict(vars(loader))
    with live(live_objects.pack(loader), epochs=1) as run:
        assert run.log.workload.baseline == Settings(1, "fork", persistent_workers=True)
        assert run.measure(Settings(2, "fork"), "search").epochs[0].batches == 8
    assert vars(loader) == before
    assert not table.is_shared()
    assert sum(loader) == 128


def test_kwargs_hold_the_remedies_in_a_form_that_spawned_workers_take():
    saved = files.load(FIXTURES / "result-1.json")
    chosen = replace(saved.recommendation, settings=Settings(1, "spawn", remedies=("by-value",)))
    result = loadertune.Result(**vars(saved) | {"recommendation": chosen})
    (batch,) = DataLoader(range(4), 4, **result.kwargs)
    assert batch.tolist() == [0, 1, 2, 3]
    assert not batch.is_shared()
