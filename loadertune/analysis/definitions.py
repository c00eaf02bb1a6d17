"""Hashes some classes and functions, and all that they use, one definition at a time and from source alone.

A result records these hashes for the code that read its samples. `exec` and `apply` can then tell an edit to
that code from an edit to the model beside it. digest.py does a like job for a study, whose timings depend on
more: it needs the live objects, and it counts every constant and each library's version.

Here, what a command line could set as well does not count. A function's body is hashed exactly. But in a
constructor, a default or a constant's statement, numbers and texts are left out, since a data path, a seed or
a learning rate is written there. The hashes are the same on every Python.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator

from loadertune.analysis import source
from loadertune.analysis.program import Function, Global, Import, Program

_DIGITS = 8
_CONSTRUCTORS = ("__init__", "__post_init__")
_INNER = "."  # This begins the recorded name of a definition that is not at its file's top level.
_ANNOTATIONS = ("annotation", "returns", "type_comment", "type_params")

Definable = source.FunctionNode | ast.ClassDef


class Definitions:
    """Collects definitions with `add`, and keeps in `found` the file, the name and the hash of each."""

    def __init__(self, program: Program) -> None:
        self.found: set[tuple[str, str, str]] = set()
        self._program = program
        self._seen: set[Global | ast.AST] = set()

    def add(self, definition: Definable) -> None:
        """Adds a class or a function that lies anywhere in one of the program's files."""
        file = self._program.file_of(definition)
        scope = self._program.scopes_around(definition)[0]
        if isinstance(scope, ast.Module) and not isinstance(definition, ast.Lambda):
            self._add_global(Global(file, definition.name))
            return
        if definition in self._seen:
            return
        self._seen.add(definition)
        self.found.add((file, _INNER + _name_of(definition), hash_of(words_of(definition))))
        self._add_what_it_uses(definition)
        if isinstance(scope, ast.ClassDef):
            # The rest of a method's class may well be the model, so only the methods that it names count.
            used = {node.attr for node in ast.walk(definition) if isinstance(node, ast.Attribute)}
            for sibling in scope.body:
                if isinstance(sibling, Function) and sibling.name in used:
                    self.add(sibling)

    def _add_global(self, variable: Global) -> None:
        if variable in self._seen:
            return
        self._seen.add(variable)
        statements = self._program.bindings_of(variable)
        if statements:
            self.found.add((variable.file, variable.name, _hash_of_global(variable.name, statements)))
        for statement in statements:
            if isinstance(statement, Import):
                imported = self._program.imported_as(variable.name, statement)
                if imported and imported.name:
                    self._add_global(imported)
            else:
                self._add_what_it_uses(statement)

    def _add_what_it_uses(self, definition: ast.AST) -> None:
        for node in _without_annotations(definition):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._add_name(node)

    def _add_name(self, node: ast.Name) -> None:
        program = self._program
        statements = _local_bindings(node, program)
        if statements is None:
            variable = Global(program.file_of(node), node.id)
            self._add_global(variable)
            statements = program.bindings_of(variable)
        for statement in statements:
            if isinstance(statement, Definable):
                self.add(statement)
            elif isinstance(statement, Import):
                self._add_imported(program.imported_as(node.id, statement), node)

    def _add_imported(self, imported: Global | None, node: ast.Name) -> None:
        """Of a module, only the member counts that the attributes after its name lead to."""
        if imported is None:
            return
        for outer in self._program.around(node):
            if imported.name or not isinstance(outer, ast.Attribute):
                break
            imported = self._program.member_of(imported, outer.attr)
        if imported.name:
            self._add_global(imported)


def nodes_named(program: Program, file: str, name: str) -> list[ast.AST]:
    """Returns what a file has now under a name that `Definitions` recorded."""
    if not name.startswith(_INNER):
        return list(program.bindings_of(Global(file, name)))
    nodes = program.definitions_in(file)
    return [node for node in nodes if isinstance(node, Definable) and _INNER + _name_of(node) == name]


def is_unchanged(program: Program, file: str, name: str, digest: str) -> bool:
    """Returns True if a file still has a definition that `Definitions` recorded."""
    nodes = nodes_named(program, file, name)
    if name.startswith(_INNER):
        return any(hash_of(words_of(node)) == digest for node in nodes)
    return bool(nodes) and _hash_of_global(name, nodes) == digest


