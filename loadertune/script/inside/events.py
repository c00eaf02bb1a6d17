"""Reports what a running script does with its loaders and its model.

We cannot edit a script, so we patch DataLoader, `backward` and the optimizers' steps, and report each call as
an event. An event first updates our record of the script's loaders and progress. It is then passed to the
current phase, and then to each listener in turn.

A listener does one job for the whole run, such as guarding files or timing steps. The phase decides what
happens next. There is one phase at a time, and only the phase can give the script a batch or end a pass
early. A pass is one iteration over a loader, such as an epoch or a validation.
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
    """Is raised in place of a batch to end a pass early. To the script, the loader seems exhausted."""


class Phase(Listener):
    """One stage of following a script, such as finding its loader or timing its steps.

    Only the current phase decides which batch the script gets. It receives every event except those of
    Python's audit hook, which are about files, programs and the network.
    """

    def next_batch(self, seen_loader: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        """Return the batch to give the script, or raise PassCut.

        `fetch()` gets the loader's own next batch.
        """
        return fetch()

    def last_answer(self, stop: Stop) -> object:
        """Return the result or error for loadertune's main process, if the script stops in this phase."""
        return stop.error


class ScriptEvents:
    """Patches DataLoader, backward and optimizer steps, and reports each call to the phase and listeners."""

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
        """Make `phase` the object that decides, from now on, which batches the script gets and when it stops.

        `reason` ends the logged sentence "The phase is X, because ...".
        """
        logger.debug("The phase is %s, because %s.", type(phase).__name__, reason)
        self.phase = phase

    def _phase_and_listeners(self) -> tuple[Listener, ...]:
        return (self.phase, *self.listeners)

    @property
    def is_in_a_child(self) -> bool:
        """True if this code runs in a process that the script has forked, such as a worker."""
        return os.getpid() != self._pid

    @property
    def is_script_acting(self) -> bool:
        """True if the script's own code is running, and neither a child process nor a loader's fetch."""
        return not self.is_in_a_child and not self._is_loading

    @property
    def _is_loading(self) -> bool:
        """True if this thread is running a loader's code or ours, whose calls are not the script's own."""
        return getattr(self._thread, "is_loading", False)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Mark this thread as being inside a loader, so that what it does meanwhile is not reported.

        For example, a dataset may read another DataLoader, which is not one of the script's own.
        """
        was_loading = self._is_loading
        self._thread.is_loading = True
        try:
            yield
        finally:
            self._thread.is_loading = was_loading

    def install(self) -> None:
        """Patch torch so that new loaders, passes, fetches, backward calls and steps are reported."""
        self.undo_at_uninstall(internals.hook_iterators(self._start_pass, self._fetch))
        step_hook = register_optimizer_step_pre_hook(self._before_a_step)
        logger.debug("Added a hook to every optimizer to see it step.")
        self.undo_at_uninstall(step_hook.remove)
        self.call_before(torch.autograd, "backward", self._before_backward, "to see the model learn")
        self.call_before(
            Optimizer, "add_param_group", self._before_add_param_group, "to see optimizers being built"
        )
        self.call_before(DataLoader, "__setattr__", self._before_loader_setattr, "to see loaders being built")

    def uninstall(self) -> None:
        """Undo all the patches that were registered with `undo_at_uninstall`."""
        self._undo.close()
        logger.debug("Undid the patches that follow the script's loaders and steps.")

    def undo_at_uninstall(self, undo: patches.Undo) -> None:
        """Register a function that undoes a patch. `uninstall` will call it."""
        self._undo.callback(undo)

    def call_before(self, owner: Any, name: str, listener: Callable[..., None], purpose: str) -> None:
        """Patch `owner.name` so that `listener` first gets the arguments of each call by the script.

        Calls from a child process or from inside a loader are ignored. The patch lasts until `uninstall`.
        """

        def if_the_script_calls(*arguments: Any, **keywords: Any) -> None:
            if self.is_script_acting:
                listener(*arguments, **keywords)

        self.undo_at_uninstall(patches.call_before(owner, name, if_the_script_calls, purpose))

    def report_write(self, path: str, anew: bool) -> None:
        """Tell the phase and the listeners that a file is about to be written, or overwritten if `anew`."""
        for listener in self._phase_and_listeners():
            listener.writing(path, anew)

    def report_tick(self) -> None:
        """Call `tick` on the phase and the listeners, which lets them check time limits.

        A background thread calls this several times a second.
        """
        for listener in self._phase_and_listeners():
            listener.tick()

    def _before_add_param_group(self, *_: Any, **__: Any) -> None:
        """Note that the script is building an optimizer, whose constructor calls `add_param_group`."""
        self.progress.note_new_optimizer()

    def _before_a_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Report an optimizer's step, unless a child process or a dataset takes it."""
        if self.is_script_acting:
            self._report_learning(optimizer)

    def _before_backward(self, tensors: Any = (), *_: Any, **__: Any) -> None:
        """Report a backward pass. The arguments are those of `torch.autograd.backward`."""
        self._report_learning(tensors)

    def _report_learning(self, optimizer_or_loss: Any) -> None:
        """Record an optimizer step or a backward pass, and tell the phase and the listeners about it."""
        self.progress.note_learning(optimizer_or_loss)
        for listener in self._phase_and_listeners():
            listener.learning(optimizer_or_loss)

    def _before_loader_setattr(self, loader: internals.Loader, name: str, value: object) -> None:
        """Register a new DataLoader at the moment when its `dataset` attribute is set."""
        if name == "dataset":  # Even a subclass that skips `__init__` sets this.
            self.loaders.note(loader, value)
            self._patch_subclass(type(loader))

    def _patch_subclass(self, subclass: Any) -> None:
        """Wrap a DataLoader subclass's own `__iter__`, to see the batches that it hands to the script.

        Such a subclass may read ahead in a thread, so the fetches from torch's iterator would not show when
        the script takes a batch. The subclasses of known frameworks are left alone.
        """
        original = subclass.__iter__
        if original is DataLoader.__iter__ or subclass in self._patched_subclasses:
            return
        package = subclass.__module__.partition(".")[0]
        if frameworks.of_package(package).name:
            return

        def __iter__(loader: internals.Loader) -> Any:
            """Start a pass whose batches are reported as the script takes them from the subclass.

            A loader that reuses one iterator in every epoch is not wrapped, since the patch on torch's own
            iterator reports its batches.
            """
            if type(loader) is not subclass or not self.is_script_acting or frameworks.owner_of(loader):
                return original(loader)
            seen_loader = self.loaders.note(loader, loader.dataset)
            keeps_its_iterator = seen_loader.keeps_its_iterator
            if not keeps_its_iterator and not seen_loader.fetches:
                keeps_its_iterator = own_iterator.keeps_its_iterator(loader)
            if keeps_its_iterator:
                return _until_cut(original(loader))
            batches = _SubclassBatches(lambda: original(loader), self._fetch)
            seen_loader.is_tracked_by_subclass = True
            self._start_pass(batches, loader)
            return batches

        self._patched_subclasses.add(subclass)
        purpose = "to see each batch as the script takes it"
        self.undo_at_uninstall(patches.replace(subclass, "__iter__", __iter__, purpose))

    def _start_pass(self, iterator: Any, loader: internals.Loader) -> None:
        """Record that `iterator` begins a pass over `loader`, and report it if the script started it.

        This runs at each `iter(loader)`. A loader that a dataset reads internally is not the script's, and is
        ignored.
        """
        if self.is_in_a_child:
            for listener in self._phase_and_listeners():
                listener.child_loading()
            return
        is_a_torch_iterator = not isinstance(iterator, _SubclassBatches)
        if is_a_torch_iterator:
            self.has_started_a_torch_iterator = True
        if self._is_loading:
            return
        seen_loader = self.loaders.note(loader, loader.dataset)
        if seen_loader.is_tracked_by_subclass and is_a_torch_iterator:
            return  # The wrapper around the subclass's `__iter__` has already reported this pass.

        self._loader_of[iterator] = seen_loader
        seen_loader.iterators.add(iterator)
        seen_loader.loader = weakref.ref(loader)  # A framework may have rebuilt it.
        seen_loader.last_read = loader
        seen_loader.iterations += 1
        seen_loader.fetches_in_pass = 0
        for listener in self._phase_and_listeners():
            listener.pass_starting(seen_loader, loader)

    def _fetch(self, iterator: Any, fetch: Fetch) -> Any:
        """Run in place of `next(iterator)` on a DataLoader's iterator, and count the batch.

        The current phase of the tuning may return the real batch, substitute another, or end the epoch early.
        `fetch()` gets the loader's own next batch. It is called directly in a worker or inside another
        loader.
        """
        seen_loader = self._loader_of.get(iterator)
        if seen_loader is None or not self.is_script_acting:
            return fetch()
        loader = seen_loader.loader()
        if not seen_loader.fetches and loader is not None:
            seen_loader.length = length_of(loader)
            seen_loader.keeps_its_iterator = own_iterator.keeps_its_iterator(loader)
        # A loader that reuses one endless iterator raises no StopIteration, so its length marks a pass's end.
        if seen_loader.keeps_its_iterator and seen_loader.fetches_in_pass == seen_loader.length:
            seen_loader.fetches_in_pass = 0

        try:
            batch = self._batch_from_the_phase(seen_loader, iterator, fetch)
        except StopIteration:
            seen_loader.fetches_in_pass = 0
            self.progress.note_end_of_pass(seen_loader)
            raise
        seen_loader.fetches += 1
        seen_loader.fetches_in_pass += 1
        self.progress.note_batch(seen_loader)
        return batch

    def _batch_from_the_phase(self, seen_loader: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        """Return the batch for the script's `next(iterator)`, and tell the listeners before and after.

        The current phase of the tuning supplies it. That may call `fetch()` for the loader's real batch,
        substitute another, or raise StopIteration to end the epoch early.
        """

        def fetch_unreported() -> Any:
            with self.loading():
                return fetch()

        # The phase is told first, so that a listener which it adds now is told about this batch too.
        self.phase.batch_wanted(seen_loader, iterator)
        for listener in self.listeners:
            listener.batch_wanted(seen_loader, iterator)
        try:
            batch = self.phase.next_batch(seen_loader, iterator, fetch_unreported)
        finally:
            for listener in self._phase_and_listeners():
                listener.fetch_ended(seen_loader)
        for listener in self._phase_and_listeners():
            listener.batch_made(seen_loader)
        return batch


def is_being_built(loader: internals.Loader) -> bool:
    """Return True if the loader's constructor is still running."""
    for frame in source.frames():
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is loader:
            return True
    return False


def _until_cut(batches: Iterator[Any]) -> Iterator[Any]:
    """Yield the batches, and end normally if we cut the pass short.

    We end a pass early by raising PassCut, a StopIteration. In a generator that runs `yield next(iterator)`,
    Python turns that into a RuntimeError, which must not reach the script.
    """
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
        """Return the DataLoader subclass's next batch, through `report`, which counts and may replace it."""
        return self._report(self, lambda: next(self._batches()))

    def __getattr__(self, name: str) -> Any:
        """Forward public attributes to the subclass's real iterator, starting it if necessary."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches(), name)
