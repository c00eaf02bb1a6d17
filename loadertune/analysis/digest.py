"""Hashes the code that some objects depend on, so that a study can notice when it has been edited.

Hashing whole files would not do, since an edit to the model beside a dataset would then discard the study.
So the search starts at the given objects and follows what they use: an object's class and the objects inside
it, a class's bases and members, and a function's globals, closure and imports.

What is hashed is the syntax tree, in which comments and layout do not show. For a constant, it is the
statement that sets it, since a value such as `tempfile.mkdtemp()` differs in every run. Code without source
is hashed by its bytecode, and its constants by their values. A library counts by its name and version.
"""

import ast
import copy
import dis
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import platform
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from loadertune.analysis import source
from loadertune.analysis.effects import effects_of, written_by

_DIGITS = 12
_DEEPEST_VALUE = 8  # A container may hold itself.
_SCALARS = (bool, int, float, complex, str, bytes, type(None), PurePath)
_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)

Globals = dict[str, Any]


class CodeDigest:
    """Collects code with `add` and `add_expression`, and then hashes it with `hexdigest`."""

    def __init__(self, objects_in: Callable[[Any], Iterable[Any]]) -> None:
        """`objects_in` gives an object itself and the objects inside it that matter, at any depth."""
        self._objects_in = objects_in
        self._pieces: set[str] = set()  # They are sorted in the end, so the order of the search is free.
        self._waiting: list[Any] = []
        self._seen: dict[int, Any] = {}  # Holding each object keeps another from getting its id.
        self._seen_globals: set[tuple[int, str]] = set()
        self._unloaded_modules: set[str] = set()
        self._held_modules: list[ModuleType] = []  # The user's modules that an object has as an attribute.
        self._attribute_names: set[str] = set()  # The names of all the attributes that the code reads.

    def add(self, thing: Any) -> None:
        if not isinstance(thing, _SCALARS) and id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            self._waiting.append(thing)

    def add_expression(self, node: ast.AST, variables: Globals) -> None:
        """Adds the globals of one module that an expression or a statement uses."""
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                self._add_global(variables, part.id)
            elif isinstance(part, ast.Attribute):
                self._add_from_module(variables, ast.unparse(part.value), part.attr)

    def hexdigest(self) -> str:
        while self._waiting:
            while self._waiting:
                self._hash(self._waiting.pop())
            for module in self._held_modules:
                self._add_globals_named(module, self._attribute_names)
        text = "\n".join(sorted(self._pieces))
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_DIGITS]

    def _hash(self, thing: Any) -> None:
        if isinstance(thing, type):
            self._hash_class(thing)
        elif isinstance(thing, FunctionType):
            self._hash_function(thing)
        elif isinstance(thing, BuiltinFunctionType):
            self._hash_library(thing.__module__ or "builtins", thing.__name__)
        elif isinstance(thing, ModuleType):
            if not _is_the_users(thing.__name__):
                self._hash_library(thing.__name__)
        elif isinstance(thing, staticmethod | classmethod):
            self.add(thing.__func__)
        elif isinstance(thing, property):
            self.add(thing.fget)
            self.add(thing.fset)
        else:
            self._hash_object(thing)

    def _hash_object(self, thing: Any) -> None:
        for inner in self._objects_in(thing):
            if isinstance(inner, ModuleType) and _is_the_users(inner.__name__):
                self._held_modules.append(inner)
            elif isinstance(inner, type | FunctionType | BuiltinFunctionType | ModuleType):
                self.add(inner)
            elif isinstance(inner, MethodType):
                self.add(inner.__func__)
            elif type(inner).__module__ != "builtins":
                self.add(type(inner))

    def _hash_library(self, module: str, name: str = "") -> None:
        package = module.partition(".")[0]
        self._pieces.add(f"{package} {_version_of(package)} {name}")

    def _hash_class(self, kind: type) -> None:
        if not _is_the_users(kind.__module__):
            self._hash_library(kind.__module__, kind.__qualname__)
            return
        base_names = [base.__qualname__ for base in kind.__bases__]
        self._pieces.add(f"class {kind.__qualname__} {base_names}")
        for base in kind.__bases__:
            self.add(base)

        variables = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        definitions = source.classes_named(kind.__name__, _file_of(variables))
        for definition in definitions:
            for statement in source.statements_in(definition):
                if isinstance(statement, _SIMPLE_STATEMENTS) and not _is_a_docstring(statement):
                    self._hash_statement(kind.__qualname__, statement, variables)

        for name, member in list(vars(kind).items()):
            is_special = name.startswith("__") and name.endswith("__")
            if is_special and not callable(member) and not isinstance(member, classmethod):
                continue  # Python keeps such things as the class's first line here.
            if definitions and isinstance(member, FunctionType) and member.__code__.co_filename[:1] == "<":
                continue  # A dataclass's methods are generated from the statements that were hashed above.
            if not definitions:
                self._hash_value(f"{kind.__qualname__}.{name}", member)
            self.add(member)

    def _hash_function(self, function: FunctionType) -> None:
        code = function.__code__
        variables = function.__globals__
        enclosed = _closure_of(function)
        if not _is_the_users_function(function):
            self._hash_library(str(variables.get("__name__")), code.co_name)
            for value in enclosed.values():
                if isinstance(value, FunctionType):  # A library's decorator may wrap the user's function.
                    self.add(value)
            return

        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        definitions = source.definitions_of(code)
        for definition in definitions:
            self._pieces.add(f"{function.__qualname__} {_without_docstring(definition)}")
            for default in (*definition.args.defaults, *definition.args.kw_defaults):
                if default:
                    self.add_expression(default, variables)
        if not definitions:
            self._pieces.add(f"{function.__qualname__} {_bytecode_of(code)}")
            for name, value in (*enumerate(defaults), *enclosed.items()):
                self._hash_value(f"{function.__qualname__}.{name}", value)
        for value in (*defaults, *enclosed.values()):
            self.add(value)
        self._add_reads(function, enclosed)

    def _add_reads(self, function: FunctionType, enclosed: dict[str, Any]) -> None:
        variables = function.__globals__
        effects = effects_of(function)
        for read in effects.reads:
            if read.scope == "global":
                self._add_global(variables, read.name)
            elif read.scope == "attribute":
                self._attribute_names.add(read.name)
                scope = enclosed if read.variable in enclosed else variables
                self._add_from_module(scope, read.owner, read.name)
            elif read.scope == "import":
                dotted = f"{read.owner}.{read.name}" if read.owner else read.name
                module = _absolute_name(dotted, read.level, variables.get("__package__"))
                self._add_import(module, effects.words)

    def _add_global(self, variables: Globals, name: str) -> None:
        if name not in variables or name.startswith("__") or (id(variables), name) in self._seen_globals:
            return
        self._seen_globals.add((id(variables), name))
        self.add(variables[name])
        file = _file_of(variables)
        if not source.tree_of(file).body:
            self._hash_value(name, variables[name])
        for statement in _statements_by_variable(file).get(name, ()):
            self._hash_statement("", statement, variables)
        for module_name, original_name in _imports_of(name, file, variables.get("__package__")):
            module = sys.modules.get(module_name)
            if module and _is_the_users(module_name):
                self._add_global(vars(module), original_name)

    def _add_from_module(self, variables: Globals, owner: str, name: str) -> None:
        """Adds `resize` in `helpers.images.resize`, if the part before it names one of the user's modules."""
        for step in owner.split("."):
            module = variables.get(step)
            if not isinstance(module, ModuleType) or not _is_the_users(module.__name__):
                return
            variables = vars(module)
        self._add_global(variables, name)

    def _add_globals_named(self, module: ModuleType, names: Iterable[str]) -> None:
        for name in names:
            self._add_global(vars(module), name)

    def _add_import(self, name: str, used_names: Iterable[str]) -> None:
        """Adds a module that a function imports when it runs. Importing it here would change the timings."""
        package = name.partition(".")[0]
        if not package:
            return
        if not _is_the_users(package):
            self._hash_library(package)
        elif name in sys.modules:
            self._add_globals_named(sys.modules[name], used_names)
        elif name not in self._unloaded_modules:
            self._unloaded_modules.add(name)
            self._hash_unloaded_module(name)

    def _hash_unloaded_module(self, name: str) -> None:
        """Hashes the whole file and what it imports, since there are no objects to follow."""
        spec = _find_module(name)
        if spec is None or spec.origin is None:
            return
        self._pieces.add(ast.dump(source.tree_of(spec.origin)))
        nodes = source.nodes_of(spec.origin)
        used_names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_import(alias.name, used_names)
            elif isinstance(node, ast.ImportFrom):
                module = _absolute_name(node.module or "", node.level, spec.parent)
                self._add_import(module, [alias.name for alias in node.names])
                for alias in node.names:
                    self._add_import(f"{module}.{alias.name}", used_names)

    def _hash_statement(self, owner: str, statement: ast.stmt, variables: Globals) -> None:
        self._pieces.add(f"{owner} {ast.dump(statement)}")
        self.add_expression(statement, variables)

    def _hash_value(self, name: str, value: Any) -> None:
        self._pieces.add(f"{name} = {_text_of(value)}")


