"""Works out which expressions in a script's source may stand for a loader's dataset.

The functions that built the dataset have returned, so the values of their variables are gone. We start from
the variables that hold it now and from the calls of its class, and pass that knowledge on through
assignments, arguments and returned values until nothing more is learned. A variable belongs to its function,
while attributes and functions go by their names alone.
"""

import ast
import enum
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

from torch.utils.data import Dataset

from loadertune.analysis import objects
from loadertune.analysis.source import FunctionNode, definitions_of, name_of, parameters_of, tree_of
from loadertune.trial.changes.blocks import Definition, local_names

_WRAPS_A_DATASET = re.compile(r"\w*(Dataset|Subset|Wrapper)\w*")
_MOST_ITEMS = 20
_FLOWS = (ast.Assign, ast.AnnAssign, ast.Return, ast.Call, ast.For, ast.comprehension)


class Holds(enum.IntEnum):
    NOTHING = 0
    SEVERAL = 1  # This is a list or a dict that has the dataset among its items.
    THE_DATASET = 2


_Key = tuple[object, str]  # This is a name, after the function or the file to which it belongs.
_ATTRIBUTE = "attribute"
_RESULT = "result"


class _FileIndex:
    """What is the same in one file for every dataset."""

    def __init__(self, file: str) -> None:
        self._file = file
        self.keys: dict[ast.AST, _Key] = {}  # These are for each variable and each `return`.
        self.flows: list[ast.AST] = []  # These nodes may pass a value on.
        self.classes: list[ast.ClassDef] = []
        # Each node waits with the functions around it, innermost first.
        waiting: list[tuple[ast.AST, tuple[FunctionNode, ...]]] = [(tree_of(file), ())]
        while waiting:
            node, functions = waiting.pop()
            self._note(node, functions)
            if isinstance(node, FunctionNode):
                functions = (node, *functions)
            if not isinstance(node, ast.Name | ast.Constant):
                waiting += [(child, functions) for child in ast.iter_child_nodes(node)]
        self.flows.reverse()  # In the order of the source, a value gets furthest in one round.

    def _note(self, node: ast.AST, functions: tuple[FunctionNode, ...]) -> None:
        if isinstance(node, ast.Name):
            owners = (function for function in functions if node.id in local_names(function))
            self.keys[node] = next(owners, self._file), node.id
        elif isinstance(node, ast.Return) and functions:
            self.keys[node] = _RESULT, getattr(functions[0], "name", "")
        elif isinstance(node, ast.ClassDef):
            self.classes.append(node)
        if isinstance(node, _FLOWS):
            self.flows.append(node)


@functools.cache
def _index_of(file: str) -> _FileIndex:
    return _FileIndex(file)


