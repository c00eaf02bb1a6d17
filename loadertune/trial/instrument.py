"""Calls probes around every fetch, in the process that makes it. instrumented.py is the other end.

Calibrations and readings both need to run our code inside real workers, without wrapping the dataset, since
a wrapper would hide it from the user's `get_worker_info().dataset`. Three hooks do that:

1. `worker_init_fn` makes an `Instrument` the active one of its worker.
2. Each index travels as an object whose unpickling calls that instrument, just before the fetch.
3. The instrument is also the `collate_fn`. It sends back the probes' reports, and not the batch.

Workers import this module while their start is being timed, so it must stay light.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from loadertune.protocol.probing import Probe, ProbedFetch
from loadertune.protocol.reading import FakeWorker
from loadertune.trial.reading import fake_workers

Reports = dict[str, Any]  # What the probes reported about one fetch, by the probe's name.


class Instrument:
    """Calls the probes, in a worker or, when there are no workers, in the trial process."""

    active: "Instrument"  # This is the instrument that this process's fetches report to.

    def __init__(
        self, probes: Mapping[str, Probe], collate_fn: Callable[[Any], Any], is_batched: bool
    ) -> None:
        self._probes = probes
        self._collate_fn = collate_fn
        self._is_batched = is_batched
        self._worker = 0
        self._dataset: Any = None
        self._fetch: ProbedFetch | None = None
        self._last_pass_of: tuple[str, ...] = ()

    def activate(self, worker: int, dataset: Any) -> None:
        """Makes this object watch all fetches in this process, and tells its probes that the worker is ready.

        A probe is an object that takes a measurement before or after each fetch from the dataset.
        """
        Instrument.active = self
        self._worker = worker
        self._dataset = dataset
        for probe in self._probes.values():
            probe.after_start()

    def before_fetch(self, number: int, index: Any, plan: Any, last_pass_of: tuple[str, ...]) -> None:
        """Records the fetch that is about to begin, and shows it to the probes, which measure around it.

        `last_pass_of` is empty in an ordinary pass. In the extra pass at the end, it names the probes that
        asked for that pass, and they are called only after the fetch.
        """
        self._last_pass_of = last_pass_of
        self._fetch = ProbedFetch(
            self._worker, number, self._dataset, self._collate_fn, self._is_batched, index, plan
        )
        if not last_pass_of:
            for probe in self._probes.values():
                probe.before_fetch(self._fetch)

    def __call__(self, data: Any) -> Reports:
        """Acts as the `collate_fn`, but returns the probes' measurements in place of a batch."""
        fetch = self._fetch
        assert fetch is not None
        # The data must be freed when a real worker would free it.
        self._fetch = None
        fetch.data = data
        reports = {}
        if self._last_pass_of:
            for name in self._last_pass_of:
                reports[name] = self._probes[name].in_last_pass(fetch)
        else:
            for name, probe in self._probes.items():
                reports[name] = probe.after_fetch(fetch)
        return {name: report for name, report in reports.items() if report is not None}


def announce_fetch(number: int, index: Any, plan: Any, last_pass_of: tuple[str, ...]) -> Any:
    """Tells this process's probes that a fetch begins, and returns the index for torch to fetch.

    With workers, it runs as the index is unpickled. That lets us measure each fetch from the dataset without
    wrapping the dataset.
    """
    Instrument.active.before_fetch(number, index, plan, last_pass_of)
    return index


@dataclass
class InstrumentInit:
    """A `worker_init_fn` that runs the user's own, and then activates the instrument."""

    instrument: Instrument
    fake_worker: FakeWorker | None
    users_own: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        """Runs the user's `worker_init_fn`, under a made-up worker id if given one, and starts the probes."""
        dataset = getattr(get_worker_info(), "dataset", None)
        if self.fake_worker is not None:
            fake_workers.become(self.fake_worker, dataset, self.users_own)
        elif self.users_own is not None:
            self.users_own(worker_id)
        self.instrument.activate(worker_id, dataset)
