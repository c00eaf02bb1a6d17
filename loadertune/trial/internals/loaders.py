"""The private parts of a DataLoader: reading its settings, and copying it with others."""

import copy
import multiprocessing
from typing import Any

from torch.utils.data import DataLoader

from loadertune.results import KEYWORDS, Settings

Loader = DataLoader[Any]


def is_loader(thing: object) -> bool:
    return isinstance(thing, DataLoader)


def is_end_of_construction(loader: Loader, attribute: str) -> bool:
    """Returns True if setting this attribute is the last step of the loader's constructor.

    torchdata's loader never calls DataLoader's constructor, but it sets this attribute in the same way.
    """
    return attribute == "_DataLoader__initialized" and attribute not in vars(loader)


def settings_of(loader: Loader, default_context: str | None = None) -> Settings:
    """Returns the loader's values for the keywords that we tune, such as `num_workers`.

    `default_context` is its start method if it names none.
    """
    given: dict[str, Any] = {}
    for keyword in KEYWORDS:
        value = getattr(loader, keyword.name, None)
        if value is not None:
            given[keyword.name] = value

    if loader.multiprocessing_context:
        given["multiprocessing_context"] = loader.multiprocessing_context.get_start_method()
    else:
        given["multiprocessing_context"] = default_context or _usual_start_method()
    return Settings(**given)


def _usual_start_method() -> str:
    """Returns the default start method without fixing it, since the user's code may still want to set it."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    if chosen:
        return chosen
    return multiprocessing.get_all_start_methods()[0]  # The platform's default comes first.


def reconfigured(loader: Loader, arguments: dict[str, Any]) -> Loader:
    """Returns a copy of the loader with other arguments."""
    twin = without_iterator(loader)
    reconfigure(twin, arguments)
    return twin


def reconfigure(loader: Loader, arguments: dict[str, Any]) -> None:
    """Changes a built loader's arguments. Keywords that we tune go back to torch's defaults if left out."""
    values = {}
    for keyword in KEYWORDS:
        if hasattr(loader, keyword.name):
            values[keyword.name] = getattr(Settings, keyword.name)
    if not arguments["num_workers"]:
        values["prefetch_factor"] = None
    values.update(arguments)

    context = values.pop("multiprocessing_context")
    vars(loader).update(values)
    loader.multiprocessing_context = context  # This property checks `num_workers`, so it is set last.


def holds_iterator(loader: Loader) -> bool:
    """Returns True if the loader has stored an iterator, as it does for persistent workers."""
    return vars(loader).get("_iterator") is not None


def without_iterator(loader: Loader) -> Loader:
    """Returns a shallow copy of the loader that does not share its persistent workers."""
    twin = copy.copy(loader)
    twin._iterator = None
    return twin


def with_sampler(loader: Loader, sampler: Any) -> Loader:
    """Returns a copy of the loader that draws its indices from this sampler, and batches them as before."""
    twin = without_iterator(loader)
    batch_sampler: Any = copy.copy(loader.batch_sampler)
    if batch_sampler is not None:
        batch_sampler.sampler = sampler
    vars(twin).update(sampler=sampler, batch_sampler=batch_sampler)
    return twin


def as_plain(loader: Loader, indices: Any = None) -> Loader:
    """Returns a plain DataLoader with a subclass's attributes. `indices` replaces its (batch) sampler."""
    any_dataset: Any = [0]
    usual_names = {*vars(DataLoader(any_dataset)), "pin_memory_device"}
    plain: Loader = object.__new__(DataLoader)
    for name, value in vars(loader).items():
        if name in usual_names:
            vars(plain)[name] = value
    vars(plain)["_iterator"] = None
    if indices is not None:
        vars(plain)[index_sampler_name(loader)] = indices
    return plain


def index_sampler(loader: Loader) -> Any:
    """Returns what the loader iterates over: its batch sampler if it has one, or else its sampler."""
    return loader._index_sampler


def index_sampler_name(loader: Loader) -> str:
    """Returns the name of the loader's attribute that `index_sampler` reads."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"
