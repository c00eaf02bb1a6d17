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
_DEEPEST_VALUE = 8  # Containers are followed only this deep, since one may hold itself.
_SCALARS = (bool, int, float, complex, str, bytes, type(None), PurePath)
_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)

Globals = dict[str, Any]


class CodeDigest:
    """Collects code with `add` and `add_expression`, and then hashes it with `hexdigest`."""

    def __init__(self, objects_in: Callable[[Any], Iterable[Any]]) -> None:
        """Starts an empty digest.

        `objects_in` is a function that gives an object itself and the relevant objects inside it, at any
        depth.
        """
        self._objects_in = objects_in
        # These texts are what is hashed. They are sorted first, so the order of the search does not matter.
        self._pieces: set[str] = set()
        self._waiting: list[Any] = []
        self._seen: dict[int, Any] = {}  # Holding each object keeps another from getting its id.
        self._seen_globals: set[tuple[int, str]] = set()
        self._unloaded_modules: set[str] = set()
        # These are the user's modules that an object has as an attribute.
        self._held_modules: list[ModuleType] = []
        self._attribute_names: set[str] = set()  # The code reads attributes with these names.

    def add(self, thing: Any) -> None:
        """Queues an object, a class or a function to be hashed, unless it is a scalar or is known already."""
        if not isinstance(thing, _SCALARS) and id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            self._waiting.append(thing)

    def add_expression(self, node: ast.AST, variables: Globals) -> None:
        """Adds to the hash those of a module's globals, `variables`, that this syntax node uses."""
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                self._add_global(variables, part.id)
            elif isinstance(part, ast.Attribute):
                self._add_from_module(variables, ast.unparse(part.value), part.attr)

    def hexdigest(self) -> str:
        """Follows everything that was added to the code that it uses, and returns the hash of all that."""
        while self._waiting:
            while self._waiting:
                self._hash(self._waiting.pop())
            # A module that is held as an attribute counts with those globals that the code may read.
            for module in self._held_modules:
                self._add_globals_named(module, self._attribute_names)
        text = "\n".join(sorted(self._pieces))
        encoded = text.encode(errors="backslashreplace")
        return hashlib.sha256(encoded).hexdigest()[:_DIGITS]

    def _hash(self, thing: Any) -> None:
        """Adds one queued object to the hash, in the way that suits its type, and queues what it uses."""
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
        """Queues the classes, functions and modules found in an instance. Its data does not count."""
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
        """Adds a library's name and version to the hash, with the name of the member that is used."""
        package = module.partition(".")[0]
        self._pieces.add(f"{package} {_version_of(package)} {name}")

    def _hash_class(self, kind: type) -> None:
        """Adds a class's name and class-level statements to the hash, and queues its bases and members.

        A library's class counts only by its name and the library's version.
        """
        if not _is_the_users(kind.__module__):
            self._hash_library(kind.__module__, kind.__qualname__)
            return
        base_names = [base.__qualname__ for base in kind.__bases__]
        self._pieces.add(f"class {kind.__qualname__} {base_names}")
        for base in kind.__bases__:
            self.add(base)

        variables = _globals_of_module(kind.__module__)
        definitions = source.classes_named(kind.__name__, _file_of(variables))
        for definition in definitions:
            for statement in source.statements_in(definition):
                if isinstance(statement, _SIMPLE_STATEMENTS) and not _is_a_docstring(statement):
                    self._hash_statement(kind.__qualname__, statement, variables)

        for name, member in list(vars(kind).items()):
            is_special = name.startswith("__") and name.endswith("__")
            if is_special and not callable(member) and not isinstance(member, classmethod):
                continue  # Python keeps such things as the class's first line here.
            if name.startswith("__annotate"):
                continue  # From Python 3.14, this function evaluates annotations, and holds the whole class.
            is_generated = isinstance(member, FunctionType) and member.__code__.co_filename.startswith("<")
            if definitions and is_generated:
                continue  # A dataclass's methods are generated from the statements that were hashed above.
            if not definitions:
                self._hash_value(f"{kind.__qualname__}.{name}", member)
            self.add(member)

    def _hash_function(self, function: FunctionType) -> None:
        """Adds a function's syntax tree, or else its bytecode, to the hash, and queues what it uses.

        A library's function counts only by its name and the library's version.
        """
        code = function.__code__
        variables = function.__globals__
        enclosed = _closure_of(function)
        if not _is_the_users_function(function):
            self._hash_library(str(variables.get("__name__")), code.co_name)
            for value in enclosed.values():
                if isinstance(value, FunctionType):  # A library's decorator may wrap the user's function.
                    self.add(value)
            return

        positional_defaults = function.__defaults__ or ()
        keyword_defaults = function.__kwdefaults__ or {}
        defaults = [*positional_defaults, *keyword_defaults.values()]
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
        """Adds to the hash the globals, module members and imports that a function reads.

        `enclosed` has the variables of the function's closure.
        """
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
        """Adds a global to the hash: its value, the statements that set it, and its origin if it is imported.

        `variables` are that module's globals.
        """
        if name not in variables or name.startswith("__") or (id(variables), name) in self._seen_globals:
            return
        self._seen_globals.add((id(variables), name))
        self.add(variables[name])
        file = _file_of(variables)
        has_source = bool(source.tree_of(file).body)
        if not has_source:
            self._hash_value(name, variables[name])
        for statement in _statements_by_variable(file).get(name, ()):
            self._hash_statement("", statement, variables)
        for module_name, original_name in _imports_of(name, file, variables.get("__package__")):
            module = sys.modules.get(module_name)
            if module and _is_the_users(module_name):
                self._add_global(vars(module), original_name)

    def _add_from_module(self, variables: Globals, owner: str, name: str) -> None:
        """Adds to the hash the global `name` of the module `owner`, if that is one of the user's modules.

        For `helpers.images.resize`, `owner` is "helpers.images" and `name` is "resize".
        """
        for step in owner.split("."):
            module = variables.get(step)
            if not isinstance(module, ModuleType) or not _is_the_users(module.__name__):
                return
            variables = vars(module)
        self._add_global(variables, name)

    def _add_globals_named(self, module: ModuleType, names: Iterable[str]) -> None:
        """Adds to the hash those of a module's globals that have one of these names."""
        for name in names:
            self._add_global(vars(module), name)

    def _add_import(self, name: str, used_names: Iterable[str]) -> None:
        """Adds to the hash a module that a function imports when it runs.

        A library counts by its version. A module of the user's counts by its globals in `used_names`, or by
        its whole file if it is not imported yet. It is never imported here, since that would change the
        timings.
        """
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
        """Hashes the whole file of a module that is not imported yet, and the modules that it imports.

        Such a module has no objects to follow, so it is unknown which parts of it are used.
        """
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
        """Adds to the hash a statement of a module, or of the class `owner`, and the globals that it uses."""
        self._pieces.add(f"{owner} {ast.dump(statement)}")
        self.add_expression(statement, variables)

    def _hash_value(self, name: str, value: Any) -> None:
        """Adds a name and its present value to the hash, for code that has no source."""
        self._pieces.add(f"{name} = {_text_of(value)}")


