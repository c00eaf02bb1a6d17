"""Describes the code that makes a live loader's samples, so that a later change to it can be noticed.

`run` saves that description with the answer, and `exec` compares each new loader's with it. It must be the
same in both, so it holds only names, and hashes of source. Attributes that the dataset sets up on first use
are listed separately, since they exist only once the process has read a sample.
"""

import ast
import io
import logging
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, TypeGuard

from torch.utils.data import Dataset

from loadertune.analysis import objects
from loadertune.analysis.definitions import Definable, Definitions
from loadertune.analysis.effects import effects_of, names_in
from loadertune.analysis.program import Program
from loadertune.analysis.source import FunctionNode, is_library
from loadertune.answer.reach.printed_makeup import makeup_of
from loadertune.results import Definition, SampleCode
from loadertune.script.inside import source
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import SampleState, attribute_names_in
from loadertune.trial.inspecting.walking import PLAIN

logger = logging.getLogger(__name__)

# Code in C or in torch.nn.Module reads these attributes, so no search of the sample code finds them.
_ALWAYS_READ = {"", "collate_fn", "__self__", "__wrapped__", "_modules", "func", "args", "keywords"}
_NOT_PARTS = {"Subset", "default_collate", "default_convert"}


class SampleCodeReader:
    """Describes the classes and functions that a dataset and its collate function use to make samples.

    It reads each file once, so an edit that is made while training runs does not show.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._program: Program | None = None

    def read(self, dataset: Any, collate_fn: Any) -> SampleCode | None:
        """Describe the code of a dataset and its collate function. Return None if inspection fails.

        The description has names and hashes of source. It is saved with the answer, so that `loadertune exec`
        can tell whether a loader still runs the code that was checked.
        """
        try:
            return self._read(dataset, collate_fn)
        except Exception:  # A proxy, for one, may raise at any attribute. That must not stop the script.
            logger.debug("The code that makes the samples could not be described.", exc_info=True)
            return None

    def _read(self, dataset: Any, collate_fn: Any) -> SampleCode:
        """Return the names and source hashes of the classes and functions that make this dataset's samples.

        Only objects in attributes that the loading code reads are included. Those in attributes that it also
        assigns, such as a file opened on first use, are listed apart, since they may not exist yet.
        """
        if self._program is None:
            self._program = Program(sys.path)  # By now the script has set its path up.
        state = SampleState(dataset, collate_fn)
        names_read = state.names | _ALWAYS_READ
        for path in state.variables:
            names_read.update(attribute_names_in(path))
        lazy = names_set_by_sample_code(state)
        definitions = Definitions(self._program)
        parts = set()
        lazy_parts = set()
        for path, thing in state.walk():
            names_on_path = attribute_names_in(path)
            if isinstance(thing, PLAIN) or not names_read.issuperset(names_on_path):
                continue
            if names_on_path[-1] == "__self__":
                continue
            for node in _definitions_of(thing, self._program):
                definitions.add(node)
            lazy_on_path = lazy.intersection(names_on_path)
            if not lazy_on_path:
                parts.add(_name_of_part(thing))
            elif objects.container_type(thing) is None:
                lazy_parts.add(min(lazy_on_path))

        found = []
        for file, name, digest in sorted(definitions.found):
            found.append(Definition(source.shortened(file, self.folder), name, digest))
        makeup = tuple(sorted(makeup_of(dataset, collate_fn)))
        return SampleCode(
            makeups=(makeup,),
            parts=tuple(sorted(parts - _NOT_PARTS - {""})),
            lazy_parts=tuple(sorted(lazy_parts)),
            definitions=tuple(found),
        )


def names_set_by_sample_code(state: SampleState) -> set[str]:
    """Return the attributes and variables that are assigned or changed by the code that loads a sample."""
    names: set[str] = set()
    for function in state.users_functions:
        names |= names_in(effects_of(function).writes, "attribute", "global", "closure")
    return names | state.written


def _name_of_part(thing: Any) -> str:
    """Return a name for an object inside a dataset, such as a transform's class, or "" for plain data.

    These names are compared between runs, to notice that the dataset has changed. Plain data is left out,
    since its classes may depend on which files were read.
    """
    if isinstance(thing, type | FunctionType | BuiltinFunctionType | MethodType):
        return str(thing.__name__)
    if isinstance(thing, io.IOBase):
        return "an open file"
    if attributes.generator_kind(thing):
        return "a random generator"
    if callable(thing) or isinstance(thing, Dataset):
        return type(thing).__name__
    return ""


def _definitions_of(thing: Any, program: Program) -> Iterator[Definable]:
    """Yield the user's own source for a function, or for the classes of any other object."""
    if isinstance(thing, MethodType):
        thing = thing.__func__
    if isinstance(thing, FunctionType):
        code = thing.__code__
        for node in _nodes_of(code.co_filename, program):
            if _defines(node, code):
                yield node
        return
    kind: type = thing if isinstance(thing, type) else type(thing)
    for base in kind.__mro__:
        file = source.own_file_of(sys.modules.get(base.__module__))
        for node in _nodes_of(file or "", program):
            if isinstance(node, ast.ClassDef) and node.name == base.__name__:
                yield node


def _defines(node: ast.AST, code: CodeType) -> TypeGuard[FunctionNode]:
    """Return True if a node is the function or lambda that was compiled into `code`."""
    if not isinstance(node, FunctionNode) or getattr(node, "name", "<lambda>") != code.co_name:
        return False
    # The code of a decorated function begins at its first decorator.
    decorators = getattr(node, "decorator_list", ())
    first_line: int = min(part.lineno for part in (node, *decorators))
    return first_line == code.co_firstlineno


def _nodes_of(file: str, program: Program) -> list[ast.AST]:
    """Return the functions and classes that one of the user's files defines, and none for a library's."""
    if not file or is_library(file):
        return []
    return program.definitions_in(file)
