"""The waiting that `exec` reports, on a clock that is made up."""

import time
from unittest import mock

import pytest

from loadertune.answer.exec import waiting


@pytest.mark.parametrize(("overlap_seconds", "said"), [(0.0, "3.0 s"), (0.1, "2.0 s"), (0.5, "0.0 ms")])
def test_a_fetch_that_a_device_works_through_is_no_wait(overlap_seconds, said, monkeypatch):
    clock = mock.Mock(now=0.0)
    lines = []
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(waiting, "say", lines.append)
    monkeypatch.setattr(waiting.multiprocessing.util, "Finalize", mock.Mock())
    tuned = mock.Mock(ranks=1, batch_size=None, wait_seconds=None, old_wait_seconds=None)
    tuned.overlap_seconds = overlap_seconds
    timer = waiting.Waiting(mock.Mock(loaders=[tuned]), lambda loader: tuned)
    iterator = mock.Mock()

    def fetch():
        clock.now += 0.3

    timer._starting(iterator, mock.Mock())
    for _ in range(10):
        timer._fetching(iterator, fetch)
    timer._report()
    assert lines == [f"training waited {said} for 10 batches."]