def shown(name: str) -> str:
    """Returns a recorded name as the source has it."""
    return name.removeprefix(_INNER)


def hash_of(words: Iterable[str]) -> str:
    text = " ".join(words)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_DIGITS]


def words_of(node: ast.AST) -> Iterator[str]:
    """Spells out a definition. Whatever is no function's body is spelled loosely."""
    if isinstance(node, ast.ClassDef):
        yield node.name
        for part in (*node.decorator_list, *node.bases, *node.body):
            yield from words_of(part)
    elif isinstance(node, source.FunctionNode):
        yield _name_of(node)
        yield from sorted(source.parameters_of(node))
        for part in (*getattr(node, "decorator_list", ()), node.args):
            yield from loose_words_of(part)
        spell = loose_words_of if _name_of(node) in _CONSTRUCTORS else _exact_words_of
        steps = node.body if isinstance(node.body, list) else [node.body]
        for step in steps:
            yield from spell(step)
    else:
        yield from loose_words_of(node)


def loose_words_of(node: ast.AST) -> list[str]:
    """Spells out code without its numbers and texts. What holds nothing else is left out altogether."""
    if isinstance(node, ast.Constant):
        return [repr(node.value)] if isinstance(node.value, bool | None) else []
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Assign | ast.AnnAssign) and not (node.value and loose_words_of(node.value)):
        return []
    if isinstance(node, Import):
        return [ast.unparse(node)]
    words = []
    for child in _children_of(node):
        words += loose_words_of(child)
    if words and isinstance(node, ast.Attribute):
        words.append(node.attr)
    elif words and isinstance(node, ast.keyword):
        words.append(f"{node.arg}=")
    elif words and isinstance(node, ast.stmt):
        words.append(type(node).__name__)
    return words


def import_of(name: str, statement: Import) -> str:
    """Spells out the part of an import that binds this name."""
    module = statement.module if isinstance(statement, ast.ImportFrom) else ""
    for alias in statement.names:
        if name in (alias.asname, alias.name.partition(".")[0]):
            return f"{module}:{alias.name}"
    return f"{module}:{name}"


def _exact_words_of(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # This is a docstring.
    if isinstance(node, ast.Constant):
        yield ascii(node.value)
        return
    yield f"{type(node).__name__}("
    for field, value in ast.iter_fields(node):
        if isinstance(value, str):
            yield value
        elif isinstance(value, list) and value and field not in _ANNOTATIONS:
            yield f"{field}:{sum(1 for item in value if not _is_a_docstring(item))}"
    for child in _children_of(node):
        yield from _exact_words_of(child)
    yield ")"


def _is_a_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _hash_of_global(name: str, statements: Iterable[ast.AST]) -> str:
    words = []
    for statement in statements:
        if isinstance(statement, Import):
            words.append(import_of(name, statement))
        else:
            words += words_of(statement)
    return hash_of(words)


def _name_of(definition: Definable) -> str:
    return "lambda" if isinstance(definition, ast.Lambda) else definition.name


def _children_of(node: ast.AST) -> Iterator[ast.AST]:
    """Leaves out annotations, which never run."""
    for field, value in ast.iter_fields(node):
        if field in _ANNOTATIONS:
            continue
        children = value if isinstance(value, list) else [value]
        for child in children:
            if isinstance(child, ast.AST):
                yield child


def _without_annotations(node: ast.AST) -> Iterator[ast.AST]:
    waiting = [node]
    while waiting:
        current = waiting.pop()
        yield current
        waiting += _children_of(current)


def _local_bindings(node: ast.Name, program: Program) -> list[ast.stmt] | None:
    """Returns the imports and definitions that bind a name inside a function, or None if it is a global."""
    for outer in program.around(node):
        targets = [generator.target for generator in getattr(outer, "generators", ())]
        if any(getattr(inner, "id", "") == node.id for target in targets for inner in ast.walk(target)):
            return []
        if not isinstance(outer, source.FunctionNode):
            continue
        variables = program.locals_of(outer)
        if node.id in variables:
            return [
                binder
                for binder in variables[node.id]
                if isinstance(binder, Import | Function | ast.ClassDef)
            ]
    return None
