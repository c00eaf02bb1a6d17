"""Imports and builds what a TARGET names, as `python` would from the current folder.

A TARGET is the command's argument, such as `my_module:MyDataset` or `data.py:make("train")`. `resolve`
imports it, and `build_data` turns the result into a dataset or a DataLoader. Most of this module explains to
the user what went wrong when one of those two steps fails.
"""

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

_MOST_NAMES_OFFERED = 8  # An error message lists this many of a module's names.
_LEAST_SIMILARITY = 0.7  # A name must be this similar, on difflib's scale, to be suggested for a typo.


def resolve(target: Target | PickledObject) -> Any:
    """Imports a TARGET such as `data:make` and returns that object. For `data:make(3)`, it makes the call."""
    if isinstance(target, PickledObject):
        return unpack(target)
    module = _import(target)
    named: Any = module
    for attribute in target.name.split("."):
        if not hasattr(named, attribute):
            raise _no_attribute_error(named, attribute)
        named = getattr(named, attribute)
    if target.expression == target.name:
        return named
    code = compile(target.expression, "<TARGET>", "eval")
    try:
        return eval(code, dict(vars(module)))
    except (Exception, SystemExit) as error:
        raise _build_error(target, named, error) from None


def _no_attribute_error(owner: Any, attribute: str) -> LoadertuneError:
    """Returns the error for a name that a module or a class lacks, with a hint at the names that it has."""
    owner_name = getattr(owner, "__name__", type(owner).__name__)
    public_names = [name for name in dir(owner) if not name.startswith("__")]
    hint = _did_you_mean(attribute, public_names) or _defined_names_hint(owner)
    return LoadertuneError(f"{owner_name} has no {attribute!r}.{hint}")


def imported_module(target: Target) -> ModuleType:
    """Returns the module of a TARGET such as `data:make`, which `resolve` must have imported already."""
    if target.is_file:
        name, _ = _name_and_root(Path(target.where))
        return sys.modules[name]
    return sys.modules[target.where]


def build_data(target: Target | PickledObject, named: Any) -> Unwrapped:
    """Returns the dataset or the loader that `named` is, or that a call of `named` gives.

    `named` is the object that the user named as the target, such as a Dataset class or a factory function.
    """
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
    """Returns True for an object that can be indexed or iterated, or that belongs to a known framework."""
    is_data = hasattr(type(thing), "__getitem__") or hasattr(type(thing), "__iter__")
    return is_data or frameworks.owner_of(thing) is not None


def _unwrap(thing: object, name: str) -> Unwrapped:
    """Returns the dataset or the DataLoader inside an object, which may belong to a framework.

    An object that makes loaders, such as a Lightning data module, is asked for its training loader. `name` is
    what error messages call the object.
    """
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
    """Returns the error to show when the user's class or factory, `named`, has raised. It suggests fixes."""
    if isinstance(error, SystemExit):
        return _exit_error(f"{target.name} exited while it was being built", error)
    traceback_text = users_traceback(error)
    if isinstance(target, PickledObject):
        return LoadertuneError(
            f"Calling {target.name} failed. Pass the dataset or loader itself.\n{traceback_text}"
        )

    # If no line of the user's code ran, the fault is in the TARGET's own text.
    in_the_call_itself = "  File" not in traceback_text
    if in_the_call_itself and isinstance(error, NameError):
        return LoadertuneError(
            f"{traceback_text}. If that is text, quote it, and quote the whole TARGET for the shell: "
            f"\"{target.where}:{target.name}('text')\""
        )
    if in_the_call_itself and isinstance(error, TypeError):
        example = _example_call(target, named)
        if example:
            return LoadertuneError(f"{error}\nPut the arguments in the TARGET:\n  loadertune '{example}'")
    return LoadertuneError(f"Building {target.name} failed:\n{traceback_text}")


def _example_call(target: Target, function: Any) -> str | None:
    """Returns a TARGET such as `data:Images(root=...)`, or None if the function's signature is unknown.

    It shows the required parameters. If none is required, it shows the optional ones.
    """
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    required = []
    optional = []
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        placeholder = f"{parameter.name}=..."
        if parameter.kind is parameter.POSITIONAL_ONLY:
            placeholder = "..."
        if parameter.default is parameter.empty:
            required.append(placeholder)
        else:
            optional.append(placeholder)
    arguments = ", ".join(required or optional)
    return f"{target.where}:{target.name}({arguments})"


