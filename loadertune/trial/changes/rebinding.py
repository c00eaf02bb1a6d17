"""Finds the assignment that has surely run by the time a variable is read.

After `data = copy.deepcopy(data)`, the name no longer stands for the argument. That holds for the rest of the
statements beside the assignment, and for all that they contain, but not beyond the branch that it is in.
"""

import ast
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

Position = tuple[int, int]  # This is a line and a column.


class Rebinding(NamedTuple):
    """An assigned value, and the span of source code that can be reached only through that assignment."""

    value: ast.expr
    begins: Position
    ends: Position


def start_of(node: ast.expr) -> Position:
    """Returns the line and the column at which an expression begins."""
    return node.lineno, node.col_offset


def _end_of(node: ast.stmt) -> Position:
    """Returns the line and the column at which a statement ends."""
    return node.end_lineno or 0, node.end_col_offset or 0


def path_of(node: ast.expr) -> str:
    """Returns the text of an expression like `data` or `self.data`, and "" for any other kind."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            return f"{owner}.{name}"
    return ""


class Rebindings:
    """Knows, for each place in a block of code, which assignments must have run before it."""

    def __init__(self, code: Sequence[ast.AST], nodes: Sequence[ast.AST]) -> None:
        """`code` is a block's statements, and `nodes` is everything in them."""
        self._by_path: dict[str, list[Rebinding]] = defaultdict(list)
        # An inner function's parameter is another variable than the one of that name around it.
        self._inner_parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
        top_level_statements = [part for part in code if isinstance(part, ast.stmt)]
        self._note(top_level_statements)
        for node in nodes:
            if isinstance(node, ast.stmt | ast.ExceptHandler):
                self._note(getattr(node, "body", []))
                self._note(getattr(node, "orelse", []))

    def _note(self, statements: list[ast.stmt]) -> None:
        """Records each simple assignment in a list of statements, as holding until the end of that list."""
        for statement in statements:
            match statement:
                case (
                    ast.Assign(targets=[target], value=value)
                    | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    rebinding = Rebinding(value, _end_of(statement), _end_of(statements[-1]))
                    self._by_path[path_of(target)].append(rebinding)

    def before(self, node: ast.expr) -> list[Rebinding]:
        """Returns the assignments that must have run before this name is read here, the latest first."""
        path = path_of(node)
        if not path or path.partition(".")[0] in self._inner_parameters:
            return []
        rebindings = self._by_path.get(path, [])
        in_force = [found for found in rebindings if found.begins <= start_of(node) < found.ends]
        return sorted(in_force, key=lambda found: found.begins, reverse=True)
