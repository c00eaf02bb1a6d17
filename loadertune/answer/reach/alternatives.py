"""Lists every constructor call that a loader's dataset may come from, where the source shows them all.

In `FakeData(...) if args.dummy else ImageFolder(...)`, the two datasets differ in their class. A test of the
class is then enough to keep an answer from the one that was not checked. Unlike origins.py, this follows only
the dataset itself and not its parts, and it gives up at anything that it does not fully understand.
"""

import ast
from dataclasses import dataclass

from loadertune.analysis import source
from loadertune.analysis.program import Function, Import, Program, Scope, nodes_in, root_name_of
from loadertune.answer.reach.origins import Origins, changes_the_object, packages_behind, value_for


@dataclass(frozen=True)
class Alternative:
    """One way in which the source builds the dataset."""

    call: ast.Call
    class_name: str
    subsets: int  # This is the number of Subsets around the dataset when it reaches the loader.


class _Unclear(Exception):
    """The source does not show every object that the dataset may be."""


def alternatives_of(dataset: ast.expr, program: Program, origins: Origins) -> list[Alternative]:
    """Returns the ways in which this expression's dataset may be built, or [] if some of them are unknown.

    One constructor call is listed more than once if the number of Subsets around its dataset may vary.
    `origins` is used only to look up names.
    """
    search = _Search(program, origins)
    try:
        search.follow(dataset, subsets=0)
    except _Unclear:
        return []
    return search.found


