"""Reads a program that spans several of the user's files, without running or importing any of them.

`apply` runs no user code, yet it must follow a name from one file to the next. So imports are resolved here
by looking for files under some root folders, as Python would. A library's files count as absent.
"""

import ast
import os
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from loadertune.analysis import source
from loadertune.analysis.effects import written_by

Import = ast.Import | ast.ImportFrom
Function = ast.FunctionDef | ast.AsyncFunctionDef
Scope = ast.Module | ast.ClassDef | source.FunctionNode

_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)
# A project's folder may hold its data too. So at most this many folders are searched, and none that has more
# entries than this.
_MOST_FOLDERS = 2000


@dataclass(frozen=True)
class Global:
    """A name at the top level of one of the user's files. An empty name stands for the module itself."""

    file: str
    name: str = ""


class Program:
    """The user's source files under some root folders, parsed on demand, with their imports resolved.

    Each file is read only once, so a later edit to it does not show.
    """

    def __init__(self, roots: Iterable[str]) -> None:
        self._roots = []
        for root in dict.fromkeys(roots):
            with_a_separator = os.path.join(root, "")
            if not source.is_library(with_a_separator):
                self._roots.append(root)
        self._texts: dict[str, str] = {}
        self._trees: dict[str, ast.Module] = {}
        self._files: dict[ast.AST, str] = {}
        self._parents: dict[ast.AST, ast.AST] = {}
        self._bindings: dict[str, dict[str, list[ast.stmt]]] = {}
        self._definitions: dict[str, list[ast.AST]] = {}
        self._locals: dict[Scope, dict[str, list[ast.AST]]] = {}

    def text_of(self, file: str) -> str:
        """Returns a file's source, or "" if the file cannot be read."""
        if file not in self._texts:
            self._texts[file] = _read(file)
        return self._texts[file]

    def tree_of(self, file: str) -> ast.Module:
        """Returns a file's syntax tree. On first use, it parses the file and records each node's parent."""
        file = os.path.abspath(file)
        if file not in self._trees:
            tree = _parse(self.text_of(file))
            self._trees[file] = tree
            self._files[tree] = file
            for parent in ast.walk(tree):
                for child in ast.iter_child_nodes(parent):
                    self._parents[child] = parent
        return self._trees[file]

    def definitions_in(self, file: str) -> list[ast.AST]:
        """Returns a file's classes and functions, at any depth."""
        if file not in self._definitions:
            nodes = ast.walk(self.tree_of(file))
            definition_types = ast.ClassDef | source.FunctionNode
            self._definitions[file] = [node for node in nodes if isinstance(node, definition_types)]
        return self._definitions[file]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yields the nodes that hold this one, innermost first. The last is its module."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def scopes_around(self, node: ast.AST) -> list[Scope]:
        """Returns the functions, classes and module that enclose a node, innermost first."""
        return [outer for outer in self.around(node) if isinstance(outer, Scope)]

    def file_of(self, node: ast.AST) -> str:
        """Returns the path of the file that a node was parsed from."""
        while node in self._parents:
            node = self._parents[node]
        return self._files[node]

    def bindings_of(self, variable: Global) -> list[ast.stmt]:
        """Returns the top-level statements that define, import, assign or change a global."""
        if variable.file not in self._bindings:
            by_name = defaultdict(list)
            for statement in source.statements_in(self.tree_of(variable.file)):
                for name in dict.fromkeys(names_bound_by(statement)):
                    by_name[name].append(statement)
            self._bindings[variable.file] = dict(by_name)
        bindings = self._bindings[variable.file]
        # A name that nothing binds may come from a `from module import *`.
        return bindings.get(variable.name) or bindings.get("*", [])

    def locals_of(self, scope: Scope) -> dict[str, list[ast.AST]]:
        """Returns a scope's own variables, each with the parameters, names and statements that bind it."""
        if scope not in self._locals:
            self._locals[scope] = _variables_of(scope)
        return self._locals[scope]

    def imported_as(self, name: str, statement: Import) -> Global | None:
        """Returns the user's module or global that an import binds to `name`, or None for a library's."""
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                if name == _name_bound_by(alias):
                    # `import a.b as c` binds the module `a.b`, but `import a.b` binds `a`.
                    module = alias.name if alias.asname else name
                    file = self._module_file(module, statement)
                    return Global(file) if file else None
            elif alias.name == "*" or name == _name_bound_by(alias):
                original = name if alias.name == "*" else alias.name
                return self._member_of(statement.module or "", original, statement)
        return None

    def member_of(self, module: Global, name: str) -> Global:
        """Returns the global that `module.name` refers to, which in a package may be a submodule."""
        folder, file_name = os.path.split(module.file)
        if file_name == "__init__.py" and not self.bindings_of(Global(module.file, name)):
            inner = _module_in(folder, [name])
            if inner:
                return Global(inner)
        return Global(module.file, name)

    def with_their_imports(self, files: Iterable[str]) -> list[str]:
        """Returns these files, and all the user's files that they import, even indirectly or lazily."""
        found = [os.path.abspath(file) for file in files]
        for file in found:  # The list grows as imports are found.
            for node in ast.walk(self.tree_of(file)):
                if isinstance(node, Import):
                    found += [other for other in self._files_imported_by(node) if other not in found]
        return found

    def files_that_mention(self, word: str, folder: str) -> Iterator[str]:
        """Yields the Python files under a folder that contain this word. Virtual environments are skipped."""
        folders = [folder]
        for current in folders:  # The list grows as folders are found.
            for path in _entries_of(current):
                if path.endswith(".py") and word in self.text_of(path):
                    yield path
                elif len(folders) < _MOST_FOLDERS and _may_hold_code(path):
                    folders.append(path)

    def _files_imported_by(self, statement: Import) -> set[str]:
        """Returns the user's files that one import statement refers to."""
        files = set()
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                files.add(self._module_file(alias.name, statement))
                continue
            member = self._member_of(statement.module or "", alias.name, statement)
            if member:
                files.add(member.file)
        return files - {""}

    def _member_of(self, module: str, name: str, statement: ast.ImportFrom) -> Global | None:
        """Returns what `from module import name` refers to, or None if the module is not the user's."""
        file = self._module_file(module, statement)
        if not file:
            return None
        return self.member_of(Global(file), name)

    def _module_file(self, module: str, statement: Import) -> str:
        """Returns the user's file for a module that this import statement names, or "" if there is none."""
        folder = os.path.dirname(self.file_of(statement))
        steps = module.split(".") if module else []
        level = statement.level if isinstance(statement, ast.ImportFrom) else 0
        if level:
            for _ in range(level - 1):
                folder = os.path.dirname(folder)
            return _module_in(folder, steps)
        for root in self._roots:
            file = _module_in(root, steps)
            if file:
                return file
        return ""


