"""Hashes classes and functions, and all that they use, one definition at a time and from source alone.

A result records these hashes for the code that read its samples. `exec` and `apply` can then tell an edit to
that code from an edit to the model beside it. digest.py does a similar job for a study. A study's timings
depend on more, so that hash needs the live objects, and counts every constant and each library's version.

Here, a value that a command line could just as well set does not count. A function's body is hashed exactly.
But numbers and strings are left out of a constructor, a default and a constant's statement, since a data
path, a seed or a learning rate is written there. The hashes are the same on every version of Python.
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
        """Records the hash of one of the user's classes or functions, and of each definition that it uses."""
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
        """Records the hash of the statements that bind a global, and follows what they use or import."""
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
        """Records the hash of the definition behind each name that this code reads, except in annotations."""
        for node in _without_annotations(definition):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._add_name(node)

    def _add_name(self, node: ast.Name) -> None:
        """Records the hash of the global, inner definition or import that one use of a name refers to."""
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
        """Records the hash of what an imported name refers to, if that is in the user's files.

        If the name is a module, as in `helpers.images.resize`, only the member that the attributes lead to is
        recorded.
        """
        if imported is None:
            return
        for outer in self._program.around(node):
            if imported.name or not isinstance(outer, ast.Attribute):
                break
            imported = self._program.member_of(imported, outer.attr)
        if imported.name:
            self._add_global(imported)


def nodes_named(program: Program, file: str, name: str) -> list[ast.AST]:
    """Returns the syntax nodes that now define `name` in a file.

    `name` is as `Definitions` recorded it, so a leading dot asks for a nested function or class, or a lambda.
    """
    if not name.startswith(_INNER):
        return list(program.bindings_of(Global(file, name)))
    inner_definitions: list[ast.AST] = []
    for node in program.definitions_in(file):
        if isinstance(node, Definable) and _INNER + _name_of(node) == name:
            inner_definitions.append(node)
    return inner_definitions


def is_unchanged(program: Program, file: str, name: str, digest: str) -> bool:
    """Returns True if the file still defines `name` with the hash that `Definitions` recorded.

    This tells whether code that loads samples has been edited since it was tuned.
    """
    nodes = nodes_named(program, file, name)
    if name.startswith(_INNER):
        return any(hash_of(words_of(node)) == digest for node in nodes)
    return bool(nodes) and _hash_of_global(name, nodes) == digest


def shown(name: str) -> str:
    """Returns a name as the source spells it, without the leading dot that marks a nested definition."""
    return name.removeprefix(_INNER)


def hash_of(words: Iterable[str]) -> str:
    """Returns a short hexadecimal hash of a sequence of tokens."""
    text = " ".join(words)
    encoded = text.encode(errors="backslashreplace")
    return hashlib.sha256(encoded).hexdigest()[:_DIGITS]


def words_of(node: ast.AST) -> Iterator[str]:
    """Yields the tokens by which a definition is hashed, to notice later edits to it.

    A function's body is given exactly, unless it is a constructor. Everything else is given without its
    numbers and strings, since those are usually settings, such as a data path or a seed.
    """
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
    """Returns the tokens of some code without its numbers and strings, so that editing those keeps the hash.

    A statement or an argument that holds only numbers and strings is left out altogether.
    """
    if isinstance(node, ast.Constant):
        if isinstance(node.value, bool | None):
            return [repr(node.value)]
        return []
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        assigns_more_than_literals = node.value is not None and bool(loose_words_of(node.value))
        if not assigns_more_than_literals:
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
    """Returns "module:original_name" for the part of an import statement that binds `name`."""
    module = statement.module if isinstance(statement, ast.ImportFrom) else ""
    for alias in statement.names:
        if name in (alias.asname, alias.name.partition(".")[0]):
            return f"{module}:{alias.name}"
    return f"{module}:{name}"


def _exact_words_of(node: ast.AST) -> Iterator[str]:
    """Yields tokens that describe this code exactly, apart from its docstrings and annotations."""
    if _is_a_docstring(node):
        return
    if isinstance(node, ast.Constant):
        yield ascii(node.value)
        return
    yield f"{type(node).__name__}("
    for field, value in ast.iter_fields(node):
        if isinstance(value, str):
            yield value
        elif isinstance(value, list) and value and field not in _ANNOTATIONS:
            items = [item for item in value if not _is_a_docstring(item)]
            yield f"{field}:{len(items)}"
    for child in _children_of(node):
        yield from _exact_words_of(child)
    yield ")"


def _is_a_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _hash_of_global(name: str, statements: Iterable[ast.AST]) -> str:
    """Returns the hash of the statements that bind a global. An import counts only for this one name."""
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
    """Yields a node's direct children, except its annotations, which have no effect when the code runs."""
    for field, value in ast.iter_fields(node):
        if field in _ANNOTATIONS:
            continue
        children = value if isinstance(value, list) else [value]
        for child in children:
            if isinstance(child, ast.AST):
                yield child


def _without_annotations(node: ast.AST) -> Iterator[ast.AST]:
    """Yields a node and all the nodes inside it, except those in annotations."""
    waiting = [node]
    while waiting:
        current = waiting.pop()
        yield current
        waiting += _children_of(current)


def _local_bindings(node: ast.Name, program: Program) -> list[ast.stmt] | None:
    """Returns the imports and definitions that bind a local name, or None if the name is a global.

    The list is empty for a local that is bound in another way, such as by an assignment or a comprehension.
    """
    for outer in program.around(node):
        if node.id in _comprehension_variables_of(outer):
            return []
        if not isinstance(outer, source.FunctionNode):
            continue
        binders = program.locals_of(outer).get(node.id)
        if binders is not None:
            return [binder for binder in binders if isinstance(binder, Import | Function | ast.ClassDef)]
    return None


def _comprehension_variables_of(node: ast.AST) -> set[str]:
    """Returns the loop variables of a comprehension, and an empty set for any other node."""
    names = set()
    for generator in getattr(node, "generators", ()):
        for part in ast.walk(generator.target):
            if isinstance(part, ast.Name):
                names.add(part.id)
    return names
