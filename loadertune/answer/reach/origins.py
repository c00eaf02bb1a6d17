"""Follows a loader's dataset back through the source, to learn whether it could be another.

The trace goes from an expression to the statements that bind its variables, from a parameter to the
function's callers, and from a call to what the function returns. It notes each place where the program makes
a choice. It errs towards finding one, since that costs only a longer edit.

A *setting* is a value that comes from outside, such as `args.data`. Most are paths and sizes, which choose no
code. One counts as a choice if a class tests it, or if it is given to a factory.
"""

import ast
import re
from collections.abc import Iterator

from loadertune.analysis import definitions, source
from loadertune.analysis.effects import written_by
from loadertune.analysis.program import Function, Global, Import, Program, Scope, nodes_in, root_name_of

_CONDITIONAL = (ast.If, ast.Try, ast.Match, ast.For, ast.While)
_FACTORY = re.compile(r"getattr|eval|instantiate|import_module|get|(create|build|make|get|load)_\w*(?<!dir)")
_NAMES_CODE = re.compile(r"(?i)transforms?$|collat|_(fn|cls|class)$")
_GIVE_NUMBERS = {"max", "min", "sum", "abs", "round", "len", "int", "float", "item"}
_USUAL_SETTINGS = {"args", "opt", "opts", "cfg", "config", "FLAGS", "environ", "getenv", "argv"}


