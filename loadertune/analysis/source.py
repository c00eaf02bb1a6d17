"""Parses the user's files, each only once, and finds functions, classes and loops in them.

Code may have no source at all, for instance if it came from a notebook's cell or from `exec`. Its file then
counts as empty, so a caller finds nothing in it and needs no special case.
"""

import ast
import functools
import linecache
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType

LoopNode = ast.For | ast.While
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_LIBRARY = re.compile(r"^<|[/\\](site|dist)-packages[/\\]")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OUR_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAIN_TESTS = ("__name__ == '__main__'", "'__main__' == __name__")


@functools.cache
def is_library(filename: str) -> bool:
    """Returns True for a file of Python, of an installed package or of loadertune, or for no real file.

    Any other file counts as the user's own code.
    """
    return bool(_LIBRARY.search(filename)) or filename.startswith((_STANDARD_LIBRARY, _OUR_PACKAGE))


def place_of(filename: str, line: int) -> str:
    """Returns "file:line" for a message. The file is relative to the current folder, or just a name."""
    path = os.path.abspath(filename)
    folder = os.path.join(os.getcwd(), "")
    name = os.path.basename(path)
    if path.startswith(folder):
        name = path.removeprefix(folder)
    return f"{name}:{line}"


@functools.cache
def tree_of(filename: str) -> ast.Module:
    """Returns a file's syntax tree, which is empty if the file cannot be read or parsed."""
    linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warned about this file when it first compiled it.
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module(body=[], type_ignores=[])


@functools.cache
def nodes_of(filename: str) -> list[ast.AST]:
    """Returns every node of a file, outermost first."""
    return list(ast.walk(tree_of(filename)))


def name_of(node: ast.expr) -> str:
    """Returns "size" for the expression `size` or `self.size`, and "" for any other kind of expression."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Name):
        return node.id
    return ""


def definitions_of(code: CodeType) -> list[FunctionNode]:
    """Returns a list with the definition that a function was compiled from, or [] if it has no source.

    Lambdas that begin on one line cannot be told apart, so all of them are returned.
    """
    return _functions_of(code.co_filename).get((code.co_name, code.co_firstlineno), [])


@functools.cache
def _functions_of(filename: str) -> dict[tuple[str, int], list[FunctionNode]]:
    """Returns a file's functions by the name and the first line that their code objects have."""
    functions: dict[tuple[str, int], list[FunctionNode]] = defaultdict(list)
    for node in nodes_of(filename):
        if isinstance(node, ast.Lambda):
            functions["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            # A code object's first line is that of its first decorator.
            first = node.decorator_list[0] if node.decorator_list else node
            functions[node.name, first.lineno].append(node)
    return dict(functions)


def classes_named(name: str, filename: str) -> list[ast.ClassDef]:
    return [node for node in nodes_of(filename) if isinstance(node, ast.ClassDef) and node.name == name]


def parameters_of(function: FunctionNode) -> set[str]:
    """Returns the names of a function's parameters."""
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def statements_in(block: ast.AST) -> Iterator[ast.stmt]:
    """Yields the statements of a module or class body, including those inside `if`, `try` and loops.

    The bodies of the functions and classes that it defines are not entered.
    """
    for child in ast.iter_child_nodes(block):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, FunctionNode | ast.ClassDef | ast.expr):
            yield from statements_in(child)


@functools.cache
def loops_of(filename: str) -> list[LoopNode]:
    """Returns all the `for` and `while` loops in a file."""
    return [node for node in nodes_of(filename) if isinstance(node, LoopNode)]


def loops_around(code: CodeType, line: int) -> list[LoopNode]:
    """Returns the loops of one function that hold a line, innermost first."""
    loops = []
    for loop in loops_of(code.co_filename):
        if loop.lineno >= code.co_firstlineno and is_in_loop(line, loop):
            loops.append(loop)
    return sorted(loops, key=lambda loop: -loop.lineno)


def is_in_loop(line: int, loop: LoopNode) -> bool:
    """Returns True for a line of the loop's header or body. Its `else` runs after the loop has ended."""
    return loop.lineno <= line <= (loop.body[-1].end_lineno or 0)


def is_in_body(line: int, block: ast.If | LoopNode) -> bool:
    """Returns True if the line is in the body of an `if` or a loop, and not in its header or its `else`."""
    return block.body[0].lineno <= line <= (block.body[-1].end_lineno or 0)


def header_of(loop: LoopNode) -> str:
    """Returns a loop's first line, such as `for epoch in range(10)`."""
    if isinstance(loop, ast.While):
        return f"while {ast.unparse(loop.test)}"
    return f"for {ast.unparse(loop.target)} in {ast.unparse(loop.iter)}"


def mentions_epochs(loop: LoopNode) -> bool:
    """Returns True if the loop's first line contains the word "epoch", in any case."""
    return "epoch" in header_of(loop).lower()


def never_ends(loop: LoopNode) -> bool:
    """Returns True for a `while True` that no `break` or `return` leaves."""
    if isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant):
        return not has_a_way_out(loop)
    return False


def has_a_way_out(node: ast.AST, in_inner_loop: bool = False) -> bool:
    """Returns True if a loop holds a `return`, or a `break` that is not an inner loop's."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            continue
        if isinstance(child, ast.Return):
            return True
        if isinstance(child, ast.Break) and not in_inner_loop:
            return True
        if has_a_way_out(child, in_inner_loop or isinstance(child, LoopNode)):
            return True
    return False


def main_guards_of(filename: str) -> list[ast.If]:
    """Returns the `if __name__ == "__main__":` blocks of a file."""
    return [node for node in nodes_of(filename) if isinstance(node, ast.If) and _requires_main(node.test)]


def _requires_main(test: ast.expr) -> bool:
    """Returns True if this condition can hold only when `__name__ == "__main__"`."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(_requires_main(part) for part in test.values)
    return ast.unparse(test) in _MAIN_TESTS
