"""A loader that is in use, sent to a real trial process."""

import torch
from helpers import linux_only, live
from torch.utils.data import DataLoader, TensorDataset

from loadertune.results import Settings
from loadertune.trial.building import live_objects


@linux_only
def test_a_loader_in_use_is_copied_and_left_as_it_was():
    table, scale = torch.arange(64), 2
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
    assert (vars(loader) == before, table.is_shared(), sum(loader)) == (True, False, 128)
