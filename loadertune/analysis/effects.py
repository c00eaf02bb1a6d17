"""Says what a function reads, writes and calls, in any branch, and on which line.

Watching a function run shows only the branches that it took, so the checks also read its code. Reads and
assignments come from its bytecode, which even a function from a notebook or from `exec` has. Calls and
changes in place, such as `self.buffer[:] = 0`, come from its syntax tree. Without source they are estimated
from the bytecode. The functions and comprehensions that are defined inside a function count as part of it.

Everything is judged by name: `Effect("attribute", "size", owner="self")` does not say which object `self` is.
"""

import ast
import dis
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import CodeType, FunctionType, ModuleType
from typing import Literal

from loadertune.analysis import source

Scope = Literal["attribute", "global", "closure", "argument", "import"]

# These methods change the object on which they are called.
_MUTATORS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
    *("sort", "reverse", "rotate", "fill", "fill_", "__setitem__", "__delitem__"),
}
# These functions change their first argument.
_CHANGE_THEIR_ARGUMENT = {"shuffle", "copyto", "put", "readinto"}
# The next two tables give the scope of the name in each bytecode instruction that reads or assigns one.
_READS: dict[str, Scope] = {
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "LOAD_SUPER_ATTR": "attribute",
    "LOAD_GLOBAL": "global",
    "LOAD_NAME": "global",
    "LOAD_DEREF": "closure",
    "IMPORT_NAME": "import",
    "IMPORT_FROM": "import",
}
_ASSIGNMENTS: dict[str, Scope] = {
    "STORE_ATTR": "attribute",
    "DELETE_ATTR": "attribute",
    "STORE_GLOBAL": "global",
    "DELETE_GLOBAL": "global",
    "STORE_DEREF": "closure",
}
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")


@dataclass(frozen=True)
class Effect:
    """One use of an attribute, a variable or a module."""

    scope: Scope
    name: str
    file: str
    line: int
    # For an attribute, this is the code before its dot, such as `self` or `np.random`, or "" if that is
    # unknown. For the `name` in `from module import name`, it is the module.
    owner: str = ""
    key: str | None = None  # This is the string that indexes the value at once, as in `config["size"]`.
    in_place: bool = False  # True for a write that changes the value, and does not assign another.
    level: int = 0  # This is the number of leading dots in a relative import.

    @property
    def variable(self) -> str:
        """The name that the expression begins with, such as `self` in `self.parts[0].size`."""
        if self.scope != "attribute":
            return self.name
        before_any_dot = self.owner.partition(".")[0]
        return before_any_dot.partition("[")[0]


@dataclass(frozen=True)
class Target:
    """An expression in a syntax tree that is assigned to, or whose value is changed in place."""

    node: ast.expr  # Any indexing is left off, so `self.rows[i][0] = 1` gives `self.rows`.
    key: ast.expr | None = None  # The first index, which is `i` in that example.


