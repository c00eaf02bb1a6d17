"""Finds the variables outside a dataset that its code uses, since every worker has a copy of those too.

State need not be an attribute of the dataset. It may be a global, an attribute of one of the user's modules
or classes, a variable of a closure, or a default argument that is never made anew.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any

from loadertune.analysis.effects import effects_of, names_in
from loadertune.analysis.source import is_library


@dataclass(frozen=True)
class Variable:
    """A variable outside the dataset, such as a global or a closure's, which can be read and assigned."""

    label: str  # This is how a message names it, such as `SIZES` or `config.size`.
    name: str
    # This is a module's or a function's dict of variables, a closure's cell, or a class.
    holder: Any = field(compare=False)

    @property
    def identity(self) -> tuple[int, str]:
        """A key that is equal for two `Variable` objects that stand for the same variable."""
        return id(self.holder), self.name

    def value(self) -> Any:
        """Returns the variable's present value, or None if it has not been assigned yet."""
        if isinstance(self.holder, CellType):
            try:
                return self.holder.cell_contents
            except ValueError:
                return None
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.name)
        return self.holder.get(self.name)

    def assign(self, value: Any) -> None:
        """Gives the variable a new value, in the module, class or closure that holds it."""
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, type):
            setattr(self.holder, self.name, value)
        else:
            self.holder[self.name] = value


def variables_of_function(function: FunctionType) -> Iterator[Variable]:
    """Yields the state that outlives a function's calls: its globals, closure and default arguments."""
    effects = effects_of(function)
    used = effects.reads + effects.assignments
    assigned_globals = names_in(effects.assignments, "global")
    for name in sorted(names_in(used, "global")):
        if name in function.__globals__ or name in assigned_globals:
            yield Variable(name, name, function.__globals__)

    for effect in used:
        if effect.scope == "attribute":
            module = _users_module(effect.owner, function)
            if module is not None:
                yield Variable(f"{effect.owner}.{effect.name}", effect.name, vars(module))

    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        if name != "__class__":
            yield Variable(name, name, cell)

    for name, default in _defaults_of(function).items():
        if not isinstance(default, str | bytes | int | float | None):
            yield Variable(name, name, {name: default})


def variables_of_class(kind: type) -> Iterator[Variable]:
    """Yields the variables in the bodies of a class and its bases, but not their methods or a library's."""
    for base in kind.__mro__:
        if not is_the_users_class(base):
            continue
        for name, member in vars(base).items():
            is_special = name.startswith("__") or name == "_abc_impl"
            is_a_method = hasattr(type(member), "__get__")
            if not is_special and not is_a_method:
                yield Variable(f"{base.__name__}.{name}", name, base)


def is_the_users_class(kind: type) -> bool:
    """Returns True for a class from the user's script or modules, and False for a library's."""
    if kind.__module__ in ("__main__", "__mp_main__"):
        return True
    return _is_the_users_module(inspect.getmodule(kind))


def _is_the_users_module(module: Any) -> bool:
    """Returns True for a module whose file is the user's own, and not an installed library's."""
    if not isinstance(module, ModuleType):
        return False
    file = vars(module).get("__file__")
    return isinstance(file, str) and not is_library(file)


def _users_module(dotted_name: str, function: FunctionType) -> ModuleType | None:
    """Returns the module that a name such as `project.config` stands for, if it is one of the user's."""
    variables = function.__globals__
    module = None
    for step in dotted_name.split("."):
        module = variables.get(step)
        if not isinstance(module, ModuleType):
            return None
        variables = vars(module)
    if not _is_the_users_module(module):
        return None
    return module


def _defaults_of(function: FunctionType) -> dict[str, Any]:
    """Returns the default values of a function's parameters, by name."""
    code = function.__code__
    positional_names = code.co_varnames[: code.co_argcount]
    positional_defaults = function.__defaults__ or ()
    # The defaults belong to the last positional parameters, so the two are paired from the end.
    defaults = dict(zip(reversed(positional_names), reversed(positional_defaults), strict=False))
    return defaults | (function.__kwdefaults__ or {})
