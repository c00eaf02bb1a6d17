"""The one source of events from a running script.

We cannot edit a script, so we patch DataLoader, `backward` and the optimizers' steps, and report each call.
An event first updates what we know, which is the script's loaders and its progress. Then the current phase
hears of it, and then each listener in turn.

A listener does one job for the whole run, such as guarding files or timing steps. The phase decides what
happens next. There is one at a time, and only it can give the script a batch or end a pass early.
"""

import contextlib
import functools
import logging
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
from loadertune.script.inside import source
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.loaders import Loaders, SeenLoader, length_of
from loadertune.script.inside.progress import Progress
from loadertune.script.inside.stops import Stop
from loadertune.trial import internals, patches
from loadertune.trial.building import own_iterator

logger = logging.getLogger(__name__)

Fetch = Callable[[], Any]


class PassCut(StopIteration):
    """Ends a pass over a loader early."""


class Phase(Listener):
    """One step of a run. It hears every event but those of the audit hook."""

    def next_batch(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        """Returns the batch that the script wants, or raises PassCut. `fetch()` gets the loader's own."""
        return fetch()

    def last_answer(self, stop: Stop) -> object:
        """Returns what the supervisor is told if the script is stopped in this phase."""
        return stop.error


class ScriptEvents:
    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder or os.getcwd()  # The script was started in this folder.
        self.loaders = Loaders(self.folder)
        self.progress = Progress()
        self.phase = Phase()
        # This is a tuple, so that it can be replaced while an event is being reported.
        self.listeners: tuple[Listener, ...] = ()
        self.has_started_a_torch_iterator = False
        self._pid = os.getpid()
        self._loader_of: weakref.WeakKeyDictionary[Any, SeenLoader] = weakref.WeakKeyDictionary()
        self._patched_subclasses: set[type] = set()
        self._undo = contextlib.ExitStack()
        self._thread = threading.local()

    def add(self, *listeners: Listener) -> None:
        self.listeners += listeners

    def discard(self, listener: Listener) -> None:
        self.listeners = tuple(other for other in self.listeners if other is not listener)

    def enter(self, phase: Phase, reason: str) -> None:
        """Changes the phase. `reason` ends the sentence "The phase is X, because ..."."""
        logger.debug("The phase is %s, because %s.", type(phase).__name__, reason)
        self.phase = phase

    def _audience(self) -> tuple[Listener, ...]:
        return (self.phase, *self.listeners)

    @property
    def is_in_a_child(self) -> bool:
        return os.getpid() != self._pid

    @property
    def is_script_acting(self) -> bool:
        """True if the code that runs now is the script's, and not that of a child or of a loader."""
        return not self.is_in_a_child and not self._is_loading

    @property
    def _is_loading(self) -> bool:
        return getattr(self._thread, "is_loading", False)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Marks this thread as inside a loader. The loaders that it uses meanwhile are not the script's."""
        was_loading = self._is_loading
        self._thread.is_loading = True
        try:
            yield
        finally:
            self._thread.is_loading = was_loading

    def install(self) -> None:
        self.undo_with_the_rest(internals.hook_iterators(self._start_pass, self._fetch))
        step_hook = register_optimizer_step_pre_hook(self._before_a_step)
        logger.debug("Added a hook to every optimizer to see it step.")
        self.undo_with_the_rest(step_hook.remove)
        self.call_before(torch.autograd, "backward", self._before_backward, "to see the model learn")
        self.call_before(Optimizer, "add_param_group", self._new_optimizer, "to see optimizers being built")
        self.call_before(DataLoader, "__setattr__", self._set_on_a_loader, "to see loaders being built")

    def uninstall(self) -> None:
        self._undo.close()
        logger.debug("Undid the patches that follow the script's loaders and steps.")

    def undo_with_the_rest(self, undo: patches.Undo) -> None:
        self._undo.callback(undo)

    def call_before(self, owner: Any, name: str, listener: Callable[..., None], purpose: str) -> None:
        """Until `uninstall`, passes the arguments of the script's own calls of a function to `listener`."""

        def if_the_script_calls(*arguments: Any, **keywords: Any) -> None:
            if self.is_script_acting:
                listener(*arguments, **keywords)

        self.undo_with_the_rest(patches.call_before(owner, name, if_the_script_calls, purpose))

    def report_write(self, path: str, anew: bool) -> None:
        for listener in self._audience():
            listener.writing(path, anew)

    def report_tick(self) -> None:
        for listener in self._audience():
            listener.tick()

    def _new_optimizer(self, *_: Any, **__: Any) -> None:
        self.progress.note_new_optimizer()

    def _before_a_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.is_script_acting:
            self._report_learning(optimizer)

    def _before_backward(self, tensors: Any = (), *_: Any, **__: Any) -> None:
        self._report_learning(tensors)

    def _report_learning(self, learner: Any) -> None:
        self.progress.note_learning(learner)
        for listener in self._audience():
            listener.learning(learner)

    def _set_on_a_loader(self, loader: internals.Loader, name: str, value: object) -> None:
        if name == "dataset":  # Even a subclass that skips `__init__` sets this.
            self.loaders.note(loader, value)
            self._patch_subclass(type(loader))

    def _patch_subclass(self, subclass: Any) -> None:
        """Follows a subclass that has its own `__iter__` from outside, since a thread may read ahead."""
        original = subclass.__iter__
        if original is DataLoader.__iter__ or subclass in self._patched_subclasses:
            return
        package = subclass.__module__.partition(".")[0]
        if frameworks.of_package(package).name:
            return

        def __iter__(loader: internals.Loader) -> Any:
            if type(loader) is not subclass or not self.is_script_acting or frameworks.owner_of(loader):
                return original(loader)
            used = self.loaders.note(loader, loader.dataset)
            if used.keeps_its_iterator or (not used.fetches and own_iterator.keeps_its_iterator(loader)):
                return _until_cut(original(loader))
            batches = _SubclassBatches(lambda: original(loader), self._fetch)
            used.is_heard_outside = True
            self._start_pass(batches, loader)
            return batches

        self._patched_subclasses.add(subclass)
        purpose = "to see each batch as the script takes it"
        self.undo_with_the_rest(patches.replace(subclass, "__iter__", __iter__, purpose))

    def _start_pass(self, iterator: Any, loader: internals.Loader) -> None:
        if self.is_in_a_child:
            for listener in self._audience():
                listener.child_loading()
            return
        is_torchs = not isinstance(iterator, _SubclassBatches)
        if is_torchs:
            self.has_started_a_torch_iterator = True
        if self._is_loading:
            return
        used = self.loaders.note(loader, loader.dataset)
        if used.is_heard_outside and is_torchs:
            return

        self._loader_of[iterator] = used
        used.iterators.add(iterator)
        used.loader = weakref.ref(loader)  # A framework may have rebuilt it.
        used.last_read = loader
        used.iterations += 1
        used.fetches_in_pass = 0
        for listener in self._audience():
            listener.pass_starting(used, loader)

    def _fetch(self, iterator: Any, fetch: Fetch) -> Any:
        used = self._loader_of.get(iterator)
        if used is None or not self.is_script_acting:
            return fetch()
        loader = used.loader()
        if not used.fetches and loader is not None:
            used.length = length_of(loader)
            used.keeps_its_iterator = own_iterator.keeps_its_iterator(loader)
        if used.keeps_its_iterator and used.fetches_in_pass == used.length:
            used.fetches_in_pass = 0

        try:
            batch = self._batch_from_the_phase(used, iterator, fetch)
        except StopIteration:
            used.fetches_in_pass = 0
            self.progress.note_end_of_pass(used)
            raise
        used.fetches += 1
        used.fetches_in_pass += 1
        self.progress.note_batch(used)
        return batch

    def _batch_from_the_phase(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        def fetch_unreported() -> Any:
            with self.loading():
                return fetch()

        # A listener that the phase adds now must hear of this batch too.
        self.phase.batch_wanted(used, iterator)
        for listener in self.listeners:
            listener.batch_wanted(used, iterator)
        try:
            batch = self.phase.next_batch(used, iterator, fetch_unreported)
        finally:
            for listener in self._audience():
                listener.fetch_ended(used)
        for listener in self._audience():
            listener.batch_made(used)
        return batch


def is_being_built(loader: internals.Loader) -> bool:
    """Returns True if the loader's constructor is still running."""
    for frame in source.frames():
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is loader:
            return True
    return False


def _until_cut(batches: Iterator[Any]) -> Iterator[Any]:
    """Ends quietly on a PassCut, of which Python makes an error in a generator's `yield next(iterator)`."""
    try:
        yield from batches
    except RuntimeError as error:
        if not isinstance(error.__cause__, PassCut):
            raise


class _SubclassBatches:
    """Stands in for what a subclass's `__iter__` returns, and reports each batch as the script takes it."""

    def __init__(self, start: Callable[[], Iterator[Any]], report: Callable[[Any, Fetch], Any]) -> None:
        self._batches = functools.cache(start)  # Nothing starts before a batch is really wanted.
        self._report = report

    def __iter__(self) -> "_SubclassBatches":
        return self

    def __next__(self) -> Any:
        return self._report(self, lambda: next(self._batches()))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches(), name)