def _exit_error(what: str, error: SystemExit) -> LoadertuneError:
    """Returns the error for user code that called `exit()`. `what` begins the message."""
    return Exited(
        f"{what} (status {error.code!r}). If it parses sys.argv or calls exit(), move that code under "
        '`if __name__ == "__main__":`, or tune the script as it is: loadertune run train.py'
    )


def _import(target: Target) -> ModuleType:
    """Imports the module or file of a TARGET such as `data:make`, and explains any failure to the user."""
    name = target.where
    if target.is_file:
        name = _make_importable(Path(target.where))
    top_level_name, _, _ = name.partition(".")
    _refuse_if_shadowed(top_level_name)
    sys.argv = [target.where]  # A module that parses its arguments must not see ours.
    try:
        return importlib.import_module(name)
    except SystemExit as error:
        raise _exit_error(f"{target.where} exited while it was being imported", error) from None
    except Exception as error:
        missing = None
        if isinstance(error, ModuleNotFoundError):
            missing = error.name
        # The missing module may be the TARGET's or a package above it, or else one that the TARGET imports.
        target_is_missing = bool(missing) and f"{name}.".startswith(f"{missing}.")
        is_relative = name.startswith(".")
        if is_relative or target_is_missing:
            raise _no_module_error(missing or name) from None
        raise LoadertuneError(f"Importing {target.where} failed:\n{users_traceback(error)}") from None


def _make_importable(path: Path) -> str:
    """Adds a Python file's folders to `sys.path`, and returns the name by which the file can be imported."""
    if not path.is_file():
        neighbours = [other.name for other in path.parent.glob("*.py")]
        hint = _did_you_mean(path.name, neighbours)
        raise LoadertuneError(f"There is no file {path} (looking from {Path.cwd()}).{hint}")
    if "." in path.stem:
        raise LoadertuneError(
            f"Workers cannot import {path.name}, because of the dot in its name. Rename it."
        )
    path = path.absolute()
    name, root = _name_and_root(path)
    sys.path.insert(0, str(root))
    if path.parent != root:
        sys.path.append(str(path.parent))  # A script imports the files beside it by their bare names.
    return name


def _name_and_root(path: Path) -> tuple[str, Path]:
    """Returns a file's name as a module, and the folder from which it is imported by that name."""
    parts = []
    if path.stem != "__init__":
        parts.append(path.stem)
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts.insert(0, root.name)
        root = root.parent
    return ".".join(parts), root


def _refuse_if_shadowed(top_level: str) -> None:
    """Raises if the user's file has the name of another module, which has been imported already.

    An import of that name would return the other module, and not the user's.
    """
    users_file = Path(sys.path[0], f"{top_level}.py")
    imported = sys.modules.get(top_level)
    if not imported or not users_file.is_file():
        return
    imported_file = Path(getattr(imported, "__file__", None) or "")
    if imported_file != users_file:
        raise LoadertuneError(
            f"{users_file.name} has the name of a module that Python or torch needs. Rename it."
        )


def _no_module_error(name: str) -> LoadertuneError:
    """Returns the error for a module that does not exist. It suggests a similar name, if there is one."""
    package, _, last_name = name.rpartition(".")
    folders = None  # With None, pkgutil searches all of `sys.path`.
    if package:
        folders = getattr(sys.modules.get(package), "__path__", [])
    module_names = [module.name for module in pkgutil.iter_modules(folders)]
    hint = _did_you_mean(last_name, module_names)
    if not hint:
        hint = " Run from the folder that holds it, or give its path: path/to/file.py:name"
    return LoadertuneError(f"There is no module {name!r} in {Path.cwd()} or on Python's path.{hint}")


def _did_you_mean(word: str, choices: list[str]) -> str:
    """Returns a sentence that suggests the choice most like the word, or "" if no choice is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=_LEAST_SIMILARITY)
    if not matches:
        return ""
    closest = by_lower_case[matches[0]]
    return f" Did you mean {closest!r}?"


def _defined_names_hint(module: object) -> str:
    """Returns a sentence that lists the public names that a module defines itself, or "" if it has none."""
    module_name = getattr(module, "__name__", None)
    defined = []
    for name, value in getattr(module, "__dict__", {}).items():
        if not name.startswith("_") and getattr(value, "__module__", "") == module_name:
            defined.append(name)
    if not defined:
        return ""
    listed = ", ".join(defined[:_MOST_NAMES_OFFERED])
    return f" It defines {listed}."