def names_bound_by(statement: ast.stmt) -> Iterator[str]:
    """Yields the variables that a statement binds or changes, such as `CONFIG` in `CONFIG["size"] = 8`."""
    if isinstance(statement, Function | ast.ClassDef):
        yield statement.name
    elif isinstance(statement, Import):
        yield from map(_name_bound_by, statement.names)
    elif isinstance(statement, _SIMPLE_STATEMENTS):
        for node in _outside_comprehensions(statement):
            for target in written_by(node):
                yield root_name_of(target.node)


def root_name_of(node: ast.expr) -> str:
    """Returns the variable that an expression begins with, such as `data` in `data.parts[0].size`, or ""."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def nodes_in(scope: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes of a scope, without entering the functions and classes that it defines."""
    waiting = list(ast.iter_child_nodes(scope))
    for node in waiting:
        yield node
        if not isinstance(node, Scope):
            waiting += ast.iter_child_nodes(node)


def _variables_of(scope: Scope) -> dict[str, list[ast.AST]]:
    """Returns a scope's own variables, each with the nodes that bind it.

    The variables of comprehensions are left out, and so are those declared `global` or `nonlocal`.
    """
    variables: dict[str, list[ast.AST]] = defaultdict(list)
    not_its_own: set[ast.AST] = set()
    declared = []
    for node in nodes_in(scope):
        if isinstance(node, ast.comprehension):
            not_its_own.update(ast.walk(node.target))
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared += node.names
        elif isinstance(node, ast.arg):
            variables[node.arg].append(node)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node not in not_its_own:
            variables[node.id].append(node)
        elif isinstance(node, Import | Function | ast.ClassDef):
            for name in dict.fromkeys(names_bound_by(node)):
                variables[name].append(node)
    return {name: binders for name, binders in variables.items() if name not in declared}


def _outside_comprehensions(node: ast.AST) -> Iterator[ast.AST]:
    """Yields a node and the nodes inside it, except the `for` and `if` clauses of comprehensions."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.comprehension):
            yield from _outside_comprehensions(child)


def _name_bound_by(alias: ast.alias) -> str:
    """Returns the variable that one import binds: `c` for `import a.b as c`, and `a` for `import a.b`."""
    return alias.asname or alias.name.partition(".")[0]


def _module_in(folder: str, steps: list[str]) -> str:
    """Returns the file of the module with the dotted name `steps` under `folder`, or "" if there is none.

    A package without an `__init__.py` gets that file's path all the same, and so counts as an empty file.
    """
    path = os.path.abspath(os.path.join(folder, *steps))
    package = os.path.join(path, "__init__.py")
    if os.path.isfile(package):
        return package
    if steps and os.path.isfile(f"{path}.py"):
        return f"{path}.py"
    return package if os.path.isdir(path) else ""


def _entries_of(folder: str) -> list[str]:
    """Returns the sorted paths in a folder, or [] if it is unreadable or so large that it must hold data."""
    paths = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                paths.append(entry.path)
                if len(paths) > _MOST_FOLDERS:
                    return []
    except OSError:
        return []
    return sorted(paths)


def _may_hold_code(path: str) -> bool:
    """Returns True for a folder that is named like a package, and is no link or virtual environment."""
    name = os.path.basename(path)
    is_named_like_a_package = name.replace("-", "_").isidentifier()
    if not is_named_like_a_package or os.path.islink(path) or not os.path.isdir(path):
        return False
    marks_of_environments = ("pyvenv.cfg", "conda-meta")
    return not any(os.path.exists(os.path.join(path, mark)) for mark in marks_of_environments)


def _read(file: str) -> str:
    """Returns a Python file's text in its declared encoding, or "" if the file cannot be read."""
    if not os.path.isfile(file):
        return ""
    try:
        with tokenize.open(file) as opened:
            return opened.read()
    except (OSError, SyntaxError, ValueError):
        return ""


def _parse(text: str) -> ast.Module:
    """Returns the syntax tree of some source, or an empty module if the source does not parse."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns about the file when it compiles it.
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module(body=[], type_ignores=[])
