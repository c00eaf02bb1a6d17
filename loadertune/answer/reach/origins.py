"""Follows a loader's dataset back through the source, to learn whether it could be another in another run.

The trace goes from an expression to the statements that bind its variables, from a parameter to the
function's callers, and from a call to what the function returns. It notes each place where the program makes
a choice. It errs towards finding one, since that costs only a longer edit.

A *setting* here is a value that comes from outside the source, such as `args.data`. Most settings are paths
and sizes, which choose no code. One counts as a choice only if a class tests it, or if a factory is given it.
Each `_trace` method returns True if the value that it traced may be a setting.
"""

import ast
import re
from collections.abc import Iterable, Iterator

from loadertune.analysis import definitions, source
from loadertune.analysis.effects import written_by
from loadertune.analysis.program import Function, Global, Import, Program, Scope, nodes_in, root_name_of

_CONDITIONAL = (ast.If, ast.Try, ast.Match, ast.For, ast.While)
# A library's function with such a name probably picks a class by its arguments.
_FACTORY = re.compile(r"getattr|eval|instantiate|import_module|get|(create|build|make|get|load)_\w*(?<!dir)")
# A parameter or an attribute with such a name probably holds a function or a class.
_NAME_OF_CODE = re.compile(r"(?i)transforms?$|collat|_(fn|cls|class)$")
_FUNCTIONS_THAT_GIVE_NUMBERS = {"max", "min", "sum", "abs", "round", "len", "int", "float", "item"}
_USUAL_SETTINGS = {"args", "opt", "opts", "cfg", "config", "FLAGS", "environ", "getenv", "argv"}
_SELF = ("self", "cls")


