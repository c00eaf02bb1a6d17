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

from loadertune.remedies.caching.printed_changes import warn_library_changed
from loadertune.remedies.printed_wrapper import Wrapper

# A replacer takes the dotted name of a library's function, and the function
# itself. It returns a faster function that gives the same results.
Replacer = Callable[[str, Any], Any]
PATCHES_IN_PLACE: list[Any] = []


def unpatched(function: Any) -> Any:
    """Returns the function, or its original if it is one of our patches.

    Another thread may have a patch in place just now.
    """
    if isinstance(function, types.FunctionType):
        patch, original = vars(function).get("patch_of", (None, None))
        if patch is function:
            return original
    return function


def is_the_librarys_own(function: Any, dotted_name: str) -> bool:
    """Returns False if other code has replaced the library's function."""
    if isinstance(function, types.FunctionType):
        package = function.__globals__["__name__"].partition(".")[0]
        return bool(package == dotted_name.partition(".")[0])
    is_an_operator = type(function) is type(torch.ops.aten.add)
    return is_an_operator or isinstance(function, types.BuiltinFunctionType)


def holders_of(owner: Any, name: str, function: Any) -> list[Any]:
    """Returns the function's owner, and all modules that imported it."""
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

    # MONAI searches datasets for random generators. Slots keep it out of here.
    __slots__ = "lock", "readers", "replacers", "sites", "undo"

    def __init__(self, replacers: dict[str, Replacer]) -> None:
        self.replacers = replacers
        # A site is a module or class, a name, the original and the patch.
        self.sites: list[tuple[Any, str, Any, Any]] | None = None
        self.undo: list[tuple[Any, str, Any, Any, bool]] = []
        self.readers: list[int] = []  # These threads are reading a batch now.
        self.lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Patches, (self.replacers,)

    def _find_sites(self) -> Iterator[tuple[Any, str, Any, Any]]:
        """Yields each place to patch: (holder, name, original, patch)."""
        for dotted_name, replacer in self.replacers.items():
            path, _, name = dotted_name.rpartition(".")
            try:
                owner = pkgutil.resolve_name(path)
                original = unpatched(getattr(owner, name))
            except (ImportError, AttributeError):
                warn_library_changed(dotted_name)
                continue
            if is_the_librarys_own(original, dotted_name):
                replacement = replacer(dotted_name, original)
                patch = self._only_for_readers(replacement, original)
                for holder in holders_of(owner, name, original):
                    yield holder, name, original, patch

    def _only_for_readers(self, replacement: Any, original: Any) -> Any:
        """Returns a patch that only the threads reading a batch notice."""

        @functools.wraps(original, updated=())
        def patch(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() in self.readers:
                return replacement(*arguments, **keywords)
            return original(*arguments, **keywords)

        vars(patch)["patch_of"] = patch, original
        return patch

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Keeps the patches in place while this thread is in the block."""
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
                elif thread in self.readers:  # A fork empties the list.
                    self.readers.remove(thread)

    def _put_in_place(self) -> None:
        """Installs the patches, and records how to undo each one."""
        PATCHES_IN_PLACE.append(self)
        for site in self.sites or ():
            holder, name, original, patch = site
            if getattr(holder, name, None) is original:
                is_inherited = name not in vars(holder)
                self.undo.append((*site, is_inherited))
                setattr(holder, name, patch)

    def take_away(self) -> None:
        """Restores the originals, except where other code patched since."""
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


def unpatch_after_fork() -> None:
    """Removes the patches from a process that was forked during a read."""
    for patches in PATCHES_IN_PLACE.copy():
        patches.lock = threading.Lock()  # Another thread may have held it.
        patches.take_away()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=unpatch_after_fork)


class Patched(Wrapper):
    """Wraps a dataset, so that some patches are in place while it is read."""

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
        """Reads a batch with `apply`, which works like `map`, and patches."""

        def apply_with_patches(function: Any, *columns: Any) -> Any:
            """Applies the patches in any other threads that `apply` uses."""
            with_patches = self._patches.applied()  # This is a decorator too.
            return apply(with_patches(function), *columns)

        dataset = self.__wrapped__
        with self._patches.applied():
            if isinstance(dataset, Wrapper):
                return dataset._read_all(indices, apply_with_patches)
            return list(apply_with_patches(dataset.__getitem__, indices))