class Effects:
    """What one function reads, writes and calls. Each list is worked out when it is first needed."""

    def __init__(self, code: CodeType) -> None:
        self._code = code

    @functools.cached_property
    def reads(self) -> list[Effect]:
        """The attributes, globals and closure variables that the function reads, and what it imports."""
        return self._from_bytecode(_READS)

    @functools.cached_property
    def assignments(self) -> list[Effect]:
        """The attributes, globals and closure variables that the function assigns or deletes."""
        return self._from_bytecode(_ASSIGNMENTS)

    @functools.cached_property
    def changes_in_place(self) -> list[Effect]:
        """The attributes, variables and arguments that the function changes in place, as by `append`."""
        if not self._nodes:
            return self._mutator_calls_in_bytecode()
        aliases = _aliases_among(self._nodes)
        changes = []
        for node in self._nodes:
            if isinstance(node, ast.AugAssign):
                continue  # `size += 1` on a variable nearly always makes a new number.
            for target in changed_in_place(node):
                changed = target.node
                if isinstance(changed, ast.Name):
                    changed = aliases.get(changed.id, changed)
                effect = self._effect_on(changed, target.node.lineno)
                if effect:
                    changes.append(replace(effect, in_place=True))
        return changes

    @property
    def writes(self) -> list[Effect]:
        """The function's assignments, followed by its changes in place."""
        return self.assignments + self.changes_in_place

    @functools.cached_property
    def calls(self) -> list[Effect]:
        """The methods and non-local functions that the function calls. Without source, every read counts."""
        if not self._nodes:
            return [read for read in self.reads if read.scope != "import"]
        calls = []
        for node in self._nodes:
            if isinstance(node, ast.Call):
                effect = self._effect_on(node.func, node.lineno)
                if effect:
                    calls.append(effect)
        return calls

    @functools.cached_property
    def assigns_an_item(self) -> bool:
        """True if the function has an assignment like `x[i] = y`. This needs no source."""
        for code in _with_inner_code(self._code):
            if any(step.opname == "STORE_SUBSCR" for step in dis.get_instructions(code)):
                return True
        return False

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """The names of all the attributes, globals and modules that the function reads."""
        return names_in(self.reads, "attribute", "global", "import")

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        """All the nodes of the function's syntax tree. The list is empty if the function has no source."""
        nodes: list[ast.AST] = []
        for definition in source.definitions_of(self._code):
            nodes += ast.walk(definition)
        return nodes

    def _from_bytecode(self, scopes: dict[str, Scope]) -> list[Effect]:
        """Returns the uses of names in the function's bytecode, including that of its inner functions.

        `scopes` maps each opcode to look for to the kind of name that it uses, such as "global".
        """
        effects = []
        for code in _with_inner_code(self._code):
            for effect in _effects_in_bytecode(code, scopes):
                # A variable that only an inner function shares is gone when the outer one returns.
                is_local = effect.scope == "closure" and effect.name not in self._code.co_freevars
                if not is_local:
                    effects.append(effect)
        return effects

    def _mutator_calls_in_bytecode(self) -> list[Effect]:
        """Estimates the changes in place of a function without source, from calls such as `x.append`."""
        changes = []
        for read in self.reads:
            if read.scope != "attribute" or read.name not in _MUTATORS or not read.owner:
                continue
            owner, _, name = read.owner.rpartition(".")
            scope: Scope | None = "attribute"
            if not owner:
                scope = self._scope_of(name)
            if scope:
                changes.append(Effect(scope, name, read.file, read.line, owner, in_place=True))
        return changes

    def _effect_on(self, node: ast.expr, line: int) -> Effect | None:
        """Returns the `Effect` for a use of an attribute, a global, a closure variable or an argument.

        A local variable or a computed value gives None.
        """
        file = self._code.co_filename
        if isinstance(node, ast.Attribute):
            owner = ""
            if _is_stored(node.value):
                owner = ast.unparse(node.value)
            return Effect("attribute", node.attr, file, line, owner)
        if isinstance(node, ast.Name):
            scope = self._scope_of(node.id)
            if scope:
                return Effect(scope, node.id, file, line)
        return None

    def _scope_of(self, variable: str) -> Scope | None:
        """Returns where the function gets this variable from, or None if it is an ordinary local."""
        code = self._code
        if variable in code.co_freevars:
            return "closure"
        argument_count = code.co_argcount + code.co_kwonlyargcount
        if variable in code.co_varnames[:argument_count]:
            return "argument"
        if variable in names_in(self.reads, "global"):
            return "global"
        return None


def effects_of(function: FunctionType | CodeType) -> Effects:
    """Returns what a function reads, writes and calls. The result is cached."""
    code = function if isinstance(function, CodeType) else function.__code__
    return _cached_effects(code, code.co_filename)


@functools.cache
def _cached_effects(code: CodeType, filename: str) -> Effects:
    """Returns the one cached record of what this code reads, writes and calls.

    `filename` is only part of the cache's key, because the same code in two files compares equal.
    """
    return Effects(code)


