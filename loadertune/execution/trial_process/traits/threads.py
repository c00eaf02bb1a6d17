"""Whether threads may read one dataset at once. A rare race escapes any sample, so state counts too."""

import dis
import inspect
import itertools
import sys
import textwrap
import timeit
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

from torch.utils.data import Subset

from loadertune.execution.trial_process import attributes, fields
from loadertune.execution.trial_process.in_place import lasting_changes
from loadertune.execution.trial_process.sample_state import SampleState, fingerprint, is_memoized, words_of
from loadertune.execution.trial_process.tracebacks import headline, is_library
from loadertune.execution.trial_process.traits.watching import Watched, read
from loadertune.remedies.threads.printed import Threaded
from loadertune.system import processes

_GENERATORS = {"random", "default_generator"}
_SETTERS = {"seed", "manual_seed", "setstate", "set_state"}
_PLAIN_MODULES = (
    "builtins",
    "numpy",
    "torch",
    "pandas",
    "pyarrow",
    "pathlib",
    "re",
    "collections",
    "functools",
)
_THREADS, _ROUNDS = 8, 2


def objection(watched: Watched, other_keys: list[Any], races: bool) -> str:
    dataset, state = watched.dataset, SampleState(watched.dataset)
    if _reads_batches(dataset):
        return "the dataset reads whole batches already"
    variables = {name: module.get(name) for (_, name), module in state.globals.items()}
    reachable = *variables.values(), *watched.enclosed.values(), *state.objects
    called = {getattr(value, "__name__", "") for value in reachable if inspect.isroutine(value)}
    if called & _SETTERS or any(map(_seeds, watched.ran)):
        return "the dataset seeds a global generator as it reads, and threads would draw from each other's"
    offsets = processes.read_offsets()
    changed = watched.advanced or _written(watched, state) or _changed(watched, state, variables, other_keys)
    if changed:
        return f"the dataset changes `{changed[0]}` as it reads"
    moved = (path for path, _ in set(processes.read_offsets().values()) - set(offsets.values()))
    if file := min(moved, default=watched.shared_file):
        return f"the dataset keeps {file} open, and threads would share their place in it"
    if any({"getpid", "chdir"} & words_of(function) for function in state.users_functions):
        return "the dataset counts on having its process to itself"
    if watched.varying and (native := _native_part(dataset)):
        return f"`{native}` may keep native state, and random samples would hide a race for it"
    return _race(watched) if races else ""


def _reads_batches(dataset: Any) -> bool:
    if isinstance(dataset, Subset):
        return _reads_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))


def _seeds(code: CodeType) -> bool:
    names = (step.argval for step in dis.get_instructions(code) if isinstance(step.argval, str))
    return any(owner in _GENERATORS and method in _SETTERS for owner, method in itertools.pairwise(names))


def _written(watched: Watched, state: SampleState) -> list[str]:
    """By the user's code, though perhaps only on first use, in a rare branch or for a moment."""
    methods = {function for name, function in state.methods if name != "__init__"}
    found = [name for f in state.users_functions for name in lasting_changes(f, f in methods)]
    unseen = {f.__code__: f in methods for f in state.users_functions if f.__code__ not in watched.ran}
    for code in (code for code in (*watched.ran, *unseen) if not is_library(code.co_filename)):
        for step in dis.get_instructions(code):
            is_outer = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            is_own = step.opname == "STORE_ATTR" and (
                hasattr(watched.selves[code], step.argval) if code in watched.selves else unseen.get(code)
            )
            if is_outer or is_own or step.opname == "STORE_GLOBAL":
                found.append(step.argval)
    return sorted(found)


def _changed(watched: Watched, state: SampleState, variables: dict[str, Any], keys: list[Any]) -> list[str]:
    kinds = {kind for part in watched.selves.values() for kind in type(part).__mro__}
    of_classes = {name: value for kind in kinds for name, value in vars(kind).items() if name in state.names}
    outside = SimpleNamespace(**(of_classes | variables | watched.enclosed))

    def snapshot() -> dict[str, object]:
        roots = watched.dataset, outside
        parts = {path: fingerprint(part) for root in roots for path, part in attributes.walk(root)}
        return parts | attributes.state_of(outside)

    before = snapshot()
    read(watched.dataset, keys, seed=2)
    memoized = [name for name, value in vars(outside).items() if is_memoized(value)]
    return [path for path, now in snapshot().items() if before.get(path) != now] + memoized


def _native_part(dataset: Any) -> str | None:
    for path, part in attributes.walk(dataset):
        kind = type(part)
        is_written_in_python = hasattr(part, "__dict__") or hasattr(kind, "__slots__")
        is_native = kind.__module__ == "ctypes" or not is_written_in_python
        if is_native and kind.__module__.partition(".")[0] not in _PLAIN_MODULES:
            return path
    return None


def _race(watched: Watched) -> str:
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(_ROUNDS):
            samples = Threaded(watched.dataset, _THREADS).__getitems__(watched.keys)
            for got, wanted in zip(map(fields.hashes_of, samples), watched.samples, strict=True):
                if wrong := [f for f in wanted if f not in watched.varying and got.get(f) != wanted[f]]:
                    return f"`sample{wrong[0]}` differed when threads read at once"
    except Exception as error:
        return f"reading on threads raised {textwrap.shorten(headline(error), 100)}"
    finally:
        sys.setswitchinterval(interval)
    return ""


def gain(watched: Watched) -> float:
    """Computing gains only where it frees the GIL, which no formula can tell."""

    def seconds(read_all: Callable[[list[Any]], object]) -> float:
        return min(timeit.repeat(lambda: read_all(watched.keys), repeat=2, number=1))

    in_turn = seconds(lambda keys: [watched.dataset[key] for key in keys])
    return in_turn / seconds(Threaded(watched.dataset, _THREADS).__getitems__)
