import contextlib
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from loadertune.remedies.printed_wrapper import Wrapper

Replacer = Callable[[str, Any], Any]  # It gets a name and its function.


def is_the_librarys_own(function: Any, dotted_name: str) -> bool:
    """Returns False for a function that other code has put in its place."""
    if isinstance(function, types.FunctionType):
        package = function.__globals__["__name__"].partition(".")[0]
        return bool(package == dotted_name.partition(".")[0])
    is_an_operator = type(function).__module__ == "torch._ops"
    return is_an_operator or isinstance(function, types.BuiltinFunctionType)


def holders_of(owner: Any, name: str) -> list[Any]:
    """Returns the owner, and the modules that imported its function."""
    holders = [owner]
    function = getattr(owner, name)
    for module in list(sys.modules.values()):
        is_another = type(module) is types.ModuleType and module is not owner
        if is_another and vars(module).get(name) is function:
            holders.append(module)
    return holders


class Patches:
    """Replaces some functions of libraries, only while a batch is read."""

    __slots__ = "replacers", "sites"  # This keeps MONAI's search out of them.

    def __init__(self, replacers: dict[str, Replacer]) -> None:
        self.replacers = replacers
        self.sites: list[tuple[Any, str, Any, Any]] | None = None

    def __reduce__(self) -> Any:
        return Patches, (self.replacers,)

    def _find_sites(self) -> Iterator[tuple[Any, str, Any, Any]]:
        for dotted_name, replacer in self.replacers.items():
            path, _, name = dotted_name.rpartition(".")
            try:
                owner = pkgutil.resolve_name(path)
                original = getattr(owner, name)
            except (ImportError, AttributeError):
                continue  # This version of the library is left as it is.
            if is_the_librarys_own(original, dotted_name):
                replacement = replacer(dotted_name, original)
                for holder in holders_of(owner, name):
                    yield holder, name, original, replacement

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        if self.sites is None:
            self.sites = list(self._find_sites())
        undo = []
        for site in self.sites:
            holder, name, original, replacement = site
            if getattr(holder, name, None) is original:
                is_inherited = name not in vars(holder)
                undo.append((*site, is_inherited))
                setattr(holder, name, replacement)
        try:
            yield
        finally:
            for holder, name, original, replacement, is_inherited in undo:
                if vars(holder).get(name) is not replacement:
                    continue
                if is_inherited:
                    delattr(holder, name)
                else:
                    setattr(holder, name, original)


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
        dataset = self.__wrapped__
        with self._patches.applied():
            if isinstance(dataset, Wrapper):
                return dataset._read_all(indices, apply)
            return list(apply(dataset.__getitem__, indices))
