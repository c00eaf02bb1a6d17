"""Copies a live object, such as a dataset that was passed to `tune()` in a notebook, to a trial process.

A trial process starts fresh, so it cannot import classes that a notebook or the calling script defined.
`pack` therefore pickles the object with cloudpickle, which sends such classes by value. It runs in the
caller's process, and changes nothing there. `unpack` restores the object in the trial process.

The content is two pickles in a row. The first is the object. The second has the definitions from `__main__`,
and the plain globals of the user's modules.
"""

import contextlib
import copy
import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader

from loadertune.analysis.source import is_library
from loadertune.checks import CHECKS
from loadertune.errors import LoadertuneError
from loadertune.findings.script import DEFINED_IN_MAIN
from loadertune.results import PICKLING, Ban, Finding
from loadertune.target import PickledObject
from loadertune.trial import internals
from loadertune.trial.failures import unpicklable_part
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import is_shared
from loadertune.trial.tracebacks import headline, users_traceback
from loadertune.units import quoted

_AS_A_TARGET = 'Put a function that builds it in a file, and pass its name, as in "my_data:make_dataset".'
# Forks of this process find the caller's objects here, by their ids.
_left_to_forks: dict[int, object] = {}
_LONGEST_SETTING = 1000  # A global list, tuple or dict with more items is data, and is not sent.


def is_interactive() -> bool:
    """Returns True if this process is a notebook or an interactive prompt, and not a script."""
    return not hasattr(sys.modules["__main__"], "__file__") or "ipykernel" in sys.modules


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also records the modules of the classes and functions that it meets."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.from_main: dict[str, Any] = {}  # These are the definitions in `__main__`, by name.
        self.modules: set[str] = set()

    def reducer_override(self, thing: Any) -> Any:
        """Decides how each object is pickled.

        It refuses an open text file, leaves out a DataLoader's running iterator, and keeps a shared tensor
        shared. It notes where each class and function was defined.
        """
        if isinstance(thing, io.TextIOWrapper) and thing not in (sys.stdout, sys.stderr):
            raise TypeError("cannot pickle an open file")  # cloudpickle would send its contents instead.
        if isinstance(thing, DataLoader) and internals.holds_iterator(thing):
            return copy.copy, (internals.without_iterator(thing),)
        if type(thing) is torch.Tensor and thing.is_cpu and is_shared(thing):
            return _in_shared_memory, (thing.detach().clone(), thing.requires_grad)
        if isinstance(thing, type | types.FunctionType):
            self.modules.add(thing.__module__)
            if thing.__module__ == "__main__" and "." not in thing.__qualname__:
                self.from_main[thing.__qualname__] = thing
        return super().reducer_override(thing)


