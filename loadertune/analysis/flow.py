"""Tells from source whether a changing value, such as a counter, can have an effect on the samples.

A counter that switches to larger images after 5,000 batches looks just like one that is only logged, for as
long as we can afford to watch. So we follow it through the code. Whatever is computed from the value is
*affected*, and so is whatever is done only when an affected condition holds. The value reaches the samples if
a function that hands samples on returns or yields something affected.

Everything goes by name, and the order of statements is ignored, so the search errs towards "it can".
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType

from loadertune.analysis import source
from loadertune.analysis.effects import written_by

# These calls report, wait or tidy up, and change no sample.
_HARMLESS_CALLS = {
    *("print", "log", "debug", "info", "warn", "warning", "error", "exception", "critical"),
    *("write", "flush", "set_description", "set_postfix", "add_scalar"),
    *("sleep", "close", "collect", "empty_cache", "cache_clear"),
}
# These calls only remove or reorder a container's entries.
_DROPPING_CALLS = {"clear", "pop", "popitem", "popleft", "remove", "discard", "move_to_end"}
_SEEDING_CALLS = {"seed", "manual_seed", "setstate", "set_state", "set_rng_state"}
_EMPTY_CONTAINERS = {"dict", "list", "set", "OrderedDict", "deque"}
# These calls return parts of a container, and not new values.
_GIVE_PARTS = {"get", "setdefault", "values", "items", "enumerate", "zip", "reversed"}
_EXITS = (ast.Return, ast.Break, ast.Continue)


@dataclass(frozen=True)
class SampleCode:
    """The functions that make samples, and what is known about the state that they keep."""

    functions: tuple[CodeType, ...]
    # These are the entry points, such as `__getitem__`. What they return or yield goes into a sample.
    entries: frozenset[CodeType]
    caches: frozenset[str] = frozenset()  # Filling or emptying these changes no sample.
    handles: frozenset[str] = frozenset()  # Opening these again changes no sample.

    @property
    def nodes(self) -> list[ast.AST]:
        """All the nodes of the functions' syntax trees."""
        nodes: list[ast.AST] = []
        for code in self.functions:
            for definition in source.definitions_of(code):
                nodes += ast.walk(definition)
        return nodes


def reaches_samples(name: str, is_a_variable: bool, code: SampleCode) -> bool:
    """Returns True if the value of this attribute or variable can affect a sample that `code` makes.

    `name` is an attribute's name, unless `is_a_variable` says that it is a global or a closure's variable. If
    a function without source mentions the name, the answer is True.
    """
    for function in code.functions:
        mentions_it = name in (*function.co_names, *function.co_freevars)
        if mentions_it and not source.definitions_of(function):
            return True
    return _Search(name, is_a_variable, code).run()


def assignment_reaches_samples(target: ast.expr, function: CodeType) -> bool:
    """Returns True if what a function assigns to this target can go into what it yields or returns."""
    code = SampleCode((function,), entries=frozenset({function}))
    search = _Search("", is_a_variable=False, code=code)
    search.begin_with(target)
    return search.run()


@dataclass(eq=False)
class _Function:
    """One function that loads samples, and which of its values are known to depend on the followed value."""

    node: source.FunctionNode
    is_an_entry: bool
    local_names: set[str]
    affected_locals: set[str]
    is_called_conditionally: bool = False  # True if an affected condition decides whether it runs.
    changes_its_arguments: bool = False  # True if it stores something affected in one of them.

    @functools.cached_property
    def origins(self) -> dict[str, list[ast.expr]]:
        """Maps each local variable to the variables and attributes that it may be an alias or a part of."""
        origins: dict[str, list[ast.expr]] = defaultdict(list)
        for node in ast.walk(self.node):
            if isinstance(node, ast.Assign):
                targets = node.targets
                value = node.value
            elif isinstance(node, ast.For):
                targets = [node.target]
                value = node.iter
            else:
                continue
            for target in targets:
                for name in ast.walk(target):
                    if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                        origins[name.id] += objects_behind(value)
        return origins

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>")


