"""Copies a live object to a trial process. `pack` runs in the caller's process, and changes nothing."""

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


def is_interactive() -> bool:
    return not hasattr(sys.modules["__main__"], "__file__") or "ipykernel" in sys.modules


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.from_main: dict[str, Any] = {}
        self.modules: set[str] = set()

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, io.TextIOWrapper) and thing not in (sys.stdout, sys.stderr):
            raise TypeError("cannot pickle an open file")  # cloudpickle would send its contents instead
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
    """Workers see the changes to a shared tensor, so the copy that is checked must be shared too."""
    tensor.share_memory_()  # type: ignore[no-untyped-call]
    return tensor.requires_grad_(requires_grad)


def name_of(thing: object) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


@contextlib.contextmanager
def left_to_a_fork(thing: object) -> Iterator[PickledObject]:
    """Gives a pickle that copies nothing. In a fork made within the block, it unpacks to that object."""
    key = id(thing)
    _left_to_forks[key] = thing
    look_up = internals.CallWhenUnpickled(_inherited, key)
    nothing_to_restore: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
    try:
        yield PickledObject(name_of(thing), pickle.dumps(look_up) + pickle.dumps(nothing_to_restore))
    finally:
        _left_to_forks.pop(key, None)


def _inherited(key: int) -> object:
    return _left_to_forks[key]


def pack(thing: Any) -> PickledObject:
    name = name_of(thing)
    content = io.BytesIO()
    packer = _Packer(content)
    try:
        packer.dump(thing)
    except Exception as error:
        part = unpicklable_part({"": thing}, lambda part, file: _Packer(file).dump(part))
        raise LoadertuneError(
            f"This {name} cannot be sent to the processes that run the trials"
            f"{f', because of `{part}`' if part else ''} ({headline(error)}). {_AS_A_TARGET}"
        ) from None
    from_main = dict(packer.from_main)
    packer.dump((from_main, {module: _settings_in(module) for module in packer.modules}))
    open_files = tuple(path for path, part in attributes.walk(thing) if _is_open_file(part))
    return PickledObject(name, content.getvalue(), tuple(from_main), open_files, is_interactive())


def _is_open_file(thing: object) -> bool:
    if not isinstance(thing, io.BufferedReader | io.BufferedRandom | io.TextIOWrapper | io.FileIO):
        return False
    return not thing.closed and thing.readable()


def _settings_in(module: str) -> dict[str, Any]:
    """The plain globals of one of the user's modules, which a cell may have changed since its import."""
    loaded = sys.modules.get(module)
    if module == "__main__" or is_library(getattr(loaded, "__file__", None) or "<built-in>"):
        return {}
    return {name: value for name, value in vars(loaded).items() if name[:2] != "__" and _is_plain(value)}


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in (list, tuple, dict) and depth and len(value) <= 1000:
        return all(_is_plain(item, depth - 1) for item in (value.items() if type(value) is dict else value))
    return type(value) in (bool, int, float, str, type(None))


def unpack(pickled: PickledObject) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(pickled.content))  # made by `pack`, in this very run
    try:
        thing = unpickler.load()
        from_main, settings = unpickler.load()
    except Exception as error:
        raise LoadertuneError(
            f"A copy of this {pickled.name} could not be made in another process:\n{users_traceback(error)}\n"
            + _AS_A_TARGET
        ) from None
    vars(sys.modules["__main__"]).update(from_main)  # a batch may hold a class from a cell
    for module, values in settings.items():
        if module in sys.modules:
            vars(sys.modules[module]).update(values)
    return thing


def findings_of(pickled: PickledObject) -> list[Finding]:
    """What would go wrong with the live object, which trials of a copy cannot show."""
    findings = []
    if pickled.from_main:
        where = "a notebook's cells" if pickled.interactive else "the calling script, as trials see it"
        message = (
            "Spawn and forkserver were not tried: their workers cannot import"
            f" {quoted(pickled.from_main)} from {where}. Move that to a"
            " module to use them, as macOS and Windows must."
        )
        findings.append(DEFINED_IN_MAIN.finding(message, bans=[Ban(contexts=PICKLING)]))
    for check in CHECKS:
        findings += check.judge_open_files(list(pickled.open_files))
    return findings