def names_in(effects: Iterable[Effect], *scopes: Scope) -> frozenset[str]:
    """Returns the names in those reads or writes that have one of these scopes, such as "global"."""
    return frozenset(effect.name for effect in effects if effect.scope in scopes)


def lasting_changes(function: FunctionType, is_a_method: bool) -> list[Effect]:
    """Returns the changes in place that outlive a call: those to a global, or to a method's own object."""
    effects = effects_of(function)
    lasting = set()
    for name in names_in(effects.reads, "global"):
        # A call such as `os.remove(path)` or `np.append(row, 1)` does not change the module.
        if name in function.__globals__ and not isinstance(function.__globals__[name], ModuleType):
            lasting.add(name)
    if is_a_method:
        lasting.update(function.__code__.co_varnames[:1])  # The first argument is `self`.
    return [change for change in effects.changes_in_place if change.variable in lasting]


def written_by(node: ast.AST) -> Iterator[Target]:
    """Yields what one node of a syntax tree assigns, deletes or changes in place."""
    if isinstance(node, ast.Name | ast.Attribute) and not isinstance(node.ctx, ast.Load):
        yield Target(node)
    yield from changed_in_place(node)


def changed_in_place(node: ast.AST) -> Iterator[Target]:
    """Yields what one node of a syntax tree changes in place."""
    match node:
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            yield _without_indexing(node)
        case ast.AugAssign(target=ast.Name() as variable):
            yield Target(variable)
        case ast.Call(func=function, args=arguments, keywords=keywords):
            for keyword in keywords:
                if keyword.arg == "out":
                    yield _without_indexing(keyword.value)
            name = source.name_of(function)
            if arguments and name in _CHANGE_THEIR_ARGUMENT:
                yield _without_indexing(arguments[0])
            # In torch, a method whose name ends in an underscore works in place.
            is_torchs_in_place = name.endswith("_") and not name.endswith("__")
            if isinstance(function, ast.Attribute) and (name in _MUTATORS or is_torchs_in_place):
                yield _without_indexing(function.value)


def attributes_set_by(node: ast.AST) -> Iterator[tuple[ast.expr, str | None]]:
    """Yields the object and the name of each attribute that one node of a syntax tree assigns or deletes.

    Calls of `setattr` and changes to an object's `__dict__` count too. A name that the code computes is None.
    """
    match node:
        case ast.Attribute(value=owner, attr="__dict__", ctx=ast.Store() | ast.Del()):
            yield owner, None
        case ast.Attribute(value=owner, attr=name, ctx=ast.Store() | ast.Del()):
            yield owner, name
        case ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[owner, key, *_]):
            yield owner, _text_of(key)
        case ast.Call(func=ast.Attribute(attr="__setattr__"), args=[owner, key, _]):
            yield owner, _text_of(key)
        case ast.Call(func=ast.Attribute(value=owner, attr="__setattr__"), args=[key, _]):
            yield owner, _text_of(key)
        case ast.Subscript(value=mapping, slice=key, ctx=ast.Store() | ast.Del()):
            for holder in _owners_of(mapping):
                yield holder, _text_of(key)
        case ast.Call(func=ast.Attribute(value=mapping, attr=method)) if method in _MUTATORS:
            for holder in _owners_of(mapping):
                for changed in _keys_changed_by(node, method):
                    yield holder, changed


def _owners_of(mapping: ast.expr) -> Iterator[ast.expr]:
    """Yields `thing` if the expression is `vars(thing)` or `thing.__dict__`, and otherwise nothing."""
    match mapping:
        case ast.Attribute(value=owner, attr="__dict__") | ast.Call(func=ast.Name(id="vars"), args=[owner]):
            yield owner


def _keys_changed_by(call: ast.Call, method: str) -> list[str | None]:
    """Returns the keys that a call of a dict's method changes, with None for any that it computes."""
    if method != "update":
        if not call.args:
            return [None]
        return [_text_of(call.args[0])]
    keys = [keyword.arg for keyword in call.keywords]
    for argument in call.args:
        if isinstance(argument, ast.Dict):
            keys += map(_text_of, argument.keys)
        else:
            keys.append(None)
    return keys