class _Search:
    """Follows a dataset back through variables, parameters, returns and Subsets, as far as constructors."""

    # `data = Subset(data, ...)` leads back to itself, so Subsets are counted only up to this number.
    _MOST_SUBSETS = 3

    def __init__(self, program: Program, origins: Origins) -> None:
        self.found: list[Alternative] = []
        self._program = program
        self._origins = origins
        self._followed: set[tuple[ast.expr, int]] = set()

    def follow(self, node: ast.expr | None, subsets: int) -> None:
        """Records the constructors behind an expression, whose value gets this many Subsets around it."""
        if node is None:
            raise _Unclear
        subsets = min(subsets, self._MOST_SUBSETS)
        if (node, subsets) in self._followed:
            return
        self._followed.add((node, subsets))

        if isinstance(node, ast.IfExp):
            self.follow(node.body, subsets)
            self.follow(node.orelse, subsets)
        elif isinstance(node, ast.Name):
            self._follow_variable(node, subsets)
        elif isinstance(node, ast.Call):
            self._follow_call(node, subsets)
        elif not (isinstance(node, ast.Constant) and node.value is None):
            raise _Unclear  # None is only a placeholder, from which no loader is built.

    def _follow_variable(self, node: ast.Name, subsets: int) -> None:
        """Follows everything that is assigned to a variable, or passed for a parameter."""
        binders = self._origins.binders_of(node)
        if not binders or self._is_in_a_comprehension_or_lambda(node):
            raise _Unclear
        scope = self._program.scopes_around(binders[0])[0]
        if _may_be_changed(node.id, scope):
            raise _Unclear
        for binder in binders:
            if isinstance(binder, ast.arg):
                self._follow_parameter(binder, subsets)
            else:
                self._follow_target(binder, subsets)

    def _follow_parameter(self, parameter: ast.arg, subsets: int) -> None:
        """Follows what each caller in the project passes for a parameter."""
        function = self._program.scopes_around(parameter)[0]
        if not isinstance(function, Function) or function.decorator_list:
            raise _Unclear
        uses = list(self._origins.uses_of(function))
        if not uses:
            raise _Unclear
        for use in uses:
            self.follow(value_for(parameter, function, use), subsets)

    def _follow_target(self, target: ast.AST, subsets: int) -> None:
        """Follows the value of `target = ...`, or the dataset in `target, other = random_split(...)`."""
        around = self._program.around(target)
        parent = next(around)
        if isinstance(parent, ast.AnnAssign):
            self.follow(parent.value, subsets)
            return
        if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
            self.follow(parent.value, subsets)
            return
        statement = next(around, None)
        if not isinstance(parent, ast.Tuple | ast.List) or not isinstance(statement, ast.Assign):
            raise _Unclear
        split = statement.value
        if not isinstance(split, ast.Call) or not self._is_torchs(split.func, "random_split"):
            raise _Unclear
        # The parts share one dataset, so a change through any of them reaches this one.
        scope = self._program.scopes_around(statement)[0]
        if any(_may_be_changed(root_name_of(part), scope) for part in parent.elts):
            raise _Unclear
        self.follow(_dataset_given_to(split), subsets + 1)

    def _follow_call(self, call: ast.Call, subsets: int) -> None:
        """Records a constructor's call, or follows the dataset in a Subset, or what a function returns."""
        if self._is_torchs(call.func, "Subset"):
            self.follow(_dataset_given_to(call), subsets + 1)
            return
        if self._package_of(call.func):
            self.found.append(Alternative(call, self._library_class_of(call.func), subsets))
            return

        callee = self._only_definition_of(call.func)
        if isinstance(callee, ast.ClassDef):
            if "__new__" in self._program.locals_of(callee):
                raise _Unclear  # Such a class may return an object of any other.
            self.found.append(Alternative(call, callee.name, subsets))
            return
        for node in nodes_in(callee):
            if isinstance(node, ast.Yield | ast.YieldFrom):
                raise _Unclear
            if isinstance(node, ast.Return):
                self.follow(node.value, subsets)

    def _only_definition_of(self, callee: ast.expr) -> Function | ast.ClassDef:
        """Returns the one undecorated function or class of the user's that a callee can be."""
        definitions = self._origins.definitions_of(callee)
        # A subclass may override a method, so `self.build()` has no one definition.
        is_a_method = root_name_of(callee) in ("self", "cls")
        is_rebound = len(self._origins.binders_of(callee)) > 1
        if len(definitions) != 1 or is_a_method or is_rebound or definitions[0].decorator_list:
            raise _Unclear
        return definitions[0]

    def _library_class_of(self, callee: ast.expr) -> str:
        """Returns the name that a library gives to the class which is called, even if it has an alias."""
        name = source.name_of(callee)
        for binder in self._origins.binders_of(callee):
            assert isinstance(binder, Import)
            for alias in binder.names:
                if alias.asname == source.name_of(callee):
                    name = alias.name
        # A function may return any class, and another library's Subset may hold any dataset.
        if not name[:1].isupper() or name == "Subset":
            raise _Unclear
        return name

    def _is_torchs(self, callee: ast.expr, name: str) -> bool:
        return source.name_of(callee) == name and self._package_of(callee) == "torch"

    def _package_of(self, callee: ast.expr) -> str:
        """Returns the installed package that a name such as `datasets.MNIST` is imported from, or ""."""
        root = callee
        while isinstance(root, ast.Attribute):
            root = root.value
        packages = set()
        for binder in self._origins.binders_of(root):
            name = source.name_of(root)
            if not isinstance(binder, Import) or self._program.imported_as(name, binder):
                return ""
            packages.update(packages_behind(name, binder))
        return packages.pop() if len(packages) == 1 else ""

    def _is_in_a_comprehension_or_lambda(self, node: ast.AST) -> bool:
        for outer in self._program.around(node):
            if isinstance(outer, ast.Lambda) or hasattr(outer, "generators"):
                return True
        return False


def _may_be_changed(name: str, scope: Scope) -> bool:
    """Returns True if a statement changes this variable's object, or an inner function may rebind it.

    A method that is called for its effect, as in `data.set_transform(...)`, counts as a change.
    """
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            return True
        if isinstance(node, ast.Assign | ast.Expr) and changes_the_object(node, name):
            return True
        effect = node.value if isinstance(node, ast.Expr) else None
        if isinstance(effect, ast.Call) and root_name_of(effect.func) == name:
            return True
    return False


def _dataset_given_to(call: ast.Call) -> ast.expr | None:
    """Returns the `dataset` argument of a call of Subset or random_split."""
    if call.args:
        return call.args[0]
    for keyword in call.keywords:
        if keyword.arg == "dataset":
            return keyword.value
    return None
