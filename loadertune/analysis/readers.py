"""Finds the line on which the rest of a program reads something that its dataset records as it loads.

A worker fills its own copy of a list or a counter, so a training script that reads it afterwards finds it
empty. The search goes by name through the user's files. It leaves out the sample code itself, and any object
that is known to be another one.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

from loadertune.analysis import source
from loadertune.analysis.effects import changed_in_place
from loadertune.analysis.evaluate import Evaluator, Unknown

_MOST_PROJECT_FOLDERS = 200
_LARGEST_SOURCE_BYTES = 1 << 20
_SOUNDS_LIKE_DATA = re.compile(
    r"dataset|(^|_)(data|ds|set)($|_)|trainset|collat|transform|stream", re.IGNORECASE
)
_NAMES_A_DATASET = re.compile(r"(dataset|trainset|train_set|(^|_)ds)$", re.IGNORECASE)
_NAMES_A_LOADER = re.compile(r"(loader|(^|_)dl)$", re.IGNORECASE)
_SOUNDS_LIKE_OPTIONS = re.compile(r"\b(args|opts?|options|cfg|config|hparams)\b")
# Tensors, arrays, progress bars and time spans have these attributes.
_COMMON_NAMES = {"size", "shape", "data", "index", "values", "n", "total", "seconds", "name", "path"}
# These methods set an object up, or copy, compare or describe it. No result of training depends on them.
_NO_READERS = {
    *("__init__", "__post_init__", "__getstate__", "__setstate__", "__del__"),
    *("__eq__", "__hash__", "__repr__", "__str__"),
}


@dataclass(frozen=True)
class Record:
    """A value that the dataset records as it loads, such as a count, and the names that can reach it."""

    name: str
    classes: frozenset[str]  # If it is an attribute, these name its owner's class and that class's bases.
    # These are the variables that hold it, each with the file in which it has that name.
    variables: frozenset[tuple[str, str]] = frozenset()


@dataclass(frozen=True)
class Program:
    """The files to search for a reader, and what is known about the program that they make up."""

    files: list[str]
    sample_code: tuple[CodeType, ...]
    # True if the files include the training script, so that a method which none of them calls is unused.
    is_whole: bool
    constructors: frozenset[str]  # A value that is passed to one of these goes into the dataset.
    unused_methods: frozenset[str] = frozenset()
    # These are the script's own variables, with their present values.
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Use:
    """One place in the source that reads a variable or an attribute."""

    node: ast.Name | ast.Attribute
    file: str
    enclosing: tuple[ast.AST, ...]  # The outermost node comes first, and its parent last.

    @property
    def function(self) -> ast.FunctionDef | None:
        """The innermost function that contains this use, or None."""
        functions = [node for node in self.enclosing if isinstance(node, ast.FunctionDef)]
        return functions[-1] if functions else None

    @property
    def class_name(self) -> str | None:
        """The name of the innermost class that contains this use, or None."""
        classes = [node.name for node in self.enclosing if isinstance(node, ast.ClassDef)]
        return classes[-1] if classes else None


def first_reader(record: Record, program: Program) -> tuple[str, int] | None:
    """Returns the file and line at which code that does not load samples reads a value, or None.

    `record` names a value that the dataset keeps as it loads, such as a count. With workers, that other code
    would see only the main process's unchanged copy.
    """
    names = {name for _, name in record.variables}
    names.add(record.name)
    for use in _uses_of(names, program):
        if _only_changes_it(use) or _hands_it_to_the_dataset(use, program):
            continue
        if isinstance(use.node, ast.Name):
            if (use.file, use.node.id) in record.variables:
                return use.file, use.node.lineno
        elif use.node.attr == record.name:
            reader = _reader_of_the_attribute(use, record, program)
            if reader is not None:
                return reader.file, reader.node.lineno
    return None


def first_sample_read_in_training(program: Program) -> tuple[str, int] | None:
    """Returns the file and the line of a `dataset[index]` in a loop that also goes over a loader.

    There the training loop loads a sample itself, from the main process's copy of the dataset.
    """
    for file in program.files:
        for loop in source.nodes_of(file):
            if not isinstance(loop, ast.For | ast.While) or not _goes_over_a_loader(loop):
                continue
            for node in ast.walk(loop):
                if isinstance(node, ast.Subscript) and _NAMES_A_DATASET.search(source.name_of(node.value)):
                    return file, node.lineno
    return None


def _goes_over_a_loader(loop: ast.For | ast.While) -> bool:
    """Returns True if a name like `loader` or `train_dl` occurs anywhere in the loop, even as an argument."""
    for node in ast.walk(loop):
        if isinstance(node, ast.expr) and _NAMES_A_LOADER.search(source.name_of(node)):
            return True
    return False


def _reader_of_the_attribute(use: _Use, record: Record, program: Program) -> _Use | None:
    """Returns the place that reads the dataset's attribute `record` through this use of its name, or None.

    For `x.counts`, that is the use itself, unless `x` is another object. For `self.counts` in a method of the
    owner's class, it is a call of that method. If not all of the program is known, or Python itself calls the
    method, it is the use.
    """
    assert isinstance(use.node, ast.Attribute)
    method = use.function
    if ast.unparse(use.node.value) not in ("self", "cls") or method is None:
        parent = use.enclosing[-1]
        is_a_method_call = isinstance(parent, ast.Call) and parent.func is use.node
        if is_a_method_call or _is_of_another_object(use, record, program):
            return None
        return use

    if use.class_name not in record.classes or method.name in _NO_READERS | program.unused_methods:
        return None
    if not program.is_whole or method.name.startswith("__"):
        return use
    for call in _uses_of({method.name}, program):
        if isinstance(call.node, ast.Attribute) and not _is_of_another_object(call, record, program):
            return call
    return None


def _is_of_another_object(use: _Use, record: Record, program: Program) -> bool:
    """Returns True if the `x` in `x.name` is not the part of the dataset that has the attribute `record`.

    The script's present variables decide that where they can, and otherwise it is a guess.
    """
    assert isinstance(use.node, ast.Attribute)
    try:
        owner = _stored_value_of(use.node.value, program.variables)
    except Unknown:
        return not _may_be_the_owner(use, record, program)
    if not record.classes:
        # A global can be an attribute only of its module.
        return (getattr(owner, "__file__", None), record.name) not in record.variables
    kind = owner if isinstance(owner, type) else type(owner)
    return kind.__name__ not in record.classes


def _may_be_the_owner(use: _Use, record: Record, program: Program) -> bool:
    """Guesses whether the `x` in `x.counts` is a part of the dataset, although its value is unknown."""
    assert isinstance(use.node, ast.Attribute)
    owner = ast.unparse(use.node.value)
    if _SOUNDS_LIKE_DATA.search(owner):
        return True
    for node in source.nodes_of(use.file):
        if not isinstance(node, ast.Assign) or not isinstance(node.value, ast.Call):
            continue
        assigns_the_owner = any(ast.unparse(target) == owner for target in node.targets)
        if assigns_the_owner and source.name_of(node.value.func) in program.constructors | record.classes:
            return True
    if _SOUNDS_LIKE_OPTIONS.search(owner):
        return False
    return not _other_classes_have(use.node.attr, record, program)


def _other_classes_have(name: str, record: Record, program: Program) -> bool:
    """Returns True if a common type, or another of the user's classes, has an attribute of this name.

    A use of that name on an unknown object then need not mean the dataset's attribute.
    """
    if name in _COMMON_NAMES:
        return True
    for file in program.files:
        for node in source.nodes_of(file):
            if isinstance(node, ast.ClassDef) and node.name not in record.classes:
                for inner in ast.walk(node):
                    is_stored = isinstance(getattr(inner, "ctx", None), ast.Store)
                    if is_stored and isinstance(inner, ast.expr) and source.name_of(inner) == name:
                        return True
    return False


def _stored_value_of(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """Returns the value of a variable or of its stored attribute, or raises Unknown. No property is run."""
    if isinstance(node, ast.Name):
        return Evaluator(variables).value_of(node)
    if isinstance(node, ast.Attribute):
        owner = _stored_value_of(node.value, variables)
        stored = getattr(owner, "__dict__", {})
        if node.attr in stored:
            return stored[node.attr]
    raise Unknown


def _only_changes_it(use: _Use) -> bool:
    """Returns True if this use only writes to the value, as `data.counts.clear()` or `counts[0] = 0` does."""
    # In `counts.clear()`, the statement is three nodes above `counts`: attribute, call, statement.
    for node in use.enclosing[-3:]:
        changing = node.value if isinstance(node, ast.Expr) else node
        # A call counts only as a statement of its own, since `x = counts.pop()` reads the value too.
        is_a_statement = isinstance(node, ast.Expr) or not isinstance(node, ast.Call)
        if is_a_statement and any(target.node is use.node for target in changed_in_place(changing)):
            return True
    return False


def _hands_it_to_the_dataset(use: _Use, program: Program) -> bool:
    """Returns True if this use passes the value to a constructor of the dataset or of one of its parts."""
    # A positional argument's parent is the call. A keyword argument has one more node in between.
    for node in use.enclosing[-2:]:
        if isinstance(node, ast.Call) and source.name_of(node.func) in program.constructors:
            return True
    return False


def _uses_of(names: set[str], program: Program) -> Iterator[_Use]:
    """Yields each place that reads one of these names, outside the functions that load samples."""
    sample_definitions: set[ast.AST] = set()
    for code in program.sample_code:
        sample_definitions.update(source.definitions_of(code))

    for file in program.files:
        waiting: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(source.tree_of(file), ())]
        for node, enclosing in waiting:  # The list grows as the tree is walked.
            if node in sample_definitions:
                continue
            is_loaded = isinstance(getattr(node, "ctx", None), ast.Load)
            if isinstance(node, ast.Name | ast.Attribute) and is_loaded and source.name_of(node) in names:
                yield _Use(node, file, enclosing)
            inside = (*enclosing, node)
            waiting += [(child, inside) for child in ast.iter_child_nodes(node)]


def imported_files() -> list[str]:
    """Returns the files of the user's own modules that this process has imported."""
    files = set()
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and not source.is_library(file):
            files.add(file)
    return sorted(files)


