"""The loaders that the factory rebuilds, in real workers."""

import pytest
from helpers import linux_only
from plain_loader import ROWS, loader
from torch.utils.data import Subset

from loadertune.results import Settings
from loadertune.trial.loaders import LoaderFactory


@linux_only
@pytest.mark.parametrize("settings", [Settings(), Settings(1, "fork")], ids=str)
def test_timing_and_checks_both_read_a_wrapped_dataset(settings):
    names = {"loader_kwargs": settings.keywords, "wrap_dataset": lambda rows: Subset(rows, ROWS[::-1])}
    factory = LoaderFactory(loader(), lambda: names)
    assert [batch.tolist() for batch in factory.real(lambda: iter([[0, 1]]))] == [[63, 62]]
    assert list(factory.instrumented(lambda: iter([[0, 1]]), sum)) == [63 + 62]
