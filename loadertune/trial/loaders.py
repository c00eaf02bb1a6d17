"""Builds every loader that is timed or checked, so that both see what the user will run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from loadertune import frameworks
from loadertune.answer.pasting import Paste
from loadertune.trial import internals
from loadertune.trial.internals import Loader
from loadertune.trial.sampling import SamplerOverride

IndexSource = Callable[[], Iterator[Any]]
WorkerInit = Callable[[int], None]
Rebuild = Callable[[dict[str, Any]], Loader]


def _no_workers() -> Mapping[str, Any]:
    return {"loader_kwargs": {"num_workers": 0, "pin_memory": False, "timeout": 0}}


class LoaderFactory:
    """The user's loader with a snippet applied: its `loader_kwargs`, and its `wrap_dataset` if it has one."""

    def __init__(self, users: Loader, paste: Paste = _no_workers, rebuild: Rebuild | None = None) -> None:
        self._users, self._paste, self._rebuild = users, paste, rebuild

    def _arguments(self) -> dict[str, Any]:
        names, dataset = self._paste(), self._users.dataset
        dataset = names["wrap_dataset"](dataset) if "wrap_dataset" in names else dataset
        return {"dataset": dataset, "worker_init_fn": self._users.worker_init_fn, **names["loader_kwargs"]}

    def real(self, indices: IndexSource) -> Loader:
        """Of the user's own class, with their collate_fn."""
        sampler = SamplerOverride(internals.index_sampler(self._users), indices)
        arguments = self._arguments() | {internals.index_sampler_name(self._users): sampler}
        if self._rebuild:
            return self._rebuild(arguments)
        framework = frameworks.owner_of(self._users) or frameworks.PLAIN
        loader: Loader = framework.rebuild(self._users, arguments, internals.reconfigured)
        return loader

    def instrumented(
        self,
        indices: IndexSource,
        collate_fn: Callable[[Any], Any],
        wrap_worker_init: Callable[[WorkerInit | None], WorkerInit] | None = None,
        **with_workers: Any,
    ) -> Loader:
        """A plain DataLoader, since a subclass may choke on the records that `collate_fn` sends."""
        arguments: dict[str, Any] = self._arguments() | {"pin_memory": False, "collate_fn": collate_fn}
        if arguments["num_workers"]:
            # Persistent, so that we end the workers ourselves and wait out no slow shutdown.
            arguments |= {"persistent_workers": True} | with_workers
        if wrap_worker_init:
            arguments["worker_init_fn"] = wrap_worker_init(arguments["worker_init_fn"])
        if not isinstance(arguments["dataset"], IterableDataset):
            arguments["sampler"] = [0]  # so that torch asks for no length
        arguments.pop("in_order", None)
        loader: Loader = DataLoader(batch_size=None if self._users.batch_sampler is None else 1, **arguments)
        vars(loader)[internals.index_sampler_name(loader)] = SamplerOverride(None, indices)
        return loader
