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
    """Returns the variables that a printed answer would define to load without workers or pinning."""
    return {"loader_kwargs": {"num_workers": 0, "pin_memory": False, "timeout": 0}}


class LoaderFactory:
    """Makes versions of the user's loader with a snippet applied.

    A snippet is the code that we would print. It defines `loader_kwargs`, and perhaps `wrap_dataset`.
    """

    def __init__(self, users: Loader, paste: Paste = _no_workers, rebuild: Rebuild | None = None) -> None:
        self._users_loader = users
        self._paste = paste
        self._rebuild = rebuild

    def _arguments(self) -> dict[str, Any]:
        """Returns the DataLoader arguments to try, by running the code that would be printed as the answer.

        They include the dataset, which that code may have wrapped.
        """
        snippet_variables = self._paste()
        dataset = self._users_loader.dataset
        if "wrap_dataset" in snippet_variables:
            dataset = snippet_variables["wrap_dataset"](dataset)
        arguments = {"dataset": dataset, "worker_init_fn": self._users_loader.worker_init_fn}
        arguments.update(snippet_variables["loader_kwargs"])
        return arguments

    def real(self, indices: IndexSource) -> Loader:
        """Returns a loader to time: the user's own, with the settings under test and these indices."""
        sampler = SamplerOverride(internals.index_sampler(self._users_loader), indices)
        arguments = self._arguments()
        arguments[internals.index_sampler_name(self._users_loader)] = sampler
        if self._rebuild:
            return self._rebuild(arguments)
        framework = frameworks.owner_of(self._users_loader) or frameworks.PLAIN
        loader: Loader = framework.rebuild(self._users_loader, arguments, internals.reconfigured)
        return loader

    def instrumented(
        self,
        indices: IndexSource,
        collate_fn: Callable[[Any], Any],
        wrap_worker_init: Callable[[WorkerInit | None], WorkerInit] | None = None,
        **with_workers: Any,
    ) -> Loader:
        """Returns a loader over these indices, whose `collate_fn` sends back measurements and not batches.

        It is a plain DataLoader, since a subclass may fail on those reports. The keywords in `with_workers`
        apply only if it has workers.
        """
        arguments = self._arguments()
        arguments["pin_memory"] = False
        arguments["collate_fn"] = collate_fn
        if arguments["num_workers"]:
            # The workers persist, so that we end them ourselves and need not wait for a slow shutdown.
            arguments["persistent_workers"] = True
            arguments.update(with_workers)
        if wrap_worker_init:
            arguments["worker_init_fn"] = wrap_worker_init(arguments["worker_init_fn"])
        if not isinstance(arguments["dataset"], IterableDataset):
            # With this placeholder, torch does not ask the dataset for its length.
            arguments["sampler"] = [0]
        arguments.pop("in_order", None)
        # The indices are whole batches already, so the size only tells torch whether to batch at all.
        batch_size = None if self._users_loader.batch_sampler is None else 1
        loader: Loader = DataLoader(batch_size=batch_size, **arguments)
        vars(loader)[internals.index_sampler_name(loader)] = SamplerOverride(None, indices)
        return loader
