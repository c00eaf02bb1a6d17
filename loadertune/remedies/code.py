"""Code to print in a snippet, taken from a real Python file."""

import ast
import functools
import re
import textwrap
from dataclasses import dataclass, replace
from importlib import resources

_INIT = "def init_worker(worker_id: int) -> None:\n"
_WRAP = "def wrap_dataset(dataset: Any) -> Any:\n    return "


@dataclass(frozen=True)
class Code:
    imports: tuple[str, ...] = ()
    top_level: str = ""
    in_worker: str = ""  # its part of the snippet's one worker_init_fn
    wrapping: str = ""  # an expression around `dataset`, for the snippet's one wrap_dataset
    guard: str = ""  # the lines that wrap_dataset begins with
    needs: tuple["Code", ...] = ()  # printed before it

    def wrapped_by(self, expression: str) -> "Code":
        """Returns this code with the expression that `wrap_dataset` is to return."""
        return replace(self, wrapping=expression)

    def with_arguments(self, **numbers: int) -> "Code":
        """Gives the keyword arguments of its calls other values."""

        def changed(text: str) -> str:
            return re.sub(r"(\w+)=(\d+)", lambda old: f"{old[1]}={numbers.get(old[1], old[2])}", text)

        return replace(self, in_worker=changed(self.in_worker), wrapping=changed(self.wrapping))


@functools.cache
def printed_code(package: str, module: str = "printed") -> Code:
    """The file may end in an `init_worker` or a `wrap_dataset`. What it imports from us is printed too."""
    source = resources.files(package).joinpath(f"{module}.py").read_text(encoding="utf-8")
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
    ours = {node: name for node in imports if (name := getattr(node, "module", "")).startswith("loadertune")}
    rest = "".join(source.splitlines(keepends=True)[imports[-1].end_lineno :])
    rest, _, wrapping = rest.partition(_WRAP)
    top_level, _, in_worker = rest.partition(_INIT)
    needed = [printed_code(*name.rsplit(".", 1)) for name in ours.values()]
    return Code(
        tuple(ast.unparse(node) for node in imports if node not in ours),
        top_level.strip(),
        textwrap.dedent(in_worker),
        wrapping.strip(),
        needs=tuple(part for code in needed for part in (*code.needs, Code(code.imports, code.top_level))),
    )