class _Search:
    """Follows one value through the sample code, to see whether it can affect a sample.

    Whatever is computed from the value is *affected*, and so is whatever is done only under an affected
    condition. The search visits all the functions repeatedly, until nothing more becomes affected.
    """

    def __init__(self, name: str, is_a_variable: bool, code: SampleCode) -> None:
        self._code = code
        # These three hold the names of the affected attributes, of the affected globals and closure
        # variables, and of the functions whose results are affected.
        self._attributes = {name}  # A global is an attribute too, of its module.
        self._variables = {name} if is_a_variable else set()
        self._results: set[str] = set()
        self._has_reached_samples = False
        self._functions: dict[str, list[_Function]] = defaultdict(list)
        for function_code in code.functions:
            for node in source.definitions_of(function_code):
                local_names = {*function_code.co_varnames, *function_code.co_cellvars}
                # A default argument is a local variable whose value outlives the call.
                affected_locals = self._variables & source.parameters_of(node)
                function = _Function(node, function_code in code.entries, local_names, affected_locals)
                self._functions[function.name].append(function)

    def begin_with(self, target: ast.expr) -> None:
        """Makes an assignment's target the value to follow, by marking it as affected in every function."""
        for function in self._all_functions():
            self._affect(target, function)

    def run(self) -> bool:
        """Returns True if the value being followed, such as a counter, can affect a sample.

        It visits the code again and again, until nothing more is found to depend on that value.
        """
        functions = self._all_functions()
        while not self._has_reached_samples:
            count_before = self._count_affected(functions)
            for function in functions:
                self._visit_function(function)
            if self._count_affected(functions) == count_before:
                break
        return self._has_reached_samples

    def _all_functions(self) -> list[_Function]:
        """Returns all the functions that are being searched, as one list."""
        functions = []
        for with_one_name in self._functions.values():
            functions += with_one_name
        return functions

    def _count_affected(self, functions: list[_Function]) -> int:
        """Returns how many things are known to depend on the value being followed, such as a counter.

        The search ends when this stops growing.
        """
        count = len(self._attributes) + len(self._variables) + len(self._results)
        for function in functions:
            count += len(function.affected_locals)
            if function.is_called_conditionally:
                count += 1
            if function.changes_its_arguments:
                count += 1
        return count

    def _visit_function(self, function: _Function) -> None:
        """Marks whatever in a function depends on the value being followed, such as a counter."""
        node = function.node
        if isinstance(node, ast.Lambda):
            self._visit_statement(ast.Return(node.body), function, conditional=False)
        else:
            self._visit_block(node.body, function, function.is_called_conditionally)

    def _visit_block(self, block: list[ast.stmt], function: _Function, conditional: bool) -> bool:
        """Marks whatever in these statements depends on the value being followed, such as a counter.

        `conditional` is True if that value decides whether the block runs. Returns True if it can make the
        block exit early, so that it also decides whether the code after the block runs.
        """
        may_leave = False
        for statement in block:
            if self._visit_statement(statement, function, conditional or may_leave):
                may_leave = True
        return may_leave

    def _visit_statement(self, statement: ast.stmt, function: _Function, conditional: bool) -> bool:
        """Marks what one statement assigns, changes or returns, if it uses the value being followed.

        That value is state such as a counter. `conditional` is True if it decides whether the statement runs,
        which affects the outputs too. Returns True if it can make the statement `return`, `break` or
        `continue`.
        """
        expressions = _own_expressions(statement)
        is_affected = any(self._is_affected(expression, function) for expression in expressions)
        for expression in expressions:
            self._visit_expression(expression, function, conditional)

        if isinstance(statement, ast.Return) or _stops_the_iteration(statement):
            if is_affected or conditional:
                self._affect_the_result(function)
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            self._visit_bare_call(statement.value, function, conditional)
        elif is_affected or conditional:
            for target in _targets_of(statement):
                self._visit_write(target, statement, function, is_affected)

        may_leave = conditional and isinstance(statement, _EXITS)
        decides = is_affected and not isinstance(statement, ast.With)
        for block in _inner_blocks(statement):
            if self._visit_block(block, function, conditional or decides):
                may_leave = True
        return may_leave

    def _visit_expression(self, expression: ast.expr, function: _Function, conditional: bool) -> None:
        """Follows a value, such as a counter, through an expression's yields, `:=` assignments and calls.

        `conditional` is True if that value decides whether the expression is evaluated.
        """
        for node in ast.walk(expression):
            if isinstance(node, ast.Yield | ast.YieldFrom):
                if conditional or self._is_affected(node, function):
                    self._affect_the_result(function)
            elif isinstance(node, ast.NamedExpr):
                if conditional or self._is_affected(node.value, function):
                    self._affect(node.target, function)
            elif isinstance(node, ast.Call):
                self._visit_call(node, function, conditional)

    def _visit_call(self, call: ast.Call, function: _Function, conditional: bool) -> None:
        """Follows a value, such as a counter, into each of the user's functions with the called name.

        If such a function stores the value in an argument, the caller's arguments become affected too.
        `conditional` is True if the value decides whether the call is made.
        """
        has_affected_arguments = self._has_affected_arguments(call, function)
        for callee in self._functions.get(source.name_of(call.func), ()):
            if conditional:
                callee.is_called_conditionally = True
            if has_affected_arguments:
                callee.affected_locals |= source.parameters_of(callee.node) - {"self", "cls"}
            if callee.changes_its_arguments:
                for argument in _arguments_of(call):
                    self._affect_in_place(argument, function)

    def _visit_bare_call(self, call: ast.Call, function: _Function, conditional: bool) -> None:
        """Marks what a call statement, such as `rows.append(x)`, changes as depending on the followed value.

        That applies if an argument depends on the value, or if the value decides whether the call is made
        (`conditional`). The call's result is not used, so it must be there to change its object or its
        arguments. Seeding a random generator in such a call counts as affecting the samples.
        """
        name = source.name_of(call.func)
        has_affected_arguments = self._has_affected_arguments(call, function)
        if name in _HARMLESS_CALLS or not (conditional or has_affected_arguments):
            return
        if name in _SEEDING_CALLS:
            self._has_reached_samples = True
            return
        stores_something_affected = has_affected_arguments and name not in _DROPPING_CALLS
        for target in self._changed_by(call):
            is_a_cache = source.name_of(without_indexing(target)) in self._code.caches
            if stores_something_affected or not is_a_cache:
                self._affect_in_place(target, function)

    def _changed_by(self, call: ast.Call) -> list[ast.expr]:
        """Returns the expressions that a call may change in place.

        Nothing is guessed for a call of the user's own function, since the search visits that function.
        """
        known_targets = [target.node for target in written_by(call)]
        if not isinstance(call.func, ast.Attribute) or call.func.attr in self._functions:
            return known_targets
        if known_targets:
            return [call.func.value, *known_targets]
        # An unknown method, such as `rng.jitter(sample)`, may change its object or any argument.
        return [call.func.value, *call.args]

    def _visit_write(
        self, target: ast.expr, statement: ast.stmt, function: _Function, has_affected_value: bool
    ) -> None:
        """Marks the target of a write as depending on the value being followed, such as a counter.

        A write that only maintains a cache or reopens a handle is ignored, since it changes no sample.
        """
        if self._is_housekeeping(target, statement, has_affected_value):
            return
        if isinstance(statement, ast.AugAssign):
            self._affect_in_place(target, function)
        else:
            self._affect(target, function)

    def _is_housekeeping(self, target: ast.expr, statement: ast.stmt, has_affected_value: bool) -> bool:
        """Returns True for a write that only reopens a handle, or fills or empties a cache.

        Such a write changes no sample. `has_affected_value` is True if the statement uses the followed value.
        """
        name = source.name_of(without_indexing(target))
        is_a_handle = name in self._code.handles
        if not is_a_handle and name not in self._code.caches:
            return False
        value = getattr(statement, "value", None)  # A `del` statement has none.
        if value is None or _is_empty(value):
            return True
        is_an_entry = isinstance(target, ast.Subscript)
        return (is_a_handle or is_an_entry) and not has_affected_value

    def _affect(self, target: ast.expr, function: _Function) -> None:
        """Marks an assignment's target as depending on the value being followed, such as a counter."""
        if isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._affect(part, function)
        elif isinstance(target, ast.Starred):
            self._affect(target.value, function)
        elif isinstance(target, ast.Subscript):
            self._affect_in_place(target.value, function)
        elif isinstance(target, ast.Attribute):
            self._attributes.add(target.attr)
            if isinstance(target.value, ast.Name) and target.value.id in function.local_names:
                self._affect_in_place(target.value, function)  # This may be the sample itself.
        elif isinstance(target, ast.Name) and target.id in function.local_names:
            function.affected_locals.add(target.id)
        elif isinstance(target, ast.Name):
            self._variables.add(target.id)

    def _affect_in_place(self, changed: ast.expr, function: _Function) -> None:
        """Marks an object that is changed in place, and its aliases, as depending on the followed value.

        If it is an argument of an entry point, such as a transform's input, the value has reached the
        samples.
        """
        waiting = [without_indexing(changed)]
        followed = {"self", "cls"}
        for holder in waiting:  # The list grows as variables are traced to their origins.
            if isinstance(holder, ast.Attribute):
                self._affect(holder, function)
            elif isinstance(holder, ast.Name) and holder.id not in followed:
                followed.add(holder.id)
                self._affect(holder, function)
                waiting += function.origins.get(holder.id, [])
                # A default argument such as `seen=[]` is the function's own state, and not its caller's.
                is_its_own_state = holder.id in self._variables
                if holder.id in source.parameters_of(function.node) and not is_its_own_state:
                    function.changes_its_arguments = True
                    if function.is_an_entry:
                        self._has_reached_samples = True

    def _affect_the_result(self, function: _Function) -> None:
        """Marks a function's result as depending on the value being followed, such as a counter.

        For an entry point such as `__getitem__`, that result is a sample.
        """
        self._results.add(function.name)
        if function.is_an_entry:
            self._has_reached_samples = True

    def _has_affected_arguments(self, call: ast.Call, function: _Function) -> bool:
        """Returns True if any argument of the call depends on the value that is being followed."""
        return any(self._is_affected(argument, function) for argument in _arguments_of(call))

    def _is_affected(self, node: ast.AST, function: _Function) -> bool:
        """Returns True if the expression depends on the value being followed, such as a counter."""
        if isinstance(node, ast.Name):
            if node.id in function.affected_locals:
                return True
            is_not_local = node.id not in function.local_names
            return is_not_local and (node.id in self._variables or node.id in self._results)
        if isinstance(node, ast.Attribute) and (node.attr in self._attributes or node.attr in self._results):
            return True
        return any(self._is_affected(child, function) for child in ast.iter_child_nodes(node))


