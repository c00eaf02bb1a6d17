"""A probe that writes down each call that it gets."""

import os

from torch.utils.data import DataLoader

from loadertune.protocol.probing import Probe
from loadertune.trial.instrumented import FetchOrder, InstrumentedLoader
from loadertune.trial.loaders import LoaderFactory


class Diary(Probe):
    """Reports every call that it has had so far."""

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
    users = DataLoader(["a", "b", "c", "d"], batch_size=None)
    keywords = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loaders = LoaderFactory(users, lambda: {"loader_kwargs": keywords})
    loader = InstrumentedLoader(users, loaders, probes, lambda heartbeat: None, fake_worker)
    reports = []
    try:
        for orders in passes:
            loader.start_pass(iter(orders))
            loader.finish_pass(reports.append)
    finally:
        loader.stop_workers()
    return reports


def in_order(count):
    return [FetchOrder(index) for index in range(count)]
