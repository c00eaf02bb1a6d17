"""The loaders that the factory rebuilds, in real workers."""

import pytest
from helpers import linux_only
from plain_loader import ROWS, Repeats, built_from, loader
from torch.utils.data import Subset

from loadertune.answer.snippet import keywords_for
from loadertune.results import Settings
from loadertune.trial.loaders import LoaderFactory


@linux_only
@pytest.mark.parametrize("settings", [Settings(), Settings(1, "fork")], ids=str)
def test_timing_and_checks_both_read_a_wrapped_dataset(settings):
    names = {"loader_kwargs": settings.keywords, "wrap_dataset": lambda rows: Subset(rows, ROWS[::-1])}
    factory = LoaderFactory(loader(), lambda: names)
    assert [batch.tolist() for batch in factory.real(lambda: iter([[0, 1]]))] == [[63, 62]]
    assert list(factory.instrumented(lambda: iter([[0, 1]]), sum)) == [63 + 62]


class TakesOnlyWorkers(Repeats):
    """A loader class whose constructor takes `num_workers` and no other DataLoader keyword."""

    def __init__(self, num_workers):
        super().__init__(ROWS, False, 32, num_workers=num_workers)


WORKER_KEYWORDS = ["num_workers", "multiprocessing_context", "persistent_workers"]


@linux_only
@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (lambda: Repeats(ROWS, False, 32, num_workers=1, prefetch_factor=4), WORKER_KEYWORDS),
        (lambda: Repeats(ROWS, True, 32, False, None, None, 0), WORKER_KEYWORDS),
        (lambda: TakesOnlyWorkers(0), ["num_workers"]),
    ],
)
def test_a_class_that_keeps_its_iterator_is_rebuilt_through_its_constructor(make, keywords, monkeypatch):
    built = built_from(make, monkeypatch)
    settings = Settings(2, "fork", persistent_workers=True)
    assert list(keywords_for(settings, built.workload)) == keywords
    assert built.workload.batches == 2
    assert built.findings[0].rules_out(Settings(2, "fork"))
    for asked in (settings, Settings()):
        factory = LoaderFactory(built.loader, lambda s=asked: {"loader_kwargs": s.keywords}, built.rebuild)
        rebuilt = factory.real(lambda: built.indices.starting_at(0))
        assert [row for batch in rebuilt for row in batch.tolist()] == ROWS
        assert rebuilt.num_workers == asked.num_workers
        assert rebuilt.persistent_workers == asked.persistent_workers
