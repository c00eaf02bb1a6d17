"""Reads the script's stack and source: whose code runs, in which loops, and under which main guard."""

import ast
import functools
import inspect
import os
import sys
import threading
import tokenize
from collections.abc import Iterator
from types import FrameType

from loadertune.execution.trial_process.tracebacks import is_library


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first."""
    frame = frame or inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__") or "").partition(".")[0]


def is_theirs(frame: FrameType) -> bool:
    """An installed package is the user's own if they run it with -m."""
    own = str(getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0]
    return not is_library(frame.f_code.co_filename) or package_of(frame) == own != ""


def own_file_of(module: object) -> str | None:
    path = getattr(module, "__file__", None)
    return path if path and not is_library(path) else None


@functools.cache
def nodes_of(filename: str) -> list[ast.AST]:
    try:
        with tokenize.open(filename) as file:
            return list(ast.walk(ast.parse(file.read())))
    except (OSError, SyntaxError, ValueError):
        return []


@functools.cache
def loops_of(filename: str) -> list[ast.For | ast.While]:
    return [node for node in nodes_of(filename) if isinstance(node, ast.For | ast.While)]


def _is_in_body(line: int, node: ast.If | ast.For | ast.While) -> bool:
    return node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0)


def _requires_main(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_requires_main, test.values))
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def runs_again_in_workers() -> bool:
    """Whether the script is now at a top-level line that a spawned worker's import of it would run too."""
    main = sys.modules["__main__"]
    if str(getattr(main.__spec__, "name", "")).endswith("__main__"):
        return False  # multiprocessing never imports a package's __main__
    stack = frames(sys._current_frames().get(threading.main_thread().ident or 0))
    top = next((f for f in stack if f.f_globals is vars(main) and f.f_code.co_name == "<module>"), None)
    return top is not None and not any(
        isinstance(node, ast.If) and _requires_main(node.test) and _is_in_body(top.f_lineno, node)
        for node in nodes_of(top.f_code.co_filename)
    )


def defined_under_the_guard() -> set[str]:
    """Classes and functions of the script that a spawned worker's import of it would skip."""
    nodes = nodes_of(getattr(sys.modules["__main__"], "__file__", None) or "")
    guards = (node for node in nodes if isinstance(node, ast.If) and _requires_main(node.test))
    inside = (node for guard in guards for statement in guard.body for node in ast.walk(statement))
    return {node.name for node in inside if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def in_epoch_loop(stack: list[tuple[str, int]]) -> bool:
    """Only a loop that mentions "epoch": one over folds or seeds keeps its loader for many epochs."""
    for filename, line in stack:
        for node in loops_of(filename):
            if _is_in_body(line, node):
                header = (node.target, node.iter) if isinstance(node, ast.For) else (node.test,)
                if "epoch" in " ".join(map(ast.unparse, header)).lower():
                    return True
    return False


def shortened(path: str, folder: str) -> str:
    return os.path.abspath(os.path.join(folder, path)).removeprefix(os.path.join(folder, ""))
