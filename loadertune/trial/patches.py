"""Replaces attributes of other people's code, and logs each replacement for `--debug`.

We follow a user's code by patching torch, multiprocessing and the standard library. Such a patch is the first
suspect when code behaves differently under loadertune, so each one goes through this module with its purpose.
"""

import functools
import logging
import os
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

logger = logging.getLogger(__name__)
_MISSING = object()

Undo = Callable[[], None]
# Takes the original function and then the arguments of a call, and makes that call.
Redirect = Callable[..., Any]


def replace(owner: Any, name: str, replacement: Any, purpose: str) -> Undo:
    """Sets an attribute of a module, a class or an object, and returns the function that undoes this.

    `purpose` ends the sentence "Replaced X ...", as in "to time each worker's start".
    """
    own_value = vars(owner).get(name, _MISSING)
    setattr(owner, name, replacement)
    _report("Replaced", owner, name, purpose)

    def undo() -> None:
        """Puts the attribute back as it was before the replacement."""
        if own_value is not _MISSING:
            setattr(owner, name, own_value)
        elif name in vars(owner):
            delattr(owner, name)  # The inherited attribute shows again.

    return undo


def remove(owner: Any, name: str, purpose: str) -> None:
    """Deletes an attribute, if there is one, for the rest of this process's life."""
    if name in vars(owner):
        delattr(owner, name)
        _report("Removed", owner, name, purpose)


def call_before(owner: Any, name: str, listener: Callable[..., None], purpose: str) -> Undo:
    """Makes a function or a method pass its arguments to `listener` before it runs."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def with_listener(*arguments: Any, **keywords: Any) -> Any:
        listener(*arguments, **keywords)
        return original(*arguments, **keywords)

    return replace(owner, name, with_listener, purpose)


def redirect_everywhere(module: ModuleType, name: str, redirect: Redirect, purpose: str) -> None:
    """Sends every call of a module's function through `redirect`, for the rest of this process's life.

    `redirect` gets the original function and then the call's arguments. The patch also reaches the modules
    that have already taken a reference to the function, as tarfile does with `open`.
    """
    original = getattr(module, name)
    replacement = _Redirected(redirect, original)
    functools.update_wrapper(replacement, original)
    replacement.import_path = f"{module.__name__}:{name}"

    for other in list(sys.modules.values()):
        # Lazy modules must not be woken, and `posix` or `nt` keeps the real function for importlib.
        if type(other) is not ModuleType or other.__name__ == os.name:
            continue
        for key, value in list(vars(other).items()):
            if value is original:
                vars(other)[key] = replacement

    # shutil looks a function up in these sets to learn which arguments it takes.
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in abilities:
            abilities.add(replacement)
    _report("Replaced", module, name, purpose)


class _Redirected(functools.partial[Any]):
    """The replacement for a module's function, which behaves as a built-in function does in two ways.

    It does not become a method when a class holds it, and it is pickled by its name.
    """

    import_path = ""  # This has the form "module:name".

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.import_path,)


def _report(verb: str, owner: Any, name: str, purpose: str) -> None:
    """Logs what was replaced or removed and why, if `--debug` is on."""
    if not logger.isEnabledFor(logging.DEBUG):
        return
    if isinstance(owner, ModuleType):
        owner_name = owner.__name__
    else:
        kind = owner if isinstance(owner, type) else type(owner)
        owner_name = f"{kind.__module__}.{kind.__qualname__}"
    _log_once(f"{verb} {owner_name}.{name} {purpose}.")


@functools.cache
def _log_once(sentence: str) -> None:
    """Logs a sentence only the first time, because some patches are made anew for every trial."""
    logger.debug("%s", sentence)