def _in_shared_memory(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Moves a tensor that was shared in the caller's process back to shared memory, as it is unpickled.

    Workers see the changes to a shared tensor, so the copy that is checked must be shared too.
    """
    tensor.share_memory_()  # type: ignore[no-untyped-call]
    return tensor.requires_grad_(requires_grad)


def name_of(thing: object) -> str:
    """Returns the name of a function or a class, or the name of any other object's class."""
    return getattr(thing, "__name__", type(thing).__name__)


@contextlib.contextmanager
def left_to_a_fork(thing: object) -> Iterator[PickledObject]:
    """Yields a pickle that holds only the object's id, for a trial process that is forked from this one.

    A fork that is made within the block inherits the object itself, and `unpack` there returns that object.
    """
    key = id(thing)
    _left_to_forks[key] = thing
    look_up = internals.CallWhenUnpickled(_inherited, key)
    nothing_to_restore: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
    try:
        content = pickle.dumps(look_up) + pickle.dumps(nothing_to_restore)
        yield PickledObject(name_of(thing), content)
    finally:
        _left_to_forks.pop(key, None)


def _inherited(key: int) -> object:
    """Returns, in a fork, the object that `left_to_a_fork` stored under this key in the parent."""
    return _left_to_forks[key]


def pack(thing: Any) -> PickledObject:
    """Pickles an object that was passed to `tune()`, for the fresh processes that run the trials.

    It adds the definitions from `__main__` and the module globals that those could not get by importing.
    """
    content = io.BytesIO()
    packer = _Packer(content)
    try:
        packer.dump(thing)
    except Exception as error:
        raise _cannot_be_sent(thing, error) from None

    from_main = dict(packer.from_main)
    settings = {module: _plain_globals_of(module) for module in packer.modules}
    packer.dump((from_main, settings))
    open_files = [path for path, part in attributes.walk(thing) if _is_open_file(part)]
    return PickledObject(
        name_of(thing), content.getvalue(), tuple(from_main), tuple(open_files), is_interactive()
    )


def _cannot_be_sent(thing: Any, error: Exception) -> LoadertuneError:
    """Returns the error for an object that does not pickle. It names the attribute at fault, if it can."""

    def dump(part: Any, file: Any) -> None:
        _Packer(file).dump(part)

    culprit = unpicklable_part({"": thing}, dump)
    message = f"This {name_of(thing)} cannot be sent to the processes that run the trials"
    if culprit:
        message += f", because of `{culprit}`"
    return LoadertuneError(f"{message} ({headline(error)}). {_AS_A_TARGET}")


def _is_open_file(thing: object) -> bool:
    """Returns True for a file object that is open for reading."""
    if not isinstance(thing, io.BufferedReader | io.BufferedRandom | io.TextIOWrapper | io.FileIO):
        return False
    return not thing.closed and thing.readable()


def _plain_globals_of(module: str) -> dict[str, Any]:
    """Returns the globals that hold numbers, strings and the like in a user's module. A library has none.

    A notebook's cell may have changed them, and the trial process would import only their first values.
    """
    loaded = sys.modules.get(module)
    file = getattr(loaded, "__file__", None) or "<built-in>"
    if module == "__main__" or is_library(file):
        return {}
    settings = {}
    for name, value in vars(loaded).items():
        if not name.startswith("__") and _is_plain(value):
            settings[name] = value
    return settings


def _is_plain(value: Any, depth: int = 3) -> bool:
    """Returns True for a number, a string, None, or small containers of those, nested up to `depth` deep."""
    is_a_container = type(value) in (list, tuple, dict)
    if is_a_container and depth > 0 and len(value) <= _LONGEST_SETTING:
        items = value.items() if type(value) is dict else value
        return all(_is_plain(item, depth - 1) for item in items)
    return type(value) in (bool, int, float, str, type(None))


def unpack(pickled: PickledObject) -> Any:
    """Restores what `pack` pickled: it returns the object, and sets its definitions and module globals."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled.content))  # `pack` made these bytes, in this run.
    try:
        thing = unpickler.load()
        from_main, settings = unpickler.load()
    except Exception as error:
        raise LoadertuneError(
            f"A copy of this {pickled.name} could not be made in another process:\n{users_traceback(error)}\n"
            + _AS_A_TARGET
        ) from None
    vars(sys.modules["__main__"]).update(from_main)  # A batch may hold a class from a notebook's cell.
    for module, values in settings.items():
        if module in sys.modules:
            vars(sys.modules[module]).update(values)
    return thing


def findings_of(pickled: PickledObject) -> list[Finding]:
    """Returns the problems that workers would have with the caller's object, but not with our pickled copy.

    Spawned workers cannot import what `__main__` defines, and forked workers share the caller's open files.
    """
    findings = []
    if pickled.from_main:
        where = "the calling script, as trials see it"
        if pickled.interactive:
            where = "a notebook's cells"
        message = (
            "Spawn and forkserver were not tried: their workers cannot import"
            f" {quoted(pickled.from_main)} from {where}. Move that to a"
            " module to use them, as macOS and Windows must."
        )
        findings.append(DEFINED_IN_MAIN.finding(message, bans=[Ban(contexts=PICKLING)]))
    for check in CHECKS:
        findings += check.judge_open_files(list(pickled.open_files))
    return findings
