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
_MOST_ITEMS = 20  # A longer list or dict is data, and is not searched for the dataset.
_FLOWS = (ast.Assign, ast.AnnAssign, ast.Return, ast.Call, ast.For, ast.comprehension)


class Holds(enum.IntEnum):
    """What a variable or an expression may hold. A greater value is closer to the dataset itself."""

    NOTHING = 0
    SEVERAL = 1  # This is a list or a dict that has the dataset among its items.
    THE_DATASET = 2


# A key names a variable. It pairs the function or file that owns the variable with the variable's name.
# Attributes and the results of functions have one of the next two strings in place of an owner.
_Key = tuple[object, str]
_ATTRIBUTE = "attribute"
_RESULT = "result"


class _FileIndex:
    """The variables, classes and value-passing nodes of one source file.

    They are the same for any dataset.
    """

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

    def _owner_of(self, name: str, functions: tuple[FunctionNode, ...]) -> object:
        """Return the innermost function that has this local variable, or the file if it is a global."""
        for function in functions:
            if name in local_names(function):
                return function
        return self._file

    def _note(self, node: ast.AST, functions: tuple[FunctionNode, ...]) -> None:
        """Add one syntax node to the index. `functions` are those around it, innermost first."""
        if isinstance(node, ast.Name):
            self.keys[node] = self._owner_of(node.id, functions), node.id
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
    """Says which expressions in the user's source may stand for one dataset."""

    def __init__(
        self,
        is_the_dataset: Callable[[Any], bool],
        classes: set[type],
        modules: Mapping[str, Mapping[str, Any]],
        definitions: Mapping[str, list[Definition]],
        frames: Iterable[FrameType],
    ) -> None:
        """Analyse the user's `modules`, starting from the values in their globals and in `frames`.

        `is_the_dataset` judges a live object. `classes` are those of the dataset and of the datasets inside
        it.
        """
        self._is_the_dataset = is_the_dataset
        self._class_names = {kind.__name__ for kind in classes}
        self._definitions = definitions
        self._holds: dict[_Key, Holds] = {(_ATTRIBUTE, "dataset"): Holds.THE_DATASET}
        # This has the variables whose present value is known to be a dataset, even if it is another one.
        self._live: dict[_Key, Holds] = {}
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
        """Record a class's `__init__`. In the methods of the dataset's own classes, `self` is the dataset."""
        for method in kind.body:
            if not isinstance(method, ast.FunctionDef):
                continue
            if method.name == "__init__":
                self._initializers.setdefault(kind.name, []).append(method)
            if kind.name in self._class_names:
                self._holds[method, "self"] = Holds.THE_DATASET

    def _note_live_values(self, owner: object, variables: Mapping[str, Any]) -> None:
        """Record which of these variables, and which of their attributes, hold the dataset right now.

        `owner` is the function, or for globals the file, that the variables belong to.
        """
        for name, value in list(variables.items()):
            holds = self._held_by(value)
            if holds or issubclass(type(value), Dataset):
                self._live[owner, name] = holds
            elif name == "self" or not (callable(value) or issubclass(type(value), ModuleType)):
                for attribute, part in objects.attributes_of(value):
                    self._learn((_ATTRIBUTE, str(attribute)), self._held_by(part))

    def _held_by(self, value: Any) -> Holds:
        """Return whether a live value is the dataset, a short container that includes it, or neither."""
        if self._is_the_dataset(value):
            return Holds.THE_DATASET
        is_short = 0 < objects.stored_length(value) <= _MOST_ITEMS
        if is_short:
            items = list(objects.stored_values(value))
            if any(self._is_the_dataset(item) for item in items):
                return Holds.SEVERAL
        return Holds.NOTHING

    def _spread(self) -> None:
        """Follow the dataset through assignments, returns, loops and calls, until nothing is added."""
        while True:
            before = dict(self._holds)
            for node in self._flows:
                self._pass_on(node)
            if self._holds == before:
                return

    def _pass_on(self, node: ast.AST) -> None:
        """Record where one assignment, `return`, loop or call may pass the dataset to."""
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
                    is_unpacked = isinstance(target, ast.Tuple)
                    item_holds = Holds.SEVERAL if is_unpacked else Holds.THE_DATASET
                    self._assign(target, item_holds)
            case ast.Call() if self.is_passed_to(node):
                for function in self.functions_called_by(node):
                    for parameter, argument in _arguments_by_name(node, function):
                        self._learn((function, parameter), self.of(argument))

    def _assign(self, target: ast.expr, holds: Holds) -> None:
        """Record that the target of an assignment gets a value which may hold the dataset as `holds` says."""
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
        """Record that a variable, attribute or function's result may hold the dataset, as `holds` says.

        Knowledge only grows: an earlier record that is closer to the dataset itself is kept.
        """
        if holds > self._holds.get(key, Holds.NOTHING):
            self._holds[key] = holds

    def functions_named(self, name: str) -> list[FunctionNode]:
        """Return the user's functions of a name, or the `__init__` of a class of that name."""
        functions = [definition.node for definition in self._definitions.get(name, ())]
        return functions + self._initializers.get(name, [])

    def functions_called_by(self, call: ast.Call) -> list[FunctionNode]:
        """Return the user's functions that a call may run, judging only by the name that it calls."""
        return self.functions_named(name_of(call.func))

    def is_surely_the_dataset(self, node: ast.expr) -> bool:
        """Return True if an expression is a variable whose present value is the dataset."""
        if node not in self._keys:
            return False
        return self._live.get(self._keys[node]) is Holds.THE_DATASET

    def is_passed_to(self, call: ast.Call) -> bool:
        """Return True if any argument of a call may be the dataset, or a container that includes it."""
        return any(self.of(argument) for argument in arguments_of(call))

    def of(self, node: ast.expr) -> Holds:
        """Return whether an expression may be the dataset, may be a container with it, or is neither."""
        match node:
            case ast.Name() if node in self._keys:
                key = self._keys[node]
                if key in self._live:
                    return self._live[key]
                return self._holds.get(key, Holds.NOTHING)
            case ast.Attribute(attr=name):
                return max(self._known(_ATTRIBUTE, name), self._known(_RESULT, name))
            case ast.Subscript(value=container) if self.of(container) is Holds.SEVERAL:
                return Holds.THE_DATASET
            case ast.Call():
                return self._of_a_call(node)
            case ast.IfExp(body=first, orelse=second) | ast.BinOp(left=first, right=second):
                return max(self.of(first), self.of(second))
            case ast.BoolOp(values=values):
                return max(self.of(value) for value in values)
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Dict(values=items):
                if any(self.of(item) for item in items):
                    return Holds.SEVERAL
            case ast.ListComp(elt=item) | ast.DictComp(value=item):
                if self.of(item):
                    return Holds.SEVERAL
        return Holds.NOTHING

    def _of_a_call(self, call: ast.Call) -> Holds:
        """Return whether a call's result may be the dataset or include it, judging by the name called."""
        name = name_of(call.func)
        if name in self._class_names:
            return Holds.THE_DATASET
        is_given_it = self.is_passed_to(call)
        if is_given_it and name == "random_split":
            return Holds.SEVERAL
        if is_given_it and _WRAPS_A_DATASET.fullmatch(name):
            return Holds.THE_DATASET
        if name in ("values", "items") and isinstance(call.func, ast.Attribute):
            return min(self.of(call.func.value), Holds.SEVERAL)
        return self._known(_RESULT, name)

    def _known(self, kind: str, name: str) -> Holds:
        """Return what has been learned about an attribute or a function's result of this name."""
        return self._holds.get((kind, name), Holds.NOTHING)


def arguments_of(call: ast.Call) -> list[ast.expr]:
    """Return the expressions of a call's positional arguments, and then those of its keywords."""
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _arguments_by_name(call: ast.Call, function: FunctionNode) -> Iterator[tuple[str, ast.expr]]:
    """Yield each argument of a call, with the name of the function's parameter that receives it."""
    parameters = [parameter.arg for parameter in function.args.posonlyargs + function.args.args]
    if parameters[:1] in (["self"], ["cls"]):
        del parameters[0]
    yield from zip(parameters, call.args, strict=False)
    for keyword in call.keywords:
        if keyword.arg in parameters_of(function):
            yield keyword.arg, keyword.value