class Origins:
    """Collects all that the expressions given to `add` are made from."""

    def __init__(self, program: Program, folder: str, files: list[str]) -> None:
        """A function's callers are looked for in `files`, and in every Python file under `folder`."""
        # These are the uses of each function whose parameter was followed.
        self.callers: list[ast.AST] = []
        # These are the loops whose variable was followed.
        self.loops: list[ast.For] = []
        # This is each piece of code that the trace passed through, without its numbers and strings.
        self.spellings: set[str] = set()
        # These are the names of all the variables, attributes, classes and functions that the trace met.
        self.names: set[str] = set()
        # These are the names of the classes, functions and methods that the traced code calls.
        self.called: set[str] = set()
        # These are the user's own classes that the trace met.
        self.classes: list[ast.ClassDef] = []
        # These are the installed packages that the trace met an import from.
        self.libraries: set[str] = set()
        self.has_settings = False

        self._program = program
        self._folder = folder
        self._files = files
        self._running: ast.stmt | None = None  # This statement is known to run, and so is its branch.
        # For each place where the source picks between objects, this has a name that the pick depends on.
        self._choices: list[str] = []
        # These are the names of the parameters and attributes that are given a setting.
        self._given_settings = set(_USUAL_SETTINGS)
        # For each function that the trace has entered through a call, this has that call.
        self._entered_by: dict[ast.AST, ast.Call] = {}
        # This has the outcome for everything that has been traced, so that nothing is traced twice.
        self._is_a_setting: dict[ast.AST | Global, bool] = {}

    @property
    def has_a_choice(self) -> bool:
        """True if the traced expressions may use other classes or functions in another call or run.

        That is so if the source picks between objects on the way, or if one of the user's classes branches on
        a value from a flag or a config file.
        """
        return bool(self.choices)

    @property
    def choices(self) -> list[str]:
        """For each choice, the name of a variable or a function that it depends on, or "" if it has none."""
        choices = list(self._choices)
        for kind in self.classes:
            choices += self._settings_tested_by(kind)
        return choices

    def add(self, node: ast.expr) -> bool:
        """Follows an expression back through the source, and records the code that its value is made from.

        It returns True if the value may be a setting, which is one that the source does not fix, such as a
        command-line flag.
        """
        self.spellings.add(" ".join(definitions.loose_words_of(node)))
        return self._trace(node)

    def add_one_branch(self, constructor: ast.Call) -> None:
        """Follows back a call as `add` does, given that the branch with this call is the one that runs.

        If that branch has just assigned a variable, such as `transform`, other branches' values do not count.
        """
        around = self._program.around(constructor)
        self._running = next(outer for outer in around if isinstance(outer, ast.stmt))
        self.add(constructor)

    def _assignment_just_before(self, node: ast.Name) -> ast.AST | None:
        """Returns the target that surely gave this variable its value, in the branch of `add_one_branch`."""
        if self._running is None:
            return None
        statement = next(outer for outer in self._program.around(node) if isinstance(outer, ast.stmt))
        if not isinstance(statement, ast.Assign | ast.Return):
            return None
        block = _block_with(self._running, self._parent_of(self._running))
        if statement not in block or _is_declared_elsewhere(node.id, self._program.scopes_around(node)[0]):
            return None
        binders = self.binders_of(node)
        if any(isinstance(inner, ast.NamedExpr | ast.comprehension) for inner in ast.walk(statement)):
            return None  # The statement itself may bind the name.
        for earlier in reversed(block[: block.index(statement)]):
            for inner in ast.walk(earlier):
                if inner in binders:
                    is_plain = isinstance(earlier, ast.Assign) and earlier.targets == [inner]
                    return inner if is_plain else None
        return None

    def _trace(self, node: ast.AST) -> bool:
        """Follows a node back through the source, once. Returns True if it may come from a flag or config."""
        if node not in self._is_a_setting:
            self._is_a_setting[node] = False  # This ends the recursion if a variable is defined by itself.
            self._is_a_setting[node] = self._trace_anew(node)
            if self._is_a_setting[node]:
                self.has_settings = True
        return self._is_a_setting[node]

    def _trace_anew(self, node: ast.AST) -> bool:
        """Follows a node back according to its kind. Returns True if it may come from a flag or config."""
        if isinstance(node, ast.Name):
            return self._trace_variable(node)
        if isinstance(node, ast.Attribute):
            return self._trace_attribute(node)
        if isinstance(node, ast.Call):
            return self._trace_call(node)
        if isinstance(node, ast.Lambda):
            return False
        has_a_setting = False
        for child in ast.iter_child_nodes(node):
            has_a_setting |= self._trace(child)
        if _chooses_between_objects(node, has_a_setting):
            self._choices.append(_deciding_name_in(node))
        return has_a_setting

    def _trace_variable(self, node: ast.Name) -> bool:
        """Follows a variable back to the innermost comprehension, function or module that binds it.

        It returns True if the value may come from a flag or a config file.
        """
        self.names.add(node.id)
        target = self._assignment_just_before(node)
        if target:
            self._trace_changes(node.id, self._program.scopes_around(node)[0])
            return self._trace_binder(node.id, target)
        for outer in self._program.around(node):
            for generator in getattr(outer, "generators", ()):
                if node.id in _names_in(generator.target):
                    if self._builds_a_loader_for_each_item(outer, node):
                        self._choices.append(node.id)
                    return self.add(generator.iter)
            if isinstance(outer, source.FunctionNode) and node.id in self._program.locals_of(outer):
                return self._trace_bindings(node.id, outer)
        file = self._program.file_of(node)
        return self._trace_global(Global(file, node.id))

    def _builds_a_loader_for_each_item(self, comprehension: ast.AST, variable: ast.Name) -> bool:
        """Returns True if the loader's call is inside this comprehension, and depends on its variable.

        A comprehension that only makes data has been entered from outside, so it is among the traced nodes.
        """
        return comprehension not in self._is_a_setting and variable.id != "_"

    def _trace_global(self, variable: Global) -> bool:
        """Follows a module's variable back. Returns True if it may come from a flag or a config file.

        One that a function declares `global` may hold anything.
        """
        module = self._program.tree_of(variable.file)
        is_a_setting = self._trace_bindings(variable.name, module)
        for node in ast.walk(module):
            if isinstance(node, ast.Global) and variable.name in node.names:
                is_a_setting = True
                if variable.name not in _USUAL_SETTINGS:
                    self._choices.append(variable.name)
        return is_a_setting

    def _trace_bindings(self, name: str, scope: Scope) -> bool:
        """Follows back everything that binds a variable in one scope, or that changes its object.

        It returns True if the value may come from a flag or a config file. If a branch or a loop decides
        which of several objects is bound, it records that the dataset may differ between runs.
        """
        variables = self._program.locals_of(scope)
        # A name that nothing binds may come from `import *`.
        binders = variables.get(name) or variables.get("*", [])
        is_a_setting = False
        for binder in binders:
            is_a_setting |= self._trace_binder(name, binder)
        has_several_values = len(binders) > 1 and not _import_the_same(name, binders)
        if has_several_values and any(self._is_conditional(binder) for binder in binders):
            if all(self._binds_a_literal(binder) for binder in binders):
                return True  # A choice between numbers or strings is like a flag.
            self._choices.append(name)
        if not is_a_setting:
            self._trace_changes(name, scope)
        return is_a_setting

    def _trace_changes(self, name: str, scope: Scope) -> None:
        """Follows back each statement that changes a variable's object, such as `steps.append(Flip())`.

        If one may add code in a branch or a loop, it records that the dataset may differ between runs.
        """
        for statement in nodes_in(scope):
            if not isinstance(statement, ast.Assign | ast.Expr) or not changes_the_object(statement, name):
                continue
            self.add(statement.value)
            if _may_be_code(statement.value) and self._is_conditional(statement):
                self._choices.append(name)

    def _trace_binder(self, name: str, binder: ast.AST) -> bool:
        """Follows back a parameter, an import, a definition or an assigned target that binds this name.

        It returns True if the value may come from a flag or a config file.
        """
        if isinstance(binder, ast.arg):
            return self._trace_parameter(binder)
        if isinstance(binder, Import):
            return self._trace_import(name, binder)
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

    def _trace_import(self, name: str, statement: Import) -> bool:
        """Follows a name into the module that it is imported from, unless that is a library's.

        It returns True if the value may come from a flag or a config file.
        """
        self.spellings.add(definitions.import_of(name, statement))
        for alias in statement.names:
            if alias.asname == name:
                self.names.add(alias.name)
        imported = self._program.imported_as(name, statement)
        if imported is None:
            self.libraries.update(packages_behind(name, statement))
        return self._trace_imported(imported)

    def _trace_imported(self, imported: Global | None) -> bool:
        """Follows back a variable of another of the user's modules. None stands for one of a library's.

        It returns True if the value may come from a flag or a config file.
        """
        if imported is None or not imported.name:
            return False
        if imported not in self._is_a_setting:
            self._is_a_setting[imported] = False  # Two modules may import a name from each other.
            self._is_a_setting[imported] = self._trace_global(imported)
        return self._is_a_setting[imported]

    def _trace_loop(self, loop: ast.For) -> bool:
        """Follows a loop's variable back, and returns True if it only counts epochs.

        An epoch's number picks no code, so it is treated like a flag's value. Any other loop, such as one
        over splits, is recorded as one that may build a different dataset in each turn.
        """
        self.add(loop.iter)
        if source.mentions_epochs(loop) and ast.unparse(loop.iter).startswith("range("):
            return True
        self.loops.append(loop)
        self._choices.append(_first_name_in(loop.target))
        return False

    def _trace_attribute(self, node: ast.Attribute) -> bool:
        """Follows `owner.name` back. Returns True if it may come from a flag or config, as `args.data` does.

        That is assumed unless the owner is `self`, a class, a module or a call, which can be followed
        further.
        """
        self.names.add(node.attr)
        owner = node.value
        if isinstance(owner, ast.Name) and owner.id in _SELF:
            return self._trace_member(node)
        for binder in self.binders_of(owner):
            if isinstance(binder, ast.ClassDef):
                return self._trace(owner)
            if isinstance(binder, Import):
                self._trace(owner)
                return self._trace_imported(self._global_named_by(node)) or node.attr in _USUAL_SETTINGS
        if isinstance(owner, ast.Call) or self._is_called(node):
            # A method such as `parse_args` returns settings.
            return self._trace(owner) or node.attr.startswith("parse_")
        if isinstance(owner, ast.Attribute) and self._is_from_an_import(node):
            return self._trace(owner) or self._trace_imported(self._global_named_by(node))
        if _NAME_OF_CODE.search(node.attr):
            self._choices.append(node.attr)
        return True

    def _trace_member(self, node: ast.Attribute) -> bool:
        """Follows `self.name` back to the assignments in its class.

        It returns True if the value may come from a flag or a config file, which is assumed if the class
        never assigns it.
        """
        classes = [outer for outer in self._program.around(node) if isinstance(outer, ast.ClassDef)]
        if not classes:
            return True
        assigned = []
        for other in ast.walk(classes[0]):
            if isinstance(other, Function) and other.name == node.attr:
                return False  # It is a method or a property.
            is_assigned = isinstance(other, ast.Attribute) and isinstance(other.ctx, ast.Store)
            if is_assigned and ast.unparse(other) == ast.unparse(node):
                assigned.append(other)
        if not assigned:
            return True

        is_a_setting = False
        for target in assigned:
            is_a_setting |= self._trace_binder(node.attr, target)
        # A placeholder such as `self.data = None` is no alternative.
        alternatives = [target for target in assigned if not self._binds_a_literal(target)]
        if len(alternatives) > 1:
            self._choices.append(node.attr)
        return is_a_setting

    def _trace_call(self, call: ast.Call) -> bool:
        """Follows back a call's callee and arguments, and what it returns if it is a function of the user's.

        It returns True if the result may come from a flag or a config file. If a factory such as `getattr` is
        given such a value, it records that the dataset may differ between runs.
        """
        self.called.add(source.name_of(call.func))
        has_a_setting = self._trace(call.func)
        callees = self.definitions_of(call.func)
        has_a_setting |= self._trace_arguments(call, callees)

        functions = [callee for callee in callees if isinstance(callee, Function)]
        if functions:
            returns_a_setting = False
            for function in functions:
                returns_a_setting |= self._trace_result(function, call)
            return returns_a_setting

        name = source.name_of(call.func)
        if has_a_setting and _FACTORY.fullmatch(name) and not _only_reads_a_setting(call):
            self._choices.append(name)
        if name in _USUAL_SETTINGS:
            return True
        # An object that is built from a setting is no setting itself, unless it is a path.
        is_a_class = name.lstrip("_")[:1].isupper()
        return has_a_setting and (not is_a_class or name == "Path")

    def _trace_arguments(self, call: ast.Call, callees: list[Function | ast.ClassDef]) -> bool:
        """Follows a call's arguments back. Returns True if any may come from a flag or a config file.

        It records the parameters that get such a value, to see later whether a class branches on them.
        """
        parameters = []
        for callee in callees:
            parameters += _positional_names(callee)
        has_a_setting = False
        for position, argument in enumerate(call.args):
            if self._trace(argument):
                has_a_setting = True
                if position < len(parameters):
                    self._given_settings.add(parameters[position])
        for keyword in call.keywords:
            if self._trace(keyword.value):
                has_a_setting = True
                if keyword.arg is None:
                    self._given_settings.update(parameters)  # `**settings` may fill any of them.
                else:
                    self._given_settings.add(keyword.arg)
        return has_a_setting

    def _trace_result(self, function: Function, call: ast.Call) -> bool:
        """Follows back what one of the user's functions returns to this call.

        It returns True if that may come from a flag or a config file. If the function has several returns, it
        records that the dataset may differ between runs.
        """
        self._entered_by.setdefault(function, call)
        returned = []
        for node in nodes_in(function):
            if isinstance(node, ast.Return) and node.value:
                returned.append(node.value)
        if len(returned) > 1:
            self._choices.append(function.name)
        is_a_setting = False
        for value in returned:
            is_a_setting |= self.add(value)
        return is_a_setting

    def _trace_parameter(self, parameter: ast.arg) -> bool:
        """Follows a parameter back to what its function's callers pass.

        It returns True if the value may come from a flag or a config file, which is assumed if the source
        does not show it. If callers may pass different code, it records that the dataset may differ.
        """
        function = self._program.scopes_around(parameter)[0]
        assert isinstance(function, source.FunctionNode)
        if parameter.arg in _SELF:
            return False
        if function in self._entered_by:
            uses: list[ast.AST] = [self._entered_by[function]]
        else:
            uses = list(self.uses_of(function))
            self.callers += uses

        is_unknown = not uses
        are_settings = []
        for use in uses:
            value = value_for(parameter, function, use)
            if value is None:
                is_unknown = True
            else:
                are_settings.append(self.add(value))
        # Several callers are a choice, unless each of them is known to pass only a setting.
        if len(uses) > 1 and (is_unknown or not all(are_settings)):
            self._choices.append(parameter.arg)
        if is_unknown and _NAME_OF_CODE.search(parameter.arg):
            self._choices.append(parameter.arg)
        return is_unknown or any(are_settings)

    def uses_of(self, function: source.FunctionNode) -> Iterator[ast.AST]:
        """Yields each call of a function, and each other place that names it, in any file of the project."""
        if isinstance(function, ast.Lambda):
            return
        name = function.name
        owner = self._program.scopes_around(function)[0]
        if isinstance(owner, ast.ClassDef) and name == "__init__":
            name = owner.name
        home = self._program.file_of(function)
        mentioning = self._program.files_that_mention(name, self._folder)
        for file in dict.fromkeys([home, *self._files, *mentioning]):
            yield from self._uses_in(file, name, home)

    def _uses_in(self, file: str, name: str, home: str) -> Iterator[ast.AST]:
        """Yields one file's uses of the function that has this name in the file `home`."""
        nodes = list(ast.walk(self._program.tree_of(file)))
        # Another file may have a different function of the same name.
        has_its_own = file != home and _has_a_function_named(name, nodes)
        if has_its_own and _module_name_of(home) not in self._program.text_of(file):
            return
        spellings = {name}
        for node in nodes:
            if isinstance(node, ast.alias) and node.name == name and node.asname:
                spellings.add(node.asname)

        for node in nodes:
            if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
                continue
            means_its_own = has_its_own and isinstance(node, ast.Name) and node.id == name
            if source.name_of(node) not in spellings or means_its_own:
                continue
            if self._is_called(node):
                yield self._parent_of(node)
            else:
                yield node

    def _settings_tested_by(self, kind: ast.ClassDef) -> list[str]:
        """Returns the names on which this class branches, of values that may come from a flag or a config."""
        settings = set(self._given_settings)
        for node in ast.walk(kind):
            # An assignment such as `self.mode = mode` passes the setting on to another name.
            if not isinstance(node, ast.Assign) or isinstance(node.value, ast.Call):
                continue
            if _names_in(node.value) & settings:
                settings.update(source.name_of(target) for target in node.targets)
        tested = []
        for node in ast.walk(kind):
            selector = _selector_of(node)
            if selector is not None:
                tested += sorted(_names_in(selector) & settings)
        return tested

    def binders_of(self, node: ast.expr) -> list[ast.AST]:
        """Returns the nodes that bind a variable. The list is empty for any other kind of expression."""
        if not isinstance(node, ast.Name):
            return []
        scopes = self._program.scopes_around(node)
        for scope in scopes:
            variables = self._program.locals_of(scope)
            if not isinstance(scope, ast.ClassDef) and node.id in variables:
                return variables[node.id]
        module = scopes[-1]
        return self._program.locals_of(module).get("*", [])

    def _is_from_an_import(self, node: ast.expr) -> bool:
        """Returns True if the first name of `a.b.c` is imported."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return any(isinstance(binder, Import) for binder in self.binders_of(node))

    def _global_named_by(self, node: ast.expr) -> Global | None:
        """Returns what an imported name or `module.name` stands for, if that is in the user's files."""
        if isinstance(node, ast.Attribute):
            owner = self._global_named_by(node.value)
            if owner is None or owner.name:
                return None  # The owner is not one of the user's modules.
            return self._program.member_of(owner, node.attr)
        for binder in self.binders_of(node):
            if isinstance(binder, Import):
                imported = self._program.imported_as(source.name_of(node), binder)
                if imported:
                    return imported
        return None

    def definitions_of(self, callee: ast.expr) -> list[Function | ast.ClassDef]:
        """Returns the user's functions and classes that a callee may be, following any chain of imports."""
        found: list[ast.AST] = list(self.binders_of(callee))
        if isinstance(callee, ast.Attribute) and ast.unparse(callee.value) in _SELF:
            for outer in self._program.around(callee):
                if isinstance(outer, ast.ClassDef):
                    found += self._program.locals_of(outer).get(callee.attr, [])
        queue = [self._global_named_by(callee)]
        for variable in queue:
            if variable is None:
                continue
            for statement in self._program.bindings_of(variable):
                found.append(statement)
                if isinstance(statement, Import):
                    original = self._program.imported_as(variable.name, statement)
                    if original not in queue:
                        queue.append(original)
        return [binder for binder in found if isinstance(binder, Function | ast.ClassDef)]

    def _parent_of(self, node: ast.AST) -> ast.AST:
        return next(self._program.around(node))

    def _is_called(self, node: ast.expr) -> bool:
        """Returns True if this expression is the callee of a call."""
        parent = self._parent_of(node)
        return isinstance(parent, ast.Call) and parent.func is node

    def _is_conditional(self, node: ast.AST) -> bool:
        """Returns True if the node is in a branch or a loop of its scope, other than `if __name__ == ...`."""
        for outer in self._program.around(node):
            if isinstance(outer, Scope):
                break
            is_the_main_guard = isinstance(outer, ast.If) and "__name__" in _names_in(outer.test)
            if isinstance(outer, _CONDITIONAL) and not is_the_main_guard:
                return True
        return False

    def _binds_a_literal(self, binder: ast.AST) -> bool:
        """Returns True if this target is assigned a literal, or is only annotated."""
        parent = self._parent_of(binder)
        if not isinstance(parent, ast.Assign | ast.AnnAssign):
            return False
        return parent.value is None or _is_a_literal(parent.value)


