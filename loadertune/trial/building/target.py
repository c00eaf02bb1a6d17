"""Finds and builds what a TARGET names, as `python` would from the current folder."""

import difflib
import importlib
import inspect
import pkgutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from loadertune import frameworks
from loadertune.errors import LoadertuneError
from loadertune.frameworks.base import Unwrapped
from loadertune.target import PickledObject, Target
from loadertune.trial.building.live_objects import unpack
from loadertune.trial.peers import first_rank_first
from loadertune.trial.tracebacks import Exited, users_traceback


def resolve(target: Target | PickledObject) -> Any:
    """The object itself, or what its call returns if the TARGET has one."""
    if isinstance(target, PickledObject):
        return unpack(target)
    module = _import(target)
    named: Any = module
    for part in target.name.split("."):
        if not hasattr(named, part):
            owner = getattr(named, "__name__", type(named).__name__)
            public = [name for name in dir(named) if not name.startswith("__")]
            raise LoadertuneError(f"{owner} has no {part!r}.{_near(part, public) or _offer(named)}")
        named = getattr(named, part)
    if target.expression == target.name:
        return named
    code = compile(target.expression, "<TARGET>", "eval")
    try:
        return eval(code, dict(vars(module)))
    except (Exception, SystemExit) as error:
        raise _build_error(target, named, error) from None


def imported_module(target: Target) -> ModuleType:
    """Returns the module of a TARGET that has been resolved."""
    name = _name_and_root(Path(target.where))[0] if target.is_file else target.where
    return sys.modules[name]


def build_data(target: Target | PickledObject, named: Any) -> Unwrapped:
    """Gets a dataset or a loader from `named`, which is what `resolve` gave for this target."""
    found = named
    if inspect.isclass(found) or (callable(found) and not _holds_data(found)):
        try:
            found = found()
        except (Exception, SystemExit) as error:
            raise _build_error(target, found, error) from None
    if not _holds_data(found) or isinstance(found, str):
        raise LoadertuneError(
            f"{target.name} gave a {type(found).__name__}, which is not a Dataset or a DataLoader. "
            "Name one of those, or a class or function that returns one."
        )
    return _unwrap(found, target.name)


def _holds_data(thing: object) -> bool:
    is_data = hasattr(type(thing), "__getitem__") or hasattr(type(thing), "__iter__")
    return is_data or frameworks.owner_of(thing) is not None


def _unwrap(thing: object, name: str) -> Unwrapped:
    framework = frameworks.owner_of(thing) or frameworks.PLAIN
    if framework.loads_on_one_rank(thing):
        raise LoadertuneError(
            f"{name} is unsupported with several ranks: {framework.name} reads it on rank 0 alone, and sends"
            " the batches to the others. Tune it for one rank, or set dispatch_batches=False."
        )
    if not framework.makes_loaders:
        return framework.unwrap(thing, name)
    try:
        with first_rank_first():
            framework.prepare(thing)
        made = framework.unwrap(thing, name).data
    except Exception as error:
        raise LoadertuneError(
            f"Making {name}'s training loader failed:\n{users_traceback(error)}\n"
            "If it needs the rest of your script, use: loadertune run train.py"
        ) from None
    found = _unwrap(made, name)
    if not isinstance(found.data, DataLoader):
        raise LoadertuneError(
            f"{name} gave a {type(made).__name__}, not one DataLoader. Name a function that returns one of"
            " its loaders, or use: loadertune run --loader N train.py"
        )
    return replace(found, framework=framework.name)


