"""Names a loader by the line of the user's code that builds it.

This module never reads the local variables of a frame, since Python would then keep their values alive, and
it calls nothing of the dataset's.
"""

import inspect
import weakref
from dataclasses import dataclass
from types import CodeType, FrameType

from loadertune.answer.watch.records import Identity
from loadertune.script.inside import source
from loadertune.trial import sampling
from loadertune.trial.internals import Loader


@dataclass(frozen=True)
class Origin:
    """The line of the user's code that built a loader, and whether it called the constructor itself."""

    identity: Identity
    is_built_directly: bool  # True if the user's own line calls the constructor, and no library does.


class Origins:
    """Remembers where each live loader was built."""

    def __init__(self, project: str) -> None:
        self._project = project
        self._by_loader: weakref.WeakKeyDictionary[Loader, Origin] = weakref.WeakKeyDictionary()

    def of(self, loader: Loader) -> Origin:
        """Returns where in the user's code a loader was built, going by the stack when it is first asked for.

        That is normally as the constructor ends. A loader that was copied or unpickled is named by the line
        that first reads it.
        """
        if loader not in self._by_loader:
            self._by_loader[loader] = self._from_the_stack(loader)
        return self._by_loader[loader]

    def _from_the_stack(self, loader: Loader) -> Origin:
        """Finds the innermost line of the user's own code on the call stack, and names the loader by it.

        A loader that a framework is making as a copy of the user's gets the origin of that original.
        """
        constructors = _constructors_of(loader)
        is_being_built = False
        # These libraries stand between the user's line and the constructor.
        calling_packages: list[str] = []
        place = "an unknown line"
        for frame in source.frames():
            if frame.f_code in constructors:
                is_being_built = True
                calling_packages.clear()
            elif source.is_code_from_apply(frame):
                continue  # This is the wrapper that `apply` has put around the user's call.
            elif source.is_users_code(frame):
                place = self._place_of(frame)
                break
            else:
                calling_packages.append(source.package_of(frame))

        copied = self._origin_of_the_original(loader, calling_packages)
        if copied:
            return copied
        identity = Identity(place, type(loader.dataset).__name__, sampling.is_shuffled(loader))
        return Origin(identity, is_built_directly=is_being_built and not calling_packages)

    def _place_of(self, frame: FrameType) -> str:
        file = source.shortened(frame.f_code.co_filename, self._project)
        return f"{file}:{frame.f_lineno}"

    def _origin_of_the_original(self, loader: Loader, calling_packages: list[str]) -> Origin | None:
        """Returns the origin of the loader that a framework is copying, as Lightning and accelerate do.

        `calling_packages` are the libraries on the stack between the user's line and the constructor. The
        result is None unless one of them copies loaders, and an earlier loader has the same dataset.
        """
        if not calling_packages:
            return None
        inner_dataset = getattr(loader.dataset, "__dict__", {}).get("dataset")
        candidates = []
        for other, origin in list(self._by_loader.items()):
            if other.dataset is loader.dataset or other.dataset is inner_dataset:
                candidates.append(origin)
        if not candidates or not _has_a_copying_framework(calling_packages):
            return None

        # The newest is the likeliest, unless another one shuffles as this copy does and the newest does not.
        is_shuffled = sampling.is_shuffled(loader)
        for origin in reversed(candidates):
            if origin.identity.is_shuffled == is_shuffled:
                return origin
        return candidates[-1]


def _has_a_copying_framework(packages: list[str]) -> bool:
    """Returns True if one of these packages rebuilds the user's loaders, as Lightning does."""
    from loadertune import frameworks  # A script that uses no framework is spared this import.

    return any(frameworks.of_package(package).copies_loaders for package in packages)


def _constructors_of(loader: Loader) -> list[CodeType]:
    """Returns the code of `__init__` in the loader's class and in each of its base classes."""
    codes = []
    for loader_class in type(loader).__mro__:
        constructor = vars(loader_class).get("__init__")
        if inspect.isfunction(constructor):
            codes.append(inspect.unwrap(constructor).__code__)
    return codes