def _is_the_users(module_name: str) -> bool:
    """Returns True unless the module is part of Python or of an installed library. It is not imported."""
    if module_name == "__main__":
        return True  # In a trial process this name also stands for the user's script or notebook.
    package = str(module_name).partition(".")[0]
    if package in sys.builtin_module_names:
        return False
    places = _places_of(package)
    return not any(source.is_library(place) for place in places)


def _places_of(package: str) -> list[str]:
    """Returns a top-level module's file, or a namespace package's folders, without importing it."""
    loaded = _globals_of_module(package)
    if loaded.get("__file__"):
        return [loaded["__file__"]]
    folders = list(loaded.get("__path__", ()))
    if folders:
        return folders
    spec = _find_module(package)
    if spec is None:
        return []
    if spec.origin:
        return [spec.origin]
    return list(spec.submodule_search_locations or ())


def _globals_of_module(name: str) -> Globals:
    """Returns the globals of an imported module, or an empty dict if it has not been imported."""
    return getattr(sys.modules.get(name), "__dict__", {})


def _is_the_users_function(function: FunctionType) -> bool:
    """Returns True unless the function belongs to Python or to an installed library."""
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
    """Returns a package's version, which is Python's for the standard library, or "" if it is unknown."""
    if package in sys.stdlib_module_names:
        return platform.python_version()
    version = _globals_of_module(package).get("__version__")
    if isinstance(version, str):
        return str(version)
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return ""


def _absolute_name(module: str, level: int, package: str | None) -> str:
    """Returns the full name of the module in an import with `level` leading dots, or "" if it has none."""
    try:
        return importlib.util.resolve_name("." * level + module, package)
    except ImportError:
        return ""


def _file_of(variables: Globals) -> str:
    """Returns the file of the module that has these globals, or "" if it has none."""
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
                before_any_dot = ast.unparse(target.node).partition(".")[0]
                variable = before_any_dot.partition("[")[0]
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
    """Returns the variables that a function takes from the functions around it, by name."""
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
    """Returns a function's syntax tree as text, leaving out its docstring."""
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
    """Returns a number, a string or a container of those as text that is the same in every process.

    Any other value gives only its type's name.
    """
    if isinstance(value, _SCALARS):
        return repr(value)
    if depth == 0 or type(value) not in (dict, list, tuple, set, frozenset):
        return type(value).__name__
    items = value.items() if type(value) is dict else value
    texts = [_text_of(item, depth - 1) for item in items]
    if isinstance(value, set | frozenset):
        texts.sort()  # Each process orders a set in its own way.
    joined = ", ".join(texts)
    return f"({joined})"