class Holders:
    """`is_the_dataset` judges a live object. `classes` are those of the dataset and of the ones inside it."""

    def __init__(
        self,
        is_the_dataset: Callable[[Any], bool],
        classes: set[type],
        modules: Mapping[str, Mapping[str, Any]],
        definitions: Mapping[str, list[Definition]],
        frames: Iterable[FrameType],
    ) -> None:
        self._is_the_dataset = is_the_dataset
        self._class_names = {kind.__name__ for kind in classes}
        self._definitions = definitions
        self._holds: dict[_Key, Holds] = {(_ATTRIBUTE, "dataset"): Holds.THE_DATASET}
        self._live: dict[_Key, Holds] = {}  # The variables that hold a dataset now, be it another one.
        self._keys: dict[ast.AST, _Key] = {}
        self._flows: list[ast.AST] = []
        self._initializers: dict[str, list[FunctionNode]] = {}

        for file, variables in modules.items():
            index = _index_of(file)
            self._keys.update(index.keys)
            self._flows += index.flows
            for kind in index.classes:
                self._note_class(kind)
            self._note_live_values(file, variables)
        for frame in frames:
            for function in definitions_of(frame.f_code):
                self._note_live_values(function, frame.f_locals)
        self._spread()

    def _note_class(self, kind: ast.ClassDef) -> None:
        for method in kind.body:
            if not isinstance(method, ast.FunctionDef):
                continue
            if method.name == "__init__":
                self._initializers.setdefault(kind.name, []).append(method)
            if kind.name in self._class_names:
                self._holds[method, "self"] = Holds.THE_DATASET

    def _note_live_values(self, owner: object, variables: Mapping[str, Any]) -> None:
        for name, value in list(variables.items()):
            holds = self._held_by(value)
            if holds or issubclass(type(value), Dataset):
                self._live[owner, name] = holds
            elif name == "self" or not (callable(value) or issubclass(type(value), ModuleType)):
                for attribute, part in objects.attributes_of(value):
                    self._learn((_ATTRIBUTE, str(attribute)), self._held_by(part))

    def _held_by(self, value: Any) -> Holds:
        if self._is_the_dataset(value):
            return Holds.THE_DATASET
        is_short = 0 < objects.stored_length(value) <= _MOST_ITEMS
        if is_short and any(map(self._is_the_dataset, list(objects.stored_values(value)))):
            return Holds.SEVERAL
        return Holds.NOTHING

    def _spread(self) -> None:
        while True:
            before = dict(self._holds)
            for node in self._flows:
                self._pass_on(node)
            if self._holds == before:
                return

    def _pass_on(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, self.of(value))
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self.of(value))
            case ast.Return(value=ast.expr() as value) if node in self._keys:
                self._learn(self._keys[node], self.of(value))
            case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
                if self.of(items) is Holds.SEVERAL:
                    self._assign(
                        target, Holds.SEVERAL if isinstance(target, ast.Tuple) else Holds.THE_DATASET
                    )
            case ast.Call() if any(map(self.of, arguments_of(node))):
                for function in self.functions_called_by(node):
                    for parameter, argument in _arguments_by_name(node, function):
                        self._learn((function, parameter), self.of(argument))

    def _assign(self, target: ast.expr, holds: Holds) -> None:
        if isinstance(target, ast.Name):
            self._learn(self._keys[target], holds)
        elif isinstance(target, ast.Attribute):
            self._learn((_ATTRIBUTE, target.attr), holds)
        elif isinstance(target, ast.Subscript) and holds:
            self._assign(target.value, Holds.SEVERAL)
        elif isinstance(target, ast.Tuple) and holds is Holds.SEVERAL:
            for part in target.elts:
                self._assign(part, Holds.THE_DATASET)

    def _learn(self, key: _Key, holds: Holds) -> None:
        if holds > self._holds.get(key, Holds.NOTHING):
            self._holds[key] = holds

    def functions_named(self, name: str) -> list[FunctionNode]:
        """Returns the user's functions of a name, or the `__init__` of a class of that name."""
        functions = [definition.node for definition in self._definitions.get(name, ())]
        return functions + self._initializers.get(name, [])

    def functions_called_by(self, call: ast.Call) -> list[FunctionNode]:
        return self.functions_named(name_of(call.func))

    def is_surely_the_dataset(self, node: ast.expr) -> bool:
        return node in self._keys and self._live.get(self._keys[node]) is Holds.THE_DATASET

    def of(self, node: ast.expr) -> Holds:
        """Returns the most that an expression may hold."""
        match node:
            case ast.Name() if node in self._keys:
                key = self._keys[node]
                return self._live.get(key, self._holds.get(key, Holds.NOTHING))
            case ast.Attribute(attr=name):
                return max(self._known(_ATTRIBUTE, name), self._known(_RESULT, name))
            case ast.Subscript(value=container) if self.of(container) is Holds.SEVERAL:
                return Holds.THE_DATASET
            case ast.Call():
                return self._of_a_call(node)
            case ast.IfExp(body=first, orelse=second) | ast.BinOp(left=first, right=second):
                return max(self.of(first), self.of(second))
            case ast.BoolOp(values=values):
                return max(map(self.of, values))
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Dict(values=items):
                return Holds.SEVERAL if any(map(self.of, items)) else Holds.NOTHING
            case ast.ListComp(elt=item) | ast.DictComp(value=item):
                return Holds.SEVERAL if self.of(item) else Holds.NOTHING
        return Holds.NOTHING

    def _of_a_call(self, call: ast.Call) -> Holds:
        name = name_of(call.func)
        if name in self._class_names:
            return Holds.THE_DATASET
        is_given_it = any(map(self.of, arguments_of(call)))
        if is_given_it and name == "random_split":
            return Holds.SEVERAL
        if is_given_it and _WRAPS_A_DATASET.fullmatch(name):
            return Holds.THE_DATASET
        if name in ("values", "items") and isinstance(call.func, ast.Attribute):
            return min(self.of(call.func.value), Holds.SEVERAL)
        return self._known(_RESULT, name)

    def _known(self, kind: str, name: str) -> Holds:
        return self._holds.get((kind, name), Holds.NOTHING)


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _arguments_by_name(call: ast.Call, function: FunctionNode) -> Iterator[tuple[str, ast.expr]]:
    parameters = [parameter.arg for parameter in function.args.posonlyargs + function.args.args]
    if parameters[:1] in (["self"], ["cls"]):
        del parameters[0]
    yield from zip(parameters, call.args, strict=False)
    for keyword in call.keywords:
        if keyword.arg in parameters_of(function):
            yield keyword.arg, keyword.value
