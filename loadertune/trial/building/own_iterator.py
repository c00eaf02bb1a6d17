"""Loader classes that keep one iterator for life, over a sampler that repeats, as timm and Ultralytics do.

Setting an attribute on one changes nothing. It is rebuilt through its constructor, and then stood in for by
the plain DataLoader that does the same work, whose epochs we can end.
"""

import inspect
import itertools
import weakref
from collections.abc import Iterable, Sized
from typing import Any

from torch.utils.data import DataLoader

from loadertune.errors import Unsupported
from loadertune.results import KEYWORDS
from loadertune.trial import internals, patches
from loadertune.trial.internals import Loader
from loadertune.trial.tracebacks import headline

_TUNED = tuple(keyword.name for keyword in KEYWORDS)
_calls: "weakref.WeakKeyDictionary[Loader, tuple[tuple[Any, ...], dict[str, Any]]]" = (
    weakref.WeakKeyDictionary()
)


def record_constructor_calls() -> None:
    def __new__(kind: type[Loader], *arguments: Any, **keywords: Any) -> Loader:
        loader = object.__new__(kind)
        if kind.__iter__ is not DataLoader.__iter__ and (arguments or keywords):
            _calls[loader] = arguments, keywords
        return loader

    purpose = "to record the arguments of subclasses that must be rebuilt"
    patches.replace(DataLoader, "__new__", staticmethod(__new__), purpose)


def _repeated_sampler(loader: Loader) -> Any:
    """The one that the loader's own goes over for ever, if it does."""
    if type(loader).__iter__ is DataLoader.__iter__ or type(loader).__len__ is DataLoader.__len__:
        return None
    outer = internals.index_sampler(loader)
    parts = getattr(outer, "__dict__", {}).values()
    inner = next((part for part in parts if isinstance(part, Sized) and isinstance(part, Iterable)), None)
    if inner is None or isinstance(outer, Sized):
        return None
    return inner if any(True for _ in itertools.islice(outer, len(loader), len(loader) + 1)) else None


def keeps_its_iterator(loader: Loader) -> bool:
    return bool(internals.kept_iterators(loader)) or _repeated_sampler(loader) is not None


class OwnIterator:
    def __init__(self, loader: Loader) -> None:
        """Ends the workers that the loader has started."""
        self._kind, self._call = type(loader), _calls.get(loader)
        sampler = _repeated_sampler(loader)
        self.workers_persist = sampler is not None
        for iterator in internals.kept_iterators(loader):
            internals.shut_down(iterator)
        self.plain = self._persisting(internals.as_plain(loader, sampler))
        parameters = inspect.signature(self._kind.__init__).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.keywords = () if takes_any else tuple(name for name in _TUNED if name in parameters)
        if not (takes_any or "num_workers" in self.keywords):
            raise self._unsupported("its constructor takes no `num_workers`")
        self.rebuild({"num_workers": 0 if loader.num_workers == 1 else 1})

    def rebuild(self, arguments: dict[str, Any]) -> Loader:
        if self._call:  # a pickled copy has none
            made = self._construct(*self._call, arguments)
            if made.num_workers != arguments["num_workers"]:
                raise self._unsupported(
                    f"asked for {arguments['num_workers']} workers, it has {made.num_workers}"
                )
            arguments = arguments | {name: getattr(made, name) for name in _TUNED if hasattr(made, name)}
        return self._persisting(internals.reconfigured(self.plain, arguments))

    def _construct(self, positional: tuple[Any, ...], named: dict[str, Any], asked: dict[str, Any]) -> Loader:
        own = list(inspect.signature(self._kind.__init__).parameters.values())[1:]
        names = [parameter.name for parameter in own if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        names += [name for name in inspect.signature(DataLoader).parameters if name not in names]
        kept = next((place for place, name in enumerate(names) if name in _TUNED), len(names))
        named = dict(zip(names[kept:], positional[kept:], strict=False)) | named
        named = {name: value for name, value in named.items() if name not in _TUNED}
        named |= {
            name: value for name, value in asked.items() if name in (self.keywords or (*_TUNED, "timeout"))
        }
        undo = internals.start_no_workers(lambda loader: True)
        try:
            return self._kind(*positional[:kept], **named)
        except Exception as error:
            raise self._unsupported(f"building it a second time failed ({headline(error)})") from None
        finally:
            undo()

    def _persisting(self, loader: Loader) -> Loader:
        if self.workers_persist:
            vars(loader)["persistent_workers"] = loader.num_workers > 0
        return loader

    def _unsupported(self, why: str) -> Unsupported:
        return Unsupported(
            f"{self._kind.__name__} is unsupported: it keeps its own iterator, and {why}. To tune a plain"
            " DataLoader over the same data, name its dataset: loadertune my_module:make_dataset"
        )