def _chooses_between_objects(node: ast.AST, has_a_setting: bool) -> bool:
    """Returns True for an expression that picks one of several objects, and not merely a number or a string.

    `has_a_setting` is True if some part of the expression may come from a flag or a config file.
    """
    if isinstance(node, ast.IfExp):
        return not (_is_a_literal(node.body) and _is_a_literal(node.orelse))
    if isinstance(node, ast.BoolOp):
        return not all(_is_a_literal(value) for value in node.values[1:])
    if isinstance(node, ast.Subscript):
        return not _is_a_literal(node.slice) and not isinstance(node.slice, ast.Slice)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        # `[Flip()] * args.flip` may be empty.
        return has_a_setting and _is_a_list_of_objects(node.left)
    if isinstance(node, ast.ListComp):
        # A setting may filter a list of transforms.
        return has_a_setting and any(_is_a_list_of_objects(generator.iter) for generator in node.generators)
    return False


def _block_with(statement: ast.stmt, parent: ast.AST) -> list[ast.stmt]:
    """Returns the statements of the parent's block that has this one, such as the `else` of an `if`."""
    for _, block in ast.iter_fields(parent):
        if isinstance(block, list) and statement in block:
            return block
    return []


def _is_declared_elsewhere(name: str, scope: Scope) -> bool:
    """Returns True if `global` or `nonlocal` lets another function assign this variable."""
    return any(isinstance(node, ast.Global | ast.Nonlocal) and name in node.names for node in ast.walk(scope))


