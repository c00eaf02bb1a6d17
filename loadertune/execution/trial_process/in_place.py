"""Finds, in source code, what is changed in place."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from types import FunctionType, ModuleType

from loadertune.execution.trial_process.sample_state import MUTATORS

_CHANGE_THEIR_ARGUMENT = {"shuffle", "copyto", "put", "readinto"}


def name_of(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def changed_in_place(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            yield node
        case ast.AugAssign(target=ast.Name() as name):
            yield name
        case ast.Call(func=function, args=arguments, keywords=keywords):
            yield from (keyword.value for keyword in keywords if keyword.arg == "out")
            if name_of(function) in _CHANGE_THEIR_ARGUMENT:
                yield from arguments[:1]
            if isinstance(function, ast.Attribute) and (
                function.attr in MUTATORS or function.attr[-1] == "_"
            ):
                yield function.value


def lasting_changes(function: FunctionType, is_a_method: bool) -> Iterator[str]:
    """The attributes and globals that it changes in place, in any branch."""
    code = function.__code__
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, SyntaxError):  # from a notebook, or a lambda inside a longer statement
        return
    outer = {
        name for name in code.co_names if not isinstance(function.__globals__.get(name, ast), ModuleType)
    }
    lasting = outer | set(code.co_varnames[:is_a_method])
    aliases = {
        name_of(node.targets[0]): node.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }
    for node in nodes:
        for target in () if isinstance(node, ast.AugAssign) else changed_in_place(node):
            while isinstance(target, ast.Subscript):
                target = target.value
            root = target = aliases.get(target.id, target) if isinstance(target, ast.Name) else target
            while isinstance(root, ast.Attribute):
                root = root.value
            if isinstance(root, ast.Name) and root.id in lasting:
                yield name_of(target)