def _build_error(target: Target | PickledObject, named: Any, error: BaseException) -> LoadertuneError:
    if isinstance(error, SystemExit):
        return _exited(f"{target.name} exited while it was being built", error)
    shown = users_traceback(error)
    if isinstance(target, PickledObject):
        return LoadertuneError(f"Calling {target.name} failed. Pass the dataset or loader itself.\n{shown}")
    in_the_call_itself = "  File" not in shown
    if in_the_call_itself and isinstance(error, NameError):
        return LoadertuneError(
            f"{shown}. If that is text, quote it, and quote the whole TARGET for the shell: "
            f"\"{target.where}:{target.name}('text')\""
        )
    if in_the_call_itself and isinstance(error, TypeError) and (form := _call_form(target, named)):
        return LoadertuneError(f"{error}\nPut the arguments in the TARGET:\n  loadertune '{form}'")
    return LoadertuneError(f"Building {target.name} failed:\n{shown}")


def _call_form(target: Target, function: Any) -> str | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    shown = [p for p in named if p.default is p.empty] or named
    arguments = ", ".join("..." if p.kind is p.POSITIONAL_ONLY else f"{p.name}=..." for p in shown)
    return f"{target.where}:{target.name}({arguments})"


def _exited(what: str, error: SystemExit) -> LoadertuneError:
    return Exited(
        f"{what} (status {error.code!r}). If it parses sys.argv or calls exit(), move that code under "
        '`if __name__ == "__main__":`, or tune the script as it is: loadertune run train.py'
    )


def _import(target: Target) -> ModuleType:
    name = _module_of_file(Path(target.where)) if target.is_file else target.where
    _refuse_if_shadowed(name.partition(".")[0])
    sys.argv = [target.where]
    try:
        return importlib.import_module(name)
    except SystemExit as error:
        raise _exited(f"{target.where} exited while it was being imported", error) from None
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if name.startswith(".") or (missing and f"{name}.".startswith(f"{missing}.")):
            raise _no_module(missing or name) from None
        raise LoadertuneError(f"Importing {target.where} failed:\n{users_traceback(error)}") from None


def _module_of_file(path: Path) -> str:
    if not path.is_file():
        near = _near(path.name, [other.name for other in path.parent.glob("*.py")])
        raise LoadertuneError(f"There is no file {path} (looking from {Path.cwd()}).{near}")
    if "." in path.stem:
        raise LoadertuneError(
            f"Workers cannot import {path.name}, because of the dot in its name. Rename it."
        )
    path = path.absolute()
    name, root = _name_and_root(path)
    sys.path.insert(0, str(root))
    if path.parent != root:
        sys.path.append(str(path.parent))  # a script imports its neighbours by their bare names
    return name


def _name_and_root(path: Path) -> tuple[str, Path]:
    """Returns a file's name as a module, and the folder from which it is imported by that name."""
    parts = [] if path.stem == "__init__" else [path.stem]
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts.insert(0, root.name)
        root = root.parent
    return ".".join(parts), root


def _refuse_if_shadowed(top_level: str) -> None:
    theirs, loaded = Path(sys.path[0], f"{top_level}.py"), sys.modules.get(top_level)
    if loaded and theirs.is_file() and Path(getattr(loaded, "__file__", None) or "") != theirs:
        raise LoadertuneError(
            f"{theirs.name} has the name of a module that Python or torch needs. Rename it."
        )


def _no_module(name: str) -> LoadertuneError:
    parent, _, last = name.rpartition(".")
    folders = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    near = _near(last, [module.name for module in pkgutil.iter_modules(folders)])
    return LoadertuneError(
        f"There is no module {name!r} in {Path.cwd()} or on Python's path."
        + (near or " Run from the folder that holds it, or give its path: path/to/file.py:name")
    )


def _near(word: str, choices: list[str]) -> str:
    lowered = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), lowered, n=1, cutoff=0.7)
    return f" Did you mean {lowered[matches[0]]!r}?" if matches else ""


def _offer(module: object) -> str:
    own = [
        name
        for name, value in getattr(module, "__dict__", {}).items()
        if not name.startswith("_") and getattr(value, "__module__", "") == getattr(module, "__name__", None)
    ]
    return f" It defines {', '.join(own[:8])}." if own else ""
