"""Code to print in a snippet, taken from a real Python file."""

import ast
import functools
import textwrap
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class Code:
    imports: tuple[str, ...] = ()
    top_level: str = ""
    in_worker: str = ""  # its part of the snippet's one worker_init_fn


@functools.cache
def printed_code(package: str, module: str = "printed") -> Code:
    """The file's imports, the body of its `init_worker`, which comes last, and whatever lies between."""
    source = resources.files(package).joinpath(f"{module}.py").read_text(encoding="utf-8")
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
    rest = "".join(source.splitlines(keepends=True)[imports[-1].end_lineno :])
    top_level, _, in_worker = rest.partition("def init_worker(worker_id: int) -> None:\n")
    return Code(tuple(map(ast.unparse, imports)), top_level.strip(), textwrap.dedent(in_worker))