def project_files_using(module: str, name: str) -> list[str]:
    """Returns the Python files in and below the current folder that import a module and mention a name.

    The nearest folders are searched first, and only so many, since a project may hold a large dataset too.
    """
    files = []
    folders = [Path.cwd()]
    for folder in folders:  # The list grows as folders are found.
        try:
            entries = list(os.scandir(folder))
        except OSError:
            continue
        for entry in entries:
            if entry.name.endswith(".py") and _holds_all(Path(entry.path), {module, name}):
                files.append(entry.path)
            elif len(folders) < _MOST_PROJECT_FOLDERS and _may_hold_source(entry):
                folders.append(Path(entry.path))
    using = []
    for file in files:
        if not source.is_library(file) and _imports(file, module):
            using.append(file)
    return sorted(using)


def _imports(file: str, module: str) -> bool:
    """Returns True if an import in the file has `module` as one part of a dotted name."""
    for node in source.nodes_of(file):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted_names = [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom) and node.module:
                dotted_names.append(node.module)
            if any(module in dotted.split(".") for dotted in dotted_names):
                return True
    return False


def _may_hold_source(entry: os.DirEntry[str]) -> bool:
    """Returns True for a folder that is named like a package, and is no link or virtual environment."""
    if not entry.name.isidentifier() or not entry.is_dir(follow_symlinks=False):
        return False
    return not os.path.exists(os.path.join(entry.path, "pyvenv.cfg"))


def _holds_all(path: Path, words: set[str]) -> bool:
    """Returns True if the file contains every one of these words. Only its first megabyte is read."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_SOURCE_BYTES)
    except OSError:
        return False
    return all(word.encode() in content for word in words)