def _is_the_users(module_name: str) -> bool:
    """Returns False for a module of Python's or of an installed library's. It need not be imported yet."""
    if module_name == "__main__":
        return True  # In a trial process this name also stands for the user's script or notebook.
    package = str(module_name).partition(".")[0]
    if package in sys.builtin_module_names:
        return False
    loaded = getattr(sys.modules.get(package), "__dict__", {})
    places = [loaded["__file__"]] if loaded.get("__file__") else list(loaded.get("__path__", ()))
    if not places:
        spec = _find_module(package)
        if spec:
            places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return not any(source.is_library(place) for place in places)


def _is_the_users_function(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    if file.startswith("<"):  # It has no file, so only its module tells whose it is.
        return _is_the_users(function.__globals__.get("__name__", "__main__"))
    return not source.is_library(file) or function.__globals__.get("__name__") == "__main__"


def _find_module(name: str) -> importlib.machinery.ModuleSpec | None:
    """Finds a module's file without importing the module or the packages above it."""
    spec = None
    folders = None
    for step in name.split("."):
        spec = importlib.machinery.PathFinder.find_spec(step, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    if spec is not None:
        spec.name = name
    return spec


@functools.cache
def _version_of(package: str) -> str:
    if package in sys.stdlib_module_names:
        return platform.python_version()
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    if isinstance(version, str):
        return str(version)
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return ""


def _absolute_name(module: str, level: int, package: str | None) -> str:
    """Returns the full name of the module in an import with `level` leading dots, or nothing."""
    try:
        return importlib.util.resolve_name("." * level + module, package)
    except ImportError:
        return ""


def _file_of(variables: Globals) -> str:
    return str(variables.get("__file__") or "")


@functools.cache
def _statements_by_variable(file: str) -> dict[str, list[ast.stmt]]:
    """Returns the top-level statements that set or change each global, such as `CONFIG["size"] = 224`."""
    statements: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in source.statements_in(source.tree_of(file)):
        if not isinstance(statement, _SIMPLE_STATEMENTS):
            continue
        for node in ast.walk(statement):
            for target in written_by(node):
                variable = ast.unparse(target.node).partition(".")[0].partition("[")[0]
                statements[variable].append(statement)
    return dict(statements)


def _imports_of(name: str, file: str, package: str | None) -> Iterator[tuple[str, str]]:
    """Yields each module that a global may have been imported from, with the name that it has there."""
    for statement in source.statements_in(source.tree_of(file)):
        if isinstance(statement, ast.ImportFrom):
            module = _absolute_name(statement.module or "", statement.level, package)
            for alias in statement.names:
                if alias.name == "*":
                    yield module, name
                elif name == (alias.asname or alias.name):
                    yield module, alias.name


def _closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue  # The variable has not been assigned yet.
    return values


def _is_a_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _without_docstring(definition: source.FunctionNode) -> str:
    if not isinstance(definition, ast.Lambda):
        definition = copy.copy(definition)
        definition.body = [statement for statement in definition.body if not _is_a_docstring(statement)]
    return ast.dump(definition)


def _bytecode_of(code: CodeType) -> str:
    """Returns a function's instructions as text, without line numbers or addresses."""
    steps = []
    for step in dis.get_instructions(code):
        argument = step.argval
        if step.opcode in dis.hasconst and step.arg is not None:
            argument = code.co_consts[step.arg]  # In Python 3.11, `dis` leaves out a call's keywords.
        text = _bytecode_of(argument) if isinstance(argument, CodeType) else _text_of(argument)
        steps.append(f"{step.opname} {text}")
    return "; ".join(steps)


def _text_of(value: Any, depth: int = _DEEPEST_VALUE) -> str:
    """Spells out numbers, texts and containers of those. Anything else gives only its type's name."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if depth == 0 or type(value) not in (dict, list, tuple, set, frozenset):
        return type(value).__name__
    items = value.items() if type(value) is dict else value
    texts = [_text_of(item, depth - 1) for item in items]
    if isinstance(value, set | frozenset):
        texts.sort()  # Each process orders a set in its own way.
    return f"({', '.join(texts)})"