def _arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def objects_behind(value: ast.expr) -> list[ast.expr]:
    """Returns the variables and attributes that an expression is an alias or a part of.

    For `self.pools.get(label)`, that is `self.pools`. An expression that computes a new value gives [].
    """
    value = without_indexing(value)
    if isinstance(value, ast.Name | ast.Attribute):
        return [value]
    parts: list[ast.expr] = []
    if isinstance(value, ast.Tuple):
        parts = value.elts
    elif isinstance(value, ast.Call) and source.name_of(value.func) in _GIVE_PARTS:
        parts = value.args
        if isinstance(value.func, ast.Attribute):
            parts = [value.func.value]
    behind = []
    for part in parts:
        behind += objects_behind(part)
    return behind


def _own_expressions(statement: ast.stmt) -> list[ast.expr]:
    """Returns what a statement evaluates, without its inner blocks and without the names that it assigns."""
    if isinstance(statement, ast.With):
        return [item.context_expr for item in statement.items]
    expressions = []
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.Subscript) and not isinstance(child.ctx, ast.Load):
            expressions.append(child.slice)
        elif isinstance(child, ast.expr):
            is_a_target = isinstance(getattr(child, "ctx", None), ast.Store | ast.Del)
            if not is_a_target:
                expressions.append(child)
    return expressions


