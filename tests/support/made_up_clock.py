"""A clock that moves only when a test says so, and a dataset whose samples take time on it."""

import time

import torch


class Clock:
    """Replaces `time.perf_counter` for one test, with a clock that moves only when `advance` is called."""

    def __init__(self, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def advance(self, seconds):
        self.now += seconds


class SlowSamples(torch.utils.data.Dataset):
    """A dataset that advances the made-up clock by `seconds` for each sample, and does not really wait."""

    def __init__(self, clock, seconds, length=10):
        self.clock = clock
        self.seconds = seconds
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.clock.advance(self.seconds)
        return index
