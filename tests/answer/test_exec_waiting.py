"""The waiting that `exec` reports, on a clock that is made up."""

from unittest import mock

import pytest
from made_up_clock import Clock, SlowSamples
from torch.utils.data import DataLoader

from loadertune.answer.exec import waiting


@pytest.mark.parametrize(("overlap_seconds", "said"), [(0.0, "3.0 s"), (0.1, "2.0 s"), (0.5, "0.0 ms")])
def test_a_fetch_that_a_device_works_through_is_no_wait(overlap_seconds, said, monkeypatch, request):
    lines = []
    monkeypatch.setattr(waiting, "say", lines.append)
    monkeypatch.setattr(waiting.multiprocessing.util, "Finalize", mock.Mock())
    tuned = mock.Mock(ranks=1, batch_size=None, wait_seconds=None, old_wait_seconds=None)
    tuned.overlap_seconds = overlap_seconds
    report = waiting.WaitReport(mock.Mock(loaders=[tuned]), lambda loader: tuned)
    report.timer.install()
    request.addfinalizer(report.timer.uninstall)

    list(DataLoader(SlowSamples(Clock(monkeypatch), seconds=0.3)))
    report._report()

    assert lines == [f"training waited {said} for 10 batches."]


@pytest.mark.parametrize(
    ("old_wait_seconds", "ending"),
    [(0.9, " Untuned, the run would be an estimated 4.0 s longer."), (0.2, "")],
)
def test_only_a_saving_is_taken_from_the_tuning_and_it_is_called_an_estimate(
    old_wait_seconds, ending, monkeypatch, request
):
    lines = []
    monkeypatch.setattr(waiting, "say", lines.append)
    monkeypatch.setattr(waiting.multiprocessing.util, "Finalize", mock.Mock())
    tuned = mock.Mock(ranks=1, batch_size=None, overlap_seconds=0.0)
    tuned.wait_seconds = 0.5
    tuned.old_wait_seconds = old_wait_seconds
    report = waiting.WaitReport(mock.Mock(loaders=[tuned]), lambda loader: tuned)
    report.timer.install()
    request.addfinalizer(report.timer.uninstall)

    list(DataLoader(SlowSamples(Clock(monkeypatch), seconds=0.3)))
    report._report()

    assert lines == [f"training waited 3.0 s for 10 batches.{ending}"]