def _targets_of(statement: ast.stmt) -> list[ast.expr]:
    """Returns the expressions that a statement assigns to or deletes."""
    if isinstance(statement, ast.Assign | ast.Delete):
        return statement.targets
    if isinstance(statement, ast.AugAssign | ast.AnnAssign | ast.For):
        return [statement.target]
    if isinstance(statement, ast.With):
        return [item.optional_vars for item in statement.items if item.optional_vars]
    return []


def _inner_blocks(statement: ast.stmt) -> Iterable[list[ast.stmt]]:
    """Yields each list of statements directly inside a statement, such as the branches of an `if`."""
    for name in ("body", "orelse", "finalbody"):
        yield getattr(statement, name, [])
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause.body


def without_indexing(node: ast.expr) -> ast.expr:
    """Returns an expression without its trailing indexing, such as `self.pools` for `self.pools[i][0]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node


def _stops_the_iteration(statement: ast.stmt) -> bool:
    """Returns True for `raise StopIteration`, by which a `__next__` ends an epoch."""
    return isinstance(statement, ast.Raise) and "StopIteration" in ast.unparse(statement)


def _is_empty(value: ast.expr) -> bool:
    """Returns True for None, and for a new container with nothing in it."""
    if isinstance(value, ast.Call):
        return source.name_of(value.func) in _EMPTY_CONTAINERS and not value.args
    return ast.unparse(value) in ("None", "{}", "[]")


def ignores_its_index(getitem: CodeType) -> bool:
    """Returns True if a `__getitem__` never uses the index that it is given."""
    definitions = source.definitions_of(getitem)
    if getitem.co_argcount != 2 or not definitions:
        return False
    index = getitem.co_varnames[1]
    return not any(isinstance(node, ast.Name) and node.id == index for node in ast.walk(definitions[0]))