class Origins:
    def __init__(self, program: Program, folder: str, files: list[str]) -> None:
        """Callers are looked for in `files`, and in every Python file under `folder`."""
        self.callers: list[ast.AST] = []  # The uses of each function whose parameter was followed.
        self.loops: list[ast.For] = []  # The loops whose variable was followed.
        self.spellings: set[str] = set()  # The code that was passed through, without its numbers and texts.
        self.names: set[str] = set()  # The names of the classes and functions that were met.
        self.classes: list[ast.ClassDef] = []  # The user's own among them.
        self.has_settings = False
        self._program = program
        self._folder = folder
        self._files = files
        self._has_a_branch = False
        self._given_settings = set(_USUAL_SETTINGS)  # The parameters and attributes that get a setting.
        self._entered_by: dict[ast.AST, ast.Call] = {}
        self._is_a_setting: dict[ast.AST | Global, bool] = {}

    @property
    def has_a_choice(self) -> bool:
        """True if what was traced may be made of other code in another call or another run."""
        return self._has_a_branch or any(self._tests_a_setting(kind) for kind in self.classes)

    def add(self, node: ast.expr) -> bool:
        """Traces an expression, and returns True if its value may be a setting."""
        self.spellings.add(" ".join(definitions.loose_words_of(node)))
        return self._trace(node)

    def _trace(self, node: ast.AST) -> bool:
        if node not in self._is_a_setting:
            self._is_a_setting[node] = False  # A variable may be defined in terms of itself.
            self._is_a_setting[node] = self._trace_anew(node)
            self.has_settings |= self._is_a_setting[node]
        return self._is_a_setting[node]

    def _trace_anew(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return self._trace_variable(node)
        if isinstance(node, ast.Attribute):
            return self._trace_attribute(node)
        if isinstance(node, ast.Call):
            return self._trace_call(node)
        if isinstance(node, ast.Lambda):
            return False
        settings = [self._trace(child) for child in ast.iter_child_nodes(node)]
        if isinstance(node, ast.IfExp):
            self._has_a_branch |= not (_is_a_literal(node.body) and _is_a_literal(node.orelse))
        elif isinstance(node, ast.BoolOp):
            self._has_a_branch |= not all(_is_a_literal(value) for value in node.values[1:])
        elif isinstance(node, ast.Subscript):
            self._has_a_branch |= not _is_a_literal(node.slice) and not isinstance(node.slice, ast.Slice)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            # The list may be taken 0 times.
            self._has_a_branch |= any(settings) and _is_a_list_of_objects(node.left)
        elif isinstance(node, ast.ListComp):
            self._has_a_branch |= any(settings) and any(
                _is_a_list_of_objects(g.iter) for g in node.generators
            )
        return any(settings)

    def _trace_variable(self, node: ast.Name) -> bool:
        self.names.add(node.id)
        for outer in self._program.around(node):
            for generator in getattr(outer, "generators", ()):
                if node.id in _names_in(generator.target):
                    self._has_a_branch |= self._builds_a_loader_for_each(outer, node)
                    return self.add(generator.iter)
            if isinstance(outer, source.FunctionNode) and node.id in self._program.locals_of(outer):
                return self._trace_bindings(node.id, outer)
        return self._trace_global(Global(self._program.file_of(node), node.id))

    def _builds_a_loader_for_each(self, comprehension: ast.AST, variable: ast.Name) -> bool:
        """Returns False for a comprehension that only makes data. The trace enters those from outside."""
        return comprehension not in self._is_a_setting and variable.id != "_"

    def _trace_global(self, variable: Global) -> bool:
        module = self._program.tree_of(variable.file)
        is_a_setting = self._trace_bindings(variable.name, module)
        for node in ast.walk(module):
            if isinstance(node, ast.Global) and variable.name in node.names:
                is_a_setting = True
                self._has_a_branch |= variable.name not in _USUAL_SETTINGS
        return is_a_setting

    def _trace_bindings(self, name: str, scope: Scope) -> bool:
        variables = self._program.locals_of(scope)
        binders = variables.get(name) or variables.get("*", [])
        settings = [self._trace_binder(name, binder) for binder in binders]
        if len(binders) > 1 and any(self._is_conditional(binder) for binder in binders):
            if all(self._binds_a_literal(binder) for binder in binders):
                return True
            self._has_a_branch = True
        if not any(settings):
            self._trace_changes(name, scope)
        return any(settings)

    def _trace_changes(self, name: str, scope: Scope) -> None:
        """Follows a statement such as `steps.append(Flip())` or `data.transform = flip`."""
        for statement in nodes_in(scope):
            if not isinstance(statement, ast.Assign | ast.Expr):
                continue
            targets = [target.node for node in ast.walk(statement) for target in written_by(node)]
            is_rebound = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
            if is_rebound or name not in map(root_name_of, targets):
                continue
            self.add(statement.value)
            self._has_a_branch |= _may_be_code(statement.value) and self._is_conditional(statement)

    def _trace_binder(self, name: str, binder: ast.AST) -> bool:
        if isinstance(binder, ast.arg):
            return self._trace_parameter(binder)
        if isinstance(binder, Import):
            self.spellings.add(definitions.import_of(name, binder))
            self.names.update(alias.name for alias in binder.names if alias.asname == name)
            imported = self._program.imported_as(name, binder)
            return self._trace_imported(imported)
        if isinstance(binder, ast.ClassDef) and binder not in self.classes:
            self.classes.append(binder)
            for base in binder.bases:
                self._trace(base)
        if isinstance(binder, Function | ast.ClassDef):
            return False
        for outer in self._program.around(binder):
            if isinstance(outer, ast.For):
                return self._trace_loop(outer)
            if isinstance(outer, ast.withitem):
                return self.add(outer.context_expr)
            if isinstance(outer, ast.stmt | ast.NamedExpr):
                value = getattr(outer, "value", None)
                return value is not None and self.add(value)
        return False

    def _trace_imported(self, imported: Global | None) -> bool:
        if imported is None or not imported.name:
            return False
        if imported not in self._is_a_setting:
            self._is_a_setting[imported] = False  # Two modules may import a name from each other.
            self._is_a_setting[imported] = self._trace_global(imported)
        return self._is_a_setting[imported]

    def _trace_loop(self, loop: ast.For) -> bool:
        self.add(loop.iter)
        if source.mentions_epochs(loop) and ast.unparse(loop.iter).startswith("range("):
            return True
        self.loops.append(loop)
        self._has_a_branch = True
        return False

    def _trace_attribute(self, node: ast.Attribute) -> bool:
        self.names.add(node.attr)
        if isinstance(node.value, ast.Name) and node.value.id in ("self", "cls"):
            return self._trace_member(node)
        for binder in self._binders_of(node.value):
            if isinstance(binder, ast.ClassDef):
                return self._trace(node.value)
            if isinstance(binder, Import):
                self._trace(node.value)
                return self._trace_imported(self._global_named_by(node)) or node.attr in _USUAL_SETTINGS
        if isinstance(node.value, ast.Call) or self._is_called(node):
            return self._trace(node.value) or node.attr.startswith("parse_")
        if isinstance(node.value, ast.Attribute) and self._is_from_an_import(node):
            return self._trace(node.value) or self._trace_imported(self._global_named_by(node))
        self._has_a_branch |= bool(_NAMES_CODE.search(node.attr))
        return True

    def _trace_member(self, node: ast.Attribute) -> bool:
        """Follows `self.name` to the assignments in its class."""
        classes = [outer for outer in self._program.around(node) if isinstance(outer, ast.ClassDef)]
        if not classes:
            return True
        stores = []
        for other in ast.walk(classes[0]):
            if isinstance(other, Function) and other.name == node.attr:
                return False
            is_the_member = isinstance(other, ast.Attribute) and ast.unparse(other) == ast.unparse(node)
            if is_the_member and isinstance(getattr(other, "ctx", None), ast.Store):
                stores.append(other)
        settings = [self._trace_binder(node.attr, store) for store in stores]
        real_values = [store for store in stores if not self._binds_a_literal(store)]
        self._has_a_branch |= len(real_values) > 1
        return any(settings) or not stores

    def _trace_call(self, call: ast.Call) -> bool:
        is_a_setting = self._trace(call.func)
        callees = self._definitions_of(call.func)
        functions = [callee for callee in callees if isinstance(callee, Function)]
        parameters = [name for callee in callees for name in _positional_names(callee)]
        for place, argument in enumerate(call.args):
            if self._trace(argument):
                is_a_setting = True
                self._given_settings.update(parameters[place : place + 1])
        for keyword in call.keywords:
            if self._trace(keyword.value):
                is_a_setting = True
                self._given_settings.update([keyword.arg] if keyword.arg else parameters)
        if functions:
            results = [self._trace_result(function, call) for function in functions]
            return any(results)
        name = source.name_of(call.func)
        self._has_a_branch |= (
            is_a_setting and bool(_FACTORY.fullmatch(name)) and not self._reads_a_setting(call)
        )
        is_a_class = name.lstrip("_")[:1].isupper()
        return name in _USUAL_SETTINGS or (is_a_setting and (not is_a_class or name == "Path"))

    def _reads_a_setting(self, call: ast.Call) -> bool:
        """Returns True for a call such as `config.get("root")`, which makes no object."""
        return source.name_of(call.func) == "get" and bool(call.args) and _is_a_literal(call.args[0])

    def _trace_result(self, function: Function, call: ast.Call) -> bool:
        self._entered_by.setdefault(function, call)
        values = [node.value for node in nodes_in(function) if isinstance(node, ast.Return) and node.value]
        self._has_a_branch |= len(values) > 1
        settings = [self.add(value) for value in values]
        return any(settings)

    def _trace_parameter(self, parameter: ast.arg) -> bool:
        function = self._program.scopes_around(parameter)[0]
        assert isinstance(function, source.FunctionNode)
        if parameter.arg in ("self", "cls"):
            return False
        if function in self._entered_by:
            uses: list[ast.AST] = [self._entered_by[function]]
        else:
            uses = list(self._uses_of(function))
            self.callers += uses
        values = [_value_for(parameter, function, use) for use in uses]
        settings = [value is None or self.add(value) for value in values]
        is_unknown = not values or None in values
        self._has_a_branch |= len(uses) > 1 and not (all(settings) and not is_unknown)
        self._has_a_branch |= is_unknown and bool(_NAMES_CODE.search(parameter.arg))
        return is_unknown or any(settings)

    def _uses_of(self, function: source.FunctionNode) -> Iterator[ast.AST]:
        """Yields each call of a function, and each other place that names it."""
        if isinstance(function, ast.Lambda):
            return
        program = self._program
        home = program.file_of(function)
        owner = program.scopes_around(function)[0]
        is_a_constructor = isinstance(owner, ast.ClassDef) and function.name == "__init__"
        name = owner.name if isinstance(owner, ast.ClassDef) and is_a_constructor else function.name
        module = re.split(r"[/\\]", home.removesuffix(".py").removesuffix("__init__").rstrip("/\\"))[-1]
        for file in dict.fromkeys([home, *self._files, *program.files_that_mention(name, self._folder)]):
            nodes = list(ast.walk(program.tree_of(file)))
            has_its_own = any(isinstance(node, Function) and node.name == name for node in nodes)
            if file != home and has_its_own and module not in program.text_of(file):
                continue
            aliases = {node.asname for node in nodes if isinstance(node, ast.alias) and node.name == name}
            for node in nodes:
                if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
                    continue
                is_a_namesake = (
                    file != home and has_its_own and isinstance(node, ast.Name) and node.id == name
                )
                if source.name_of(node) in (name, *aliases) and not is_a_namesake:
                    yield next(program.around(node)) if self._is_called(node) else node

    def _tests_a_setting(self, kind: ast.ClassDef) -> bool:
        settings = set(self._given_settings)
        for node in ast.walk(kind):
            is_a_copy = isinstance(node, ast.Assign) and not isinstance(node.value, ast.Call)
            if isinstance(node, ast.Assign) and is_a_copy and _names_in(node.value) & settings:
                settings.update(source.name_of(target) for target in node.targets)
        for node in ast.walk(kind):
            if isinstance(node, ast.If | ast.IfExp) and _names_in(node.test) & settings:
                return True
            if isinstance(node, ast.Match) and _names_in(node.subject) & settings:
                return True
            is_looked_up = isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript | ast.Call)
            if isinstance(node, ast.Call) and is_looked_up and _names_in(node.func) & settings:
                return True  # This is a call such as `KINDS[name]()`.
        return False

    def _binders_of(self, node: ast.expr) -> list[ast.AST]:
        """Returns what binds a variable, and nothing for any other expression."""
        if not isinstance(node, ast.Name):
            return []
        for scope in self._program.scopes_around(node):
            variables = self._program.locals_of(scope)
            if not isinstance(scope, ast.ClassDef) and node.id in variables:
                return variables[node.id]
        return self._program.locals_of(self._program.scopes_around(node)[-1]).get("*", [])

    def _is_from_an_import(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return any(isinstance(binder, Import) for binder in self._binders_of(node))

    def _global_named_by(self, node: ast.expr) -> Global | None:
        """Returns what an imported name, or an attribute of an imported module, stands for."""
        if isinstance(node, ast.Attribute):
            module = self._global_named_by(node.value)
            return self._program.member_of(module, node.attr) if module and not module.name else None
        for binder in self._binders_of(node):
            if isinstance(binder, Import):
                imported = self._program.imported_as(source.name_of(node), binder)
                if imported:
                    return imported
        return None

    def _definitions_of(self, node: ast.expr) -> list[Function | ast.ClassDef]:
        """Returns the user's functions and classes that a callee may be."""
        found: list[ast.AST] = list(self._binders_of(node))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            for outer in self._program.around(node):
                if isinstance(outer, ast.ClassDef):
                    found += self._program.locals_of(outer).get(node.attr, [])
        waiting = [self._global_named_by(node)]
        for variable in waiting:
            if variable is None:
                continue
            for statement in self._program.bindings_of(variable):
                found.append(statement)
                if isinstance(statement, Import):
                    original = self._program.imported_as(variable.name, statement)
                    if original not in waiting:
                        waiting.append(original)
        return [binder for binder in found if isinstance(binder, Function | ast.ClassDef)]

    def _is_called(self, node: ast.expr) -> bool:
        parent = next(self._program.around(node))
        return isinstance(parent, ast.Call) and parent.func is node

    def _is_conditional(self, node: ast.AST) -> bool:
        for outer in self._program.around(node):
            if isinstance(outer, Scope):
                break
            is_the_main_guard = isinstance(outer, ast.If) and "__name__" in _names_in(outer.test)
            if isinstance(outer, _CONDITIONAL) and not is_the_main_guard:
                return True
        return False

    def _binds_a_literal(self, binder: ast.AST) -> bool:
        parent = next(self._program.around(binder))
        if not isinstance(parent, ast.Assign | ast.AnnAssign):
            return False
        return parent.value is None or _is_a_literal(parent.value)


def _may_be_code(value: ast.expr) -> bool:
    """Returns False for a value that is plainly data, such as `max(best, accuracy)`."""
    if isinstance(value, ast.Call) and source.name_of(value.func) in _GIVE_NUMBERS:
        return False
    has_a_call = any(isinstance(node, ast.Call | ast.Lambda) for node in ast.walk(value))
    return has_a_call or isinstance(value, ast.Name)


def _is_a_literal(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant | ast.JoinedStr) or not definitions.loose_words_of(node)


def _is_a_list_of_objects(node: ast.expr) -> bool:
    return isinstance(node, ast.List | ast.Tuple) and not _is_a_literal(node)


def _names_in(node: ast.AST) -> set[str]:
    return {source.name_of(inner) for inner in ast.walk(node) if isinstance(inner, ast.expr)} - {""}


def _positional_names(callee: source.FunctionNode | ast.ClassDef) -> list[str]:
    if not isinstance(callee, ast.ClassDef):
        names = [parameter.arg for parameter in (*callee.args.posonlyargs, *callee.args.args)]
        return [name for name in names if name not in ("self", "cls")]
    for member in callee.body:
        if isinstance(member, Function) and member.name == "__init__":
            return _positional_names(member)
    return [source.name_of(member.target) for member in callee.body if isinstance(member, ast.AnnAssign)]


def _value_for(parameter: ast.arg, function: source.FunctionNode, use: ast.AST) -> ast.expr | None:
    """Returns the expression that one use of a function gives a parameter, if the source shows it."""
    if not isinstance(use, ast.Call):
        return None
    has_a_spread = any(isinstance(argument, ast.Starred) for argument in use.args)
    has_a_spread |= any(keyword.arg is None for keyword in use.keywords)
    given: dict[str | None, ast.expr | None] = {}
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    if not has_a_spread:
        for other, default in zip(reversed(positional), reversed(arguments.defaults), strict=False):
            given[other.arg] = default
        for other, keyword_default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            given[other.arg] = keyword_default
        if getattr(function, "decorator_list", None):
            given.clear()  # A decorator, such as click's, may pass other values.
    if not any(isinstance(argument, ast.Starred) for argument in use.args):
        given.update(zip(_positional_names(function), use.args, strict=False))
    given.update((keyword.arg, keyword.value) for keyword in use.keywords)
    return given.get(parameter.arg)
