"""Works out which keywords an argument such as `**loader_args` may hold."""

import ast

from loadertune.analysis import source
from loadertune.analysis.program import Program
from loadertune.answer.reach.origins import Origins


def may_hold(spread: ast.expr, keyword: str, program: Program, origins: Origins) -> bool:
    """Returns False only if the source writes out every key of this dict, and `keyword` is not among them.

    `origins` is used only to look up names.
    """
    return _may_hold(spread, keyword, program, origins, followed=set())


def _may_hold(
    node: ast.expr, keyword: str, program: Program, origins: Origins, followed: set[ast.expr]
) -> bool:
    """Does the work of `may_hold`. `followed` has the expressions that have been looked at already."""
    if node in followed:
        return False
    followed.add(node)
    inner_dicts = []
    if isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                inner_dicts.append(value)
            elif not isinstance(key, ast.Constant) or key.value == keyword:
                return True
    elif isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return any(given.arg in (None, keyword) for given in node.keywords)
    elif isinstance(node, ast.IfExp):
        inner_dicts = [node.body, node.orelse]
    elif isinstance(node, ast.Name):
        inner_dicts = _dicts_assigned_to(node, program, origins)
        if not inner_dicts:
            return True
    else:
        return True
    return any(_may_hold(inner, keyword, program, origins, followed) for inner in inner_dicts)


def _dicts_assigned_to(variable: ast.Name, program: Program, origins: Origins) -> list[ast.expr]:
    """Returns the values assigned to a variable, or [] unless its only other use is to be unpacked."""
    binders = origins.binders_of(variable)
    values = []
    for binder in binders:
        statement = next(program.around(binder))
        if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
            return []
        values.append(statement.value)
    if not binders:
        return []

    for node in ast.walk(program.scopes_around(binders[0])[0]):
        is_a_use = isinstance(node, ast.Name) and source.name_of(node) == variable.id and node not in binders
        if is_a_use and not _is_unpacked(node, next(program.around(node))):
            return []
    return values


def _is_unpacked(node: ast.AST, parent: ast.AST) -> bool:
    """Returns True if the node follows `**` in a call or in a dict."""
    if isinstance(parent, ast.Dict):
        return any(
            key is None and value is node for key, value in zip(parent.keys, parent.values, strict=True)
        )
    return isinstance(parent, ast.keyword) and parent.arg is None
