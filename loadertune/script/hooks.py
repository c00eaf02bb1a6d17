"""Hears a script build and read its loaders, and learn. Subclasses decide what follows."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from loadertune import frameworks
from loadertune.execution.trial_process import internals, own_iterator
from loadertune.script import launches, source
from loadertune.script.loaders import Loaders, SeenLoader, length_of

Fetch = Callable[[], Any]


class PassCut(StopIteration):
    """Ends a pass over a loader early."""


class Hooks:
    def __init__(self, alarm: launches.Alarm) -> None:
        self.folder, self.pid = os.getcwd(), os.getpid()
        self.loaders = Loaders(self.folder)
        self._alarm = alarm
        # By loader, oldest first: whether it was read with gradients on, and whether its epoch goes on.
        self._recent: dict[SeenLoader, tuple[bool, bool]] = {}
        self._iterators: weakref.WeakKeyDictionary[Any, SeenLoader] = weakref.WeakKeyDictionary()
        self.torch_iterators = 0  # started so far, heard or not
        self._subclasses: set[type] = set()
        self._undo = contextlib.ExitStack()
        self._thread = threading.local()

    def starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        """A pass begins. No new worker has started yet."""

    def fetching(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        return fetch()

    def learning(self, learner: Any) -> None:
        """An optimizer is about to step, or a backward pass to run from these tensors."""

    def building_an_optimizer(self) -> None:
        pass

    @property
    def live(self) -> SeenLoader | None:
        """The loader that gave the last batch, ignoring a validation pass in the middle of a step."""
        return max(reversed(self._recent), key=self._recent.__getitem__, default=None)

    @property
    def is_loading(self) -> bool:
        """Whether this thread is inside a loader."""
        return getattr(self._thread, "loading", False)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """The loaders that are built or read meanwhile are ours or a dataset's, and go unheard."""
        before, self._thread.loading = self.is_loading, True
        try:
            yield
        finally:
            self._thread.loading = before

    def hook(self) -> None:
        self._undo.callback(internals.hook_iterators(self._start, self._fetch))
        step_hook = register_optimizer_step_pre_hook(lambda optimizer, *_: self._learn(optimizer))
        self._undo.callback(step_hook.remove)
        self.before(torch.autograd, "backward", lambda tensors=(), *_, **__: self._learn(tensors))
        self.before(Optimizer, "add_param_group", lambda *_, **__: self.building_an_optimizer())
        self.before(DataLoader, "__setattr__", self._set)

    def unhook(self) -> None:
        self._undo.close()

    def before(self, owner: Any, name: str, hook: Callable[..., None]) -> None:
        original = getattr(owner, name)

        def hooked(*arguments: Any, **keywords: Any) -> Any:
            if self._is_heard():
                hook(*arguments, **keywords)
            return original(*arguments, **keywords)

        setattr(owner, name, hooked)
        self._undo.callback(setattr, owner, name, original)

    def _is_heard(self) -> bool:
        return os.getpid() == self.pid and not self.is_loading

    def _learn(self, learner: Any) -> None:
        if self._is_heard():
            self.learning(learner)

    def _set(self, loader: internals.Loader, name: str, value: object) -> None:
        if name == "dataset":  # even a subclass that skips __init__ sets this
            self.loaders.note(loader, value)
            self._hook_subclass(type(loader))

    def _hook_subclass(self, kind: Any) -> None:
        original, package = kind.__iter__, kind.__module__.partition(".")[0]
        if original is DataLoader.__iter__ or kind in self._subclasses or frameworks.of_package(package).name:
            return

        def __iter__(loader: internals.Loader) -> Any:
            if type(loader) is not kind or not self._is_heard() or frameworks.owner_of(loader):
                return original(loader)
            used = self.loaders.note(loader, loader.dataset)
            if used.keeps_its_iterator or (not used.fetches and own_iterator.keeps_its_iterator(loader)):
                return _until_cut(original(loader))
            batches = _SubclassBatches(lambda: original(loader), self._fetch)
            used.is_heard_outside = True
            self._start(batches, loader)
            return batches

        self._subclasses.add(kind)
        kind.__iter__ = __iter__
        self._undo.callback(setattr, kind, "__iter__", original)

    def _start(self, iterator: Any, loader: internals.Loader) -> None:
        if os.getpid() != self.pid:
            launches.check_child(self._alarm)
            return
        self.torch_iterators += not isinstance(iterator, _SubclassBatches)
        if not self.is_loading:
            used = self.loaders.note(loader, loader.dataset)
            if used.is_heard_outside and not isinstance(iterator, _SubclassBatches):
                return
            self._iterators[iterator] = used
            used.loader, used.last_read = weakref.ref(loader), loader  # a framework may have rebuilt it
            used.iterations, used.fetches_in_pass = used.iterations + 1, 0
            self.starting(used, loader)

    def _fetch(self, iterator: Any, fetch: Fetch) -> Any:
        used = self._iterators.get(iterator)
        if used is None or not self._is_heard():
            return fetch()
        if not used.fetches and (loader := used.loader()) is not None:
            used.length, used.keeps_its_iterator = length_of(loader), own_iterator.keeps_its_iterator(loader)
        if used.keeps_its_iterator and used.fetches_in_pass == used.length:
            used.fetches_in_pass = 0
        try:
            batch = self.fetching(used, iterator, self._unheard(fetch))
        except StopIteration:
            used.fetches_in_pass = 0
            if used in self._recent:
                self._recent[used] = self._recent[used][0], False
            raise
        used.fetches, used.fetches_in_pass = used.fetches + 1, used.fetches_in_pass + 1
        self._recent.pop(used, None)
        self._recent[used] = torch.is_grad_enabled(), True
        return batch

    def _unheard(self, fetch: Fetch) -> Fetch:
        def unheard() -> Any:
            with self.loading():
                return fetch()

        return unheard


def is_being_built(loader: internals.Loader) -> bool:
    constructors = (frame for frame in source.frames() if frame.f_code.co_name == "__init__")
    return any(frame.f_locals.get("self") is loader for frame in constructors)


def _until_cut(batches: Iterator[Any]) -> Iterator[Any]:
    """Python makes an error of the StopIteration in a generator's `yield next(self.iterator)`."""
    try:
        yield from batches
    except RuntimeError as error:
        if not isinstance(error.__cause__, PassCut):
            raise


class _SubclassBatches:
    """What a subclass's own `__iter__` gives, heard as the script takes it: a thread may be reading ahead."""

    def __init__(self, start: Callable[[], Iterator[Any]], hear: Callable[[Any, Fetch], Any]) -> None:
        self._start, self._hear = functools.cache(start), hear  # not before a batch is really wanted

    def __iter__(self) -> "_SubclassBatches":
        return self

    def __next__(self) -> Any:
        return self._hear(self, lambda: next(self._start()))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._start(), name)