def _import_the_same(name: str, binders: list[ast.AST]) -> bool:
    """Returns True if all that binds a name is one import that is repeated, such as `import os`."""
    origins = set()
    for binder in binders:
        if not isinstance(binder, Import):
            return False
        if any(alias.name == "*" for alias in binder.names):
            return False
        origins.add(definitions.import_of(name, binder))
    return len(origins) == 1


def _deciding_name_in(choice: ast.AST) -> str:
    """Returns a name that decides which object an expression picks, as `args.flip` may in a conditional."""
    if isinstance(choice, ast.IfExp):
        return _first_name_in(choice.test)
    if isinstance(choice, ast.Subscript):
        return _first_name_in(choice.slice)
    if isinstance(choice, ast.BinOp):
        return _first_name_in(choice.right)
    return _first_name_in(choice)


def _first_name_in(node: ast.AST) -> str:
    """Returns the first variable within a node, with its attributes as in `args.flip`, or else ""."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name | ast.Attribute) and re.fullmatch(r"[\w.]+", ast.unparse(inner)):
            return ast.unparse(inner)
    return ""


def _selector_of(node: ast.AST) -> ast.expr | None:
    """Returns the expression that decides which code this node runs, or None if it makes no choice."""
    if isinstance(node, ast.If | ast.IfExp):
        return node.test
    if isinstance(node, ast.Match):
        return node.subject
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript | ast.Call):
        return node.func  # This is a call such as `KINDS[name]()`.
    return None


def changes_the_object(statement: ast.Assign | ast.Expr, name: str) -> bool:
    """Returns True if the statement changes the object in a variable, and does not bind a variable anew."""
    if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
        return False
    for node in ast.walk(statement):
        for target in written_by(node):
            is_bound_anew = isinstance(target.node, ast.Name) and isinstance(target.node.ctx, ast.Store)
            if root_name_of(target.node) == name and not is_bound_anew:
                return True
    return False


def _only_reads_a_setting(call: ast.Call) -> bool:
    """Returns True for a lookup such as `config.get("root")`, which builds no object despite its name."""
    if source.name_of(call.func) != "get" or not call.args:
        return False
    return _is_a_literal(call.args[0])


def _may_be_code(value: ast.expr) -> bool:
    """Returns True if the value may be a transform or the like, unlike `max(best, accuracy)` or a number."""
    if isinstance(value, ast.Call) and source.name_of(value.func) in _FUNCTIONS_THAT_GIVE_NUMBERS:
        return False
    has_a_call = any(isinstance(node, ast.Call | ast.Lambda) for node in ast.walk(value))
    return has_a_call or isinstance(value, ast.Name)


def _is_a_literal(node: ast.expr) -> bool:
    """Returns True for a constant, an f-string, or an expression that has only numbers and strings."""
    return isinstance(node, ast.Constant | ast.JoinedStr) or not definitions.loose_words_of(node)


def _is_a_list_of_objects(node: ast.expr) -> bool:
    """Returns True for a list or a tuple that is written out and holds more than literals."""
    return isinstance(node, ast.List | ast.Tuple) and not _is_a_literal(node)


def _names_in(node: ast.AST) -> set[str]:
    """Returns the names of all the variables and attributes within a node."""
    return {source.name_of(inner) for inner in ast.walk(node) if isinstance(inner, ast.Name | ast.Attribute)}


def _has_a_function_named(name: str, nodes: Iterable[ast.AST]) -> bool:
    return any(isinstance(node, Function) and node.name == name for node in nodes)


def _module_name_of(file: str) -> str:
    """Returns the last name under which a file is imported. For an __init__.py, that is its folder's."""
    path = file.removesuffix(".py").removesuffix("__init__")
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def packages_behind(name: str, statement: Import) -> list[str]:
    """Returns the top-level packages from which an import statement takes this name."""
    if isinstance(statement, ast.ImportFrom):
        module = statement.module or ""
        return [module.split(".")[0]]
    packages = []
    for alias in statement.names:
        package = alias.name.split(".")[0]
        if name == (alias.asname or package):
            packages.append(package)
    return packages


