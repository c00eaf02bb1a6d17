"""Runs passes over the dataset in which probes watch every fetch. instrument.py is the workers' end."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loadertune.protocol.messages import Heartbeat, SendHeartbeat
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import FakeWorker
from loadertune.trial import internals
from loadertune.trial.instrument import Instrument, InstrumentInit, Reports, announce_fetch
from loadertune.trial.loaders import LoaderFactory
from loadertune.trial.timing.starts import StartTimer


@dataclass(frozen=True)
class FetchOrder:
    """Asks the next worker for one fetch."""

    index: Any
    plan: Any = None  # It becomes `ProbedFetch.plan`.
    last_pass_of: tuple[str, ...] = ()  # If any probes are named, only their `in_last_pass` is called.


class InstrumentedLoader:
    """A DataLoader with the settings under test, whose workers live until `stop_workers` is called.

    For each pass, call `start_pass` and then `finish_pass`.
    """

    def __init__(
        self,
        users: internals.Loader,
        loaders: LoaderFactory,
        probes: Mapping[str, Probe],
        heartbeat: SendHeartbeat,
        fake_worker: FakeWorker | None = None,
        **with_workers: Any,
    ) -> None:
        """Builds a version of the user's loader, `users`, in which `probes` measure every fetch.

        Probes are called in the order given. If there is a `fake_worker`, each real one takes its id and its
        worker count. `with_workers` has DataLoader keywords that apply only if there are workers.
        """
        self._users_dataset = users.dataset
        self._heartbeat = heartbeat
        self._instrument = Instrument(probes, users.collate_fn, users.batch_sampler is not None)
        self._orders: Iterator[FetchOrder] = iter(())

        def wrap_worker_init(users_own: Callable[[int], None] | None) -> InstrumentInit:
            return InstrumentInit(self._instrument, fake_worker, users_own)

        self.loader = loaders.instrumented(self._indices, self._instrument, wrap_worker_init, **with_workers)
        self.iterator: Any = None
        self.cpu_before_wait = 0.0  # This process's CPU time when it began to wait for the latest reports.

    def start_pass(self, orders: Iterator[FetchOrder], timer: StartTimer | None = None) -> None:
        """Calls `iter(loader)`, which starts the workers unless they are running. `timer` times that start.

        Each of the `orders` has the indices for one fetch. They go to the workers in turn, as those need
        more.
        """
        self._orders = orders
        self._heartbeat(Heartbeat(starting=True))
        if not self.loader.num_workers:
            self._instrument.activate(0, self._users_dataset)
        if timer is None:
            self.iterator = iter(self.loader)
        else:
            self.iterator = timer.start(self.loader)
        self._heartbeat(Heartbeat(internals.worker_pids(self.iterator), starting=True))

    def finish_pass(self, receive: Callable[[Reports], None], starting_fetches: int = 1) -> None:
        """Reads the pass to its end, and gives `receive` the measurements that come in place of each batch.

        It sends heartbeats to the process that watches for hangs. They say that the workers are still
        starting, until `starting_fetches` fetches have arrived.
        """
        pids = internals.worker_pids(self.iterator)
        received = 0
        self.cpu_before_wait = time.process_time()
        for reports in self.iterator:
            receive(reports)
            received += 1  # noqa: SIM113, since enumerate would keep the last batch alive
            self._heartbeat(Heartbeat(pids, starting=received < starting_fetches))
            del reports
            self.cpu_before_wait = time.process_time()

    def stop_workers(self) -> None:
        """Kills the workers, without waiting for an orderly shutdown."""
        internals.kill_workers(self.iterator)

    def _indices(self) -> Iterator[Any]:
        """Acts as the loader's sampler, and yields the indices of the fetches that `start_pass` was given.

        For a worker, each index is wrapped so that unpickling it tells the probes there that its fetch
        begins.
        """
        workers = self.loader.num_workers
        for sent, order in enumerate(self._orders):
            number_in_worker = sent // max(1, workers)  # Torch gives indices to its workers in turn.
            arguments = (number_in_worker, order.index, order.plan, order.last_pass_of)
            if workers:
                yield internals.CallWhenUnpickled(announce_fetch, *arguments)
            else:
                yield announce_fetch(*arguments)
