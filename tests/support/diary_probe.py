"""Defines a probe that records each call that it gets, and runs probes on a small loader."""

import os

from torch.utils.data import DataLoader

from loadertune.protocol.probing import Probe
from loadertune.trial.instrumented import FetchOrder, InstrumentedLoader
from loadertune.trial.loaders import LoaderFactory


class Diary(Probe):
    """A probe that reports, after each fetch, every call that it has had so far."""

    def __init__(self):
        self.calls = []

    def after_start(self):
        self.calls.append("start")

    def before_fetch(self, fetch):
        self.calls.append(f"before {fetch.index}")

    def after_fetch(self, fetch):
        self.calls.append(f"after {fetch.data}")
        return {"worker": fetch.worker, "number": fetch.number, "pid": os.getpid(), "calls": list(self.calls)}

    def in_last_pass(self, fetch):
        return {"last pass after": list(self.calls)}


def reports_of(probes, workers, *passes, fake_worker=None):
    """Reads a loader of four letters with these probes, and returns the reports of all fetches.

    Each of `passes` is a list of FetchOrder, which says what to fetch in one pass.
    """
    users_loader = DataLoader(["a", "b", "c", "d"], batch_size=None)
    keywords = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loaders = LoaderFactory(users_loader, lambda: {"loader_kwargs": keywords})
    loader = InstrumentedLoader(users_loader, loaders, probes, lambda heartbeat: None, fake_worker)
    reports = []
    try:
        for orders in passes:
            loader.start_pass(iter(orders))
            loader.finish_pass(reports.append)
    finally:
        loader.stop_workers()
    return reports


def in_order(count):
    """Returns the orders for one pass that fetches the first `count` samples in turn."""
    return [FetchOrder(index) for index in range(count)]