def _positional_names(callee: source.FunctionNode | ast.ClassDef) -> list[str]:
    """Returns the parameters that a call of this function or class fills by position, without `self`."""
    if not isinstance(callee, ast.ClassDef):
        parameters = [*callee.args.posonlyargs, *callee.args.args]
        return [parameter.arg for parameter in parameters if parameter.arg not in _SELF]
    for member in callee.body:
        if isinstance(member, Function) and member.name == "__init__":
            return _positional_names(member)
    # A class without an __init__ may be a dataclass, whose fields are its parameters.
    return [source.name_of(member.target) for member in callee.body if isinstance(member, ast.AnnAssign)]


def value_for(parameter: ast.arg, function: source.FunctionNode, use: ast.AST) -> ast.expr | None:
    """Returns the expression that one use of a function gives a parameter, or None if the source hides it."""
    if not isinstance(use, ast.Call):
        return None
    has_star_args = any(isinstance(argument, ast.Starred) for argument in use.args)
    has_star_kwargs = any(keyword.arg is None for keyword in use.keywords)
    # A decorator, such as click's, may pass values of its own.
    is_decorated = bool(getattr(function, "decorator_list", None))

    given: dict[str | None, ast.expr | None] = {}
    if not (has_star_args or has_star_kwargs or is_decorated):
        given = _defaults_of(function)
    if not has_star_args:
        given.update(zip(_positional_names(function), use.args, strict=False))
    for keyword in use.keywords:
        given[keyword.arg] = keyword.value
    return given.get(parameter.arg)


def _defaults_of(function: source.FunctionNode) -> dict[str | None, ast.expr | None]:
    """Returns the default values of a function's parameters, by name."""
    arguments = function.args
    defaults: dict[str | None, ast.expr | None] = {}
    positional = [*arguments.posonlyargs, *arguments.args]
    # The defaults belong to the last of the positional parameters.
    for parameter, default in zip(reversed(positional), reversed(arguments.defaults), strict=False):
        defaults[parameter.arg] = default
    for parameter, keyword_default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        defaults[parameter.arg] = keyword_default
    return defaults
