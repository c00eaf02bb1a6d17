"""Supports DataLoader subclasses that keep one iterator for life, as those of timm and Ultralytics do.

Such a loader starts its workers in its constructor, usually over a sampler that repeats for ever. Setting
`num_workers` on it afterwards changes nothing. So we call its constructor again with each trial's settings,
to see which settings it really takes. The trial then times a plain DataLoader that does the same work,
because we can end that one's epochs.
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
_ConstructorCall = tuple[tuple[Any, ...], dict[str, Any]]  # These are the positional and keyword arguments.
_calls: "weakref.WeakKeyDictionary[Loader, _ConstructorCall]" = weakref.WeakKeyDictionary()


def record_constructor_calls() -> None:
    """From now on, remembers the constructor's arguments for each loader whose class overrides `__iter__`.

    Such a subclass may start its workers in its constructor, so it must be built again to try other settings.
    """

    def __new__(kind: type[Loader], *arguments: Any, **keywords: Any) -> Loader:
        loader = object.__new__(kind)
        if kind.__iter__ is not DataLoader.__iter__ and (arguments or keywords):
            _calls[loader] = arguments, keywords
        return loader

    purpose = "to record the arguments of subclasses that must be rebuilt"
    patches.replace(DataLoader, "__new__", staticmethod(__new__), purpose)


def _repeated_sampler(loader: Loader) -> Any:
    """Returns the finite sampler that a loader's own sampler repeats for ever, or None for other loaders."""
    if type(loader).__iter__ is DataLoader.__iter__ or type(loader).__len__ is DataLoader.__len__:
        return None
    outer = internals.index_sampler(loader)
    inner = _sampler_inside(outer)
    if inner is None or isinstance(outer, Sized):
        return None
    # The outer sampler repeats if it goes on past the length of an epoch.
    past_the_epoch = list(itertools.islice(outer, len(loader), len(loader) + 1))
    if not past_the_epoch:
        return None
    return inner


def _sampler_inside(wrapper: Any) -> Any:
    """Returns the first of an object's attributes that has a length and can be iterated, or None."""
    for value in getattr(wrapper, "__dict__", {}).values():
        if isinstance(value, Sized) and isinstance(value, Iterable):
            return value
    return None


def keeps_its_iterator(loader: Loader) -> bool:
    """Returns True for a DataLoader subclass that stores a torch iterator, or whose sampler never ends.

    Loaders like those of timm and Ultralytics start their workers once, so setting `num_workers` afterwards
    has no effect.
    """
    return bool(internals.kept_iterators(loader)) or _repeated_sampler(loader) is not None


class OwnIterator:
    """Makes plain DataLoaders that stand in for a loader that keeps its own iterator."""

    def __init__(self, loader: Loader) -> None:
        """Ends the workers that the loader has started. Raises `Unsupported` if it cannot be tuned."""
        self._loader_class = type(loader)
        self._call = _calls.get(loader)
        sampler = _repeated_sampler(loader)
        self.workers_persist = sampler is not None  # An endless sampler keeps the workers between epochs.
        for iterator in internals.kept_iterators(loader):
            internals.shut_down(iterator)
        self.plain = self._with_persistence(internals.as_plain(loader, sampler))

        # These are the tuned keywords that the constructor takes. There are none if it takes `**kwargs`.
        self.keywords: tuple[str, ...] = ()
        parameters = inspect.signature(self._loader_class.__init__).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not takes_any:
            self.keywords = tuple(name for name in _TUNED if name in parameters)
            if "num_workers" not in self.keywords:
                raise self._unsupported("its constructor takes no `num_workers`")

        # One rebuild with another worker count shows at once whether the class obeys its arguments.
        other_count = 0 if loader.num_workers == 1 else 1
        self.rebuild({"num_workers": other_count})

    def rebuild(self, arguments: dict[str, Any]) -> Loader:
        """Returns a plain DataLoader with the settings that the user's subclass takes from these arguments.

        It calls the subclass's constructor again, since that may ignore or change some of them.
        """
        arguments = dict(arguments)
        if self._call:  # A loader that was unpickled has no recorded call.
            made = self._construct(self._call, arguments)
            wanted_workers = arguments["num_workers"]
            if made.num_workers != wanted_workers:
                raise self._unsupported(f"asked for {wanted_workers} workers, it has {made.num_workers}")
            for name in _TUNED:
                if hasattr(made, name):
                    arguments[name] = getattr(made, name)
        loader = internals.reconfigured(self.plain, arguments)
        return self._with_persistence(loader)

    def _construct(self, original_call: _ConstructorCall, settings: dict[str, Any]) -> Loader:
        """Repeats the user's call of the constructor, with other settings. The loader starts no workers."""
        positional, original_keywords = original_call
        # From the first tuned parameter on, arguments are passed by keyword, so that they can be replaced.
        names = self._positional_names()
        first_tuned = len(names)
        for place, name in enumerate(names):
            if name in _TUNED:
                first_tuned = place
                break
        keywords = dict(zip(names[first_tuned:], positional[first_tuned:], strict=False))
        keywords.update(original_keywords)

        for name in _TUNED:
            keywords.pop(name, None)
        accepted_names = self.keywords or (*_TUNED, "timeout")
        for name, value in settings.items():
            if name in accepted_names:
                keywords[name] = value

        undo = internals.start_no_workers(lambda loader: True)
        try:
            return self._loader_class(*positional[:first_tuned], **keywords)
        except Exception as error:
            raise self._unsupported(f"building it a second time failed ({headline(error)})") from None
        finally:
            undo()

    def _positional_names(self) -> list[str]:
        """Returns the names of the constructor's positional parameters, in order.

        DataLoader's other parameters come last, since the class may pass `*args` on to it.
        """
        parameters = list(inspect.signature(self._loader_class.__init__).parameters.values())
        names = []
        for parameter in parameters[1:]:  # The first is `self`.
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                names.append(parameter.name)
        for name in inspect.signature(DataLoader).parameters:
            if name not in names:
                names.append(name)
        return names

    def _with_persistence(self, loader: Loader) -> Loader:
        """Turns on a plain loader's `persistent_workers` if the user's class keeps its workers."""
        if self.workers_persist:
            vars(loader)["persistent_workers"] = loader.num_workers > 0
        return loader

    def _unsupported(self, why: str) -> Unsupported:
        """Returns the error for a loader class that cannot be tuned. `why` is a part of its sentence."""
        return Unsupported(
            f"{self._loader_class.__name__} is unsupported: it keeps its own iterator, and {why}. To tune a"
            " plain DataLoader over the same data, name its dataset: loadertune my_module:make_dataset"
        )