def _text_of(node: ast.expr | None) -> str | None:
    """Returns the value of a string literal, and None for any other node."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return None


def _without_indexing(node: ast.expr) -> Target:
    """Returns the container behind an expression such as `self.rows[i][0]`, with its first index."""
    key = None
    while isinstance(node, ast.Subscript):
        key = node.slice
        node = node.value
    return Target(node, key)


def _is_stored(node: ast.expr) -> bool:
    """Returns True for an expression like `self.parts[0].size`: a variable with only attributes and items."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return isinstance(node, ast.Name)


def _aliases_among(nodes: list[ast.AST]) -> dict[str, ast.expr]:
    """Maps each variable to the expression that was last assigned to it.

    After `buffer = self.scratch`, a change to `buffer` can then be counted as one to `self.scratch`.
    """
    aliases = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            aliases[node.targets[0].id] = node.value
    return aliases


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """Yields a function's code, and that of every function or comprehension defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _instructions_with_lines(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    """Returns a function's instructions, without `EXTENDED_ARG`, and the source line of each."""
    line_starts = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    steps = []
    lines = []
    for step in dis.get_instructions(code):
        line = line_starts.get(step.offset) or line
        if step.opname != "EXTENDED_ARG":
            steps.append(step)
            lines.append(line)
    return steps, lines


def _effects_in_bytecode(code: CodeType, scopes: dict[str, Scope]) -> Iterator[Effect]:
    """Yields the name and line that each instruction uses, for the opcodes in `scopes`.

    Inner functions are left out. An attribute's instruction does not say whose attribute it is. So this keeps
    track of the name of the value on top of the stack, which is the owner.
    """
    steps, lines = _instructions_with_lines(code)
    on_top = ""  # This is the dotted name of the value on top of the stack, if it has one.
    last_owners: dict[str, str] = {}
    last_import = Effect("import", "", code.co_filename, code.co_firstlineno)
    for place, step in enumerate(steps):
        if step.opname in scopes:
            key = _text_key(steps[place + 1 : place + 3])
            effect = Effect(scopes[step.opname], step.argval, code.co_filename, lines[place], key=key)
            if step.opname == "IMPORT_NAME":
                # The number of leading dots is loaded two instructions before the import.
                effect = replace(effect, level=steps[place - 2].argval)
                last_import = effect
            elif step.opname == "IMPORT_FROM":
                effect = replace(effect, owner=last_import.name, level=last_import.level)
            elif step.opname == "STORE_ATTR" and steps[place - 1].opname in ("SWAP", "ROT_TWO"):
                # In `self.count += 1`, the owner was loaded before the attribute was read.
                effect = replace(effect, owner=last_owners.get(step.argval, ""))
            elif effect.scope == "attribute":
                effect = replace(effect, owner=on_top)
            yield effect
        if step.opname == "LOAD_ATTR":
            last_owners[step.argval] = on_top
        on_top = _name_on_top(step, on_top)


def _name_on_top(step: dis.Instruction, before: str) -> str:
    """Returns the dotted name of the value that an instruction leaves on top of the stack, if it has one."""
    if step.opname.startswith(_VARIABLE_LOADS):
        if isinstance(step.argval, tuple):
            return str(step.argval[-1])  # From Python 3.13, one instruction may handle two variables.
        return str(step.argval)
    if step.opname == "LOAD_ATTR" and before:
        return f"{before}.{step.argval}"
    if step.opname == "DUP_TOP" or (step.opname == "COPY" and step.arg == 1):
        return before
    return ""


def _text_key(following: list[dis.Instruction]) -> str | None:
    """Returns "size" if the next two instructions index the value as in `config["size"]`, or else None."""
    if len(following) < 2:
        return None
    key, use = following
    is_indexing = use.opname == "BINARY_SUBSCR" or (use.opname == "BINARY_OP" and use.argrepr == "[]")
    if is_indexing and key.opname == "LOAD_CONST" and isinstance(key.argval, str):
        return key.argval
    return None
