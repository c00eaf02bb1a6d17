"""Reads a remedy's printed.py, and splits it into the pieces from which a snippet is put together.

Printed code is kept in real Python files, so that ruff and mypy check it. But a snippet has only one block of
imports, one `init_worker` and one `wrap_dataset`, however many remedies it has. So each file is cut at those
seams here, and `answer/set_up.py` joins the pieces.
"""

import ast
import functools
import re
import textwrap
from dataclasses import dataclass, replace
from importlib import resources

_NUMERIC_ARGUMENT = re.compile(r"(\w+)=(\d+)")
_INIT = "def init_worker(worker_id: int) -> None:\n"
_WRAP = "def wrap_dataset(dataset: Any) -> Any:\n    return "


@dataclass(frozen=True)
class Code:
    """The pieces of source text that one printed file adds to a snippet."""

    imports: tuple[str, ...] = ()
    top_level: str = ""  # These are the constants, functions and classes.
    in_worker: str = ""  # These lines go into the snippet's one worker_init_fn.
    wrapping: str = ""  # This expression around `dataset` goes into the snippet's one wrap_dataset.
    guard: str = ""  # These lines go at the start of wrap_dataset.
    needs: tuple["Code", ...] = ()  # This code uses those, so they are printed first.

    def wrapped_by(self, expression: str) -> "Code":
        """Returns this code with the expression that `wrap_dataset` is to return."""
        return replace(self, wrapping=expression)

    def with_arguments(self, **numbers: int) -> "Code":
        """Returns this code with other values for numeric keyword arguments, such as `threads=8`.

        Only the calls in `init_worker` and `wrap_dataset` are changed.
        """

        def with_new_value(argument: re.Match[str]) -> str:
            name, old_value = argument.groups()
            return f"{name}={numbers.get(name, old_value)}"

        in_worker = _NUMERIC_ARGUMENT.sub(with_new_value, self.in_worker)
        wrapping = _NUMERIC_ARGUMENT.sub(with_new_value, self.wrapping)
        return replace(self, in_worker=in_worker, wrapping=wrapping)


@functools.cache
def printed_code(package: str, module: str = "printed") -> Code:
    """Reads a file of code that users paste, and splits it into the pieces of a snippet.

    The file may end in an `init_worker` or a `wrap_dataset`. A snippet never imports loadertune, so the other
    such files that this one imports become its `needs`, and are pasted before it.
    """
    file = resources.files(package).joinpath(f"{module}.py")
    source = file.read_text(encoding="utf-8")

    imports = []
    needs: list[Code] = []
    last_import_line = None
    for node in ast.parse(source).body:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        last_import_line = node.end_lineno
        imported_module = getattr(node, "module", "")
        if imported_module.startswith("loadertune"):
            needs += _definitions_in(imported_module)
        else:
            imports.append(ast.unparse(node))

    lines = source.splitlines(keepends=True)
    after_imports = "".join(lines[last_import_line:])
    before_wrapping, _, wrapping = after_imports.partition(_WRAP)
    top_level, _, in_worker = before_wrapping.partition(_INIT)
    return Code(
        imports=tuple(imports),
        top_level=top_level.strip(),
        in_worker=textwrap.dedent(in_worker),
        wrapping=wrapping.strip(),
        needs=tuple(needs),
    )


def _definitions_in(dotted_name: str) -> list[Code]:
    """Returns the code to paste in place of an import of this module of loadertune's.

    That is the module and all that it needs, without its `init_worker` and `wrap_dataset`.
    """
    package, _, module = dotted_name.rpartition(".")
    code = printed_code(package, module)
    return [*code.needs, Code(code.imports, code.top_level)]
