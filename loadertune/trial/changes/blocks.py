"""Represents the pieces of source code that the search for changes reads, and finds the user's functions."""

import ast
import functools
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from loadertune.analysis import source
from loadertune.trial.changes.guesses import Guess, Scope

Place = tuple[str, int]  # This is a file and a line.


@dataclass(frozen=True)
class Block:
    """The body of a loop or of a function, with what is known of its variables and of how it is reached."""

    file: str
    code: tuple[ast.AST, ...]
    variables: Mapping[str, Any]  # Only those whose values are known.
    arguments: Mapping[str, Guess] = field(default_factory=dict)
    within_epochs: bool = False  # True if it runs between the batches of an epoch.
    is_top_level: bool = False  # True if the variables that it assigns are globals.
    cells: frozenset[str] = frozenset()  # It shares these variables with other functions.
    # Inside the dataset's own methods, this is the line that called the first of them.
    entered_at: Place | None = None
    is_certain: bool = True  # False for a method of the dataset that only has the name of a called one.
    library_depth: int = 0  # This many of a library's functions lie on the way to it, itself included.

    @property
    def nodes(self) -> list[ast.AST]:
        """All the syntax nodes in the block, at any depth."""
        return self.scope.nodes

    @functools.cached_property
    def scope(self) -> Scope:
        """The `Scope` that guesses which objects the block's expressions stand for."""
        return Scope(self.code, self.variables, self.arguments)


@dataclass(frozen=True)
class Definition:
    """A function's source, and the values of the variables outside it."""

    file: str
    node: source.FunctionNode
    outer_variables: Mapping[str, Any]

    def block(self, arguments: Mapping[str, Guess]) -> Block:
        """Returns the function's body, ready to be searched. `arguments` says what its parameters may be."""
        own_names = local_names(self.node)
        variables = {name: value for name, value in self.outer_variables.items() if name not in own_names}
        body = [self.node.body] if isinstance(self.node, ast.Lambda) else self.node.body
        return Block(self.file, tuple(body), variables, arguments)

    @property
    def positional_parameters(self) -> list[str]:
        """The names of the parameters that can be given by position, in their order."""
        return [parameter.arg for parameter in self.node.args.posonlyargs + self.node.args.args]


def definitions_of(function: FunctionType) -> list[Definition]:
    """Returns a live function's source, with the present values of its globals and its closure.

    The list is empty for a function without source.
    """
    variables = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:
            variables.pop(name, None)  # Nothing has been assigned to it yet.
    file = function.__code__.co_filename
    return [Definition(file, node, variables) for node in source.definitions_of(function.__code__)]


def users_modules() -> dict[str, dict[str, Any]]:
    """Returns the globals of each of the user's modules that has been imported, by its file."""
    modules = {}
    for module in list(sys.modules.values()):
        variables = getattr(module, "__dict__", {})
        file = variables.get("__file__")
        if isinstance(file, str) and file.endswith(".py") and not source.is_library(file):
            modules[file] = variables
    return modules


def users_definitions(modules: Mapping[str, Mapping[str, Any]]) -> dict[str, list[Definition]]:
    """Returns the functions and methods in these modules, by their names."""
    definitions = defaultdict(list)
    for file, variables in sorted(modules.items()):
        for node in source.nodes_of(file):
            if isinstance(node, ast.FunctionDef):
                definitions[node.name].append(Definition(file, node, variables))
    return dict(definitions)


@functools.cache
def local_names(function: source.FunctionNode) -> set[str]:
    """Returns the names of a function's parameters, and of the variables that it assigns locally."""
    names = source.parameters_of(function)
    outer_names = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            outer_names.update(node.names)
    return names - outer_names
