import contextlib
import functools
import os
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from loadertune.remedies.caching.printed_changes import warn_of_a_change_to
from loadertune.remedies.printed_wrapper import Wrapper

Replacer = Callable[[str, Any], Any]  # It gets a name and its function.
PATCHES_IN_PLACE: list[Any] = []


def unpatched(function: Any) -> Any:
    """Looks behind a patch that another thread has in place just now."""
    if isinstance(function, types.FunctionType):
        patch, original = vars(function).get("patch_of", (None, None))
        if patch is function:
            return original
    return function


def is_the_librarys_own(function: Any, dotted_name: str) -> bool:
    """Returns False for a function that other code has put in its place."""
    if isinstance(function, types.FunctionType):
        package = function.__globals__["__name__"].partition(".")[0]
        return bool(package == dotted_name.partition(".")[0])
    is_an_operator = type(function) is type(torch.ops.aten.add)
    return is_an_operator or isinstance(function, types.BuiltinFunctionType)


def holders_of(owner: Any, name: str, function: Any) -> list[Any]:
    """Returns the owner, and the modules that imported its function."""
    holders = [owner]
    for module in list(sys.modules.values()):
        is_another = type(module) is types.ModuleType and module is not owner
        if is_another and unpatched(vars(module).get(name)) is function:
            holders.append(module)
    return holders


class Patches:
    """Replaces some functions of libraries, only while a batch is read.

    Any thread that is not reading that batch still gets the library's own.
    """

    # Having slots keeps MONAI's search for generators out of them.
    __slots__ = "lock", "readers", "replacers", "sites", "undo"

    def __init__(self, replacers: dict[str, Replacer]) -> None:
        self.replacers = replacers
        self.sites: list[tuple[Any, str, Any, Any]] | None = None
        self.undo: list[tuple[Any, str, Any, Any, bool]] = []
        self.readers: list[int] = []  # These threads are reading just now.
        self.lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Patches, (self.replacers,)

    def _find_sites(self) -> Iterator[tuple[Any, str, Any, Any]]:
        for dotted_name, replacer in self.replacers.items():
            path, _, name = dotted_name.rpartition(".")
            try:
                owner = pkgutil.resolve_name(path)
                original = unpatched(getattr(owner, name))
            except (ImportError, AttributeError):
                warn_of_a_change_to(dotted_name)
                continue
            if is_the_librarys_own(original, dotted_name):
                replacement = replacer(dotted_name, original)
                patch = self._only_for_readers(replacement, original)
                for holder in holders_of(owner, name, original):
                    yield holder, name, original, patch

    def _only_for_readers(self, replacement: Any, original: Any) -> Any:
        @functools.wraps(original, updated=())
        def patch(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() in self.readers:
                return replacement(*arguments, **keywords)
            return original(*arguments, **keywords)

        vars(patch)["patch_of"] = patch, original
        return patch

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        if self.sites is None:
            self.sites = list(self._find_sites())
        thread = threading.get_ident()
        with self.lock:
            if not self.readers:
                self._put_in_place()
            self.readers.append(thread)
        try:
            yield
        finally:
            with self.lock:
                if self.readers == [thread]:
                    self.take_away()
                elif thread in self.readers:  # After a fork it is not.
                    self.readers.remove(thread)

    def _put_in_place(self) -> None:
        PATCHES_IN_PLACE.append(self)
        for site in self.sites or ():
            holder, name, original, patch = site
            if getattr(holder, name, None) is original:
                is_inherited = name not in vars(holder)
                self.undo.append((*site, is_inherited))
                setattr(holder, name, patch)

    def take_away(self) -> None:
        self.readers.clear()
        while self.undo:
            holder, name, original, patch, is_inherited = self.undo.pop()
            if vars(holder).get(name) is not patch:
                continue
            if is_inherited:
                delattr(holder, name)
            else:
                setattr(holder, name, original)
        PATCHES_IN_PLACE.remove(self)


def leave_patches_behind() -> None:
    """A process that is forked during a read starts with no patch."""
    for patches in PATCHES_IN_PLACE.copy():
        patches.lock = threading.Lock()  # Another thread may have held it.
        patches.take_away()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=leave_patches_behind)


class Patched(Wrapper):
    """Reads the dataset as it is, with some patches in place."""

    def __init__(self, dataset: Any, replacers: dict[str, Replacer]) -> None:
        super().__init__(dataset, _patches=Patches(replacers))

    def __getitem__(self, index: Any) -> Any:
        with self._patches.applied():
            return self.__wrapped__[index]

    def __getitems__(self, indices: list[Any]) -> Any:
        read_batch = getattr(self.__wrapped__, "__getitems__", None)
        if not read_batch:
            return self._read_all(indices, map)
        with self._patches.applied():
            return read_batch(indices)

    def _read_all(self, indices: list[Any], apply: Any) -> Any:
        def apply_with_patches(function: Any, *columns: Any) -> Any:
            """`apply` may use other threads, which are readers too."""
            return apply(self._patches.applied()(function), *columns)

        dataset = self.__wrapped__
        with self._patches.applied():
            if isinstance(dataset, Wrapper):
                return dataset._read_all(indices, apply_with_patches)
            return list(apply_with_patches(dataset.__getitem__, indices))
