"""Interprets a loop's statements in a rehearsal, along with the user's functions that they call.

A rehearsal is a dry run of a script's loops that only counts batches. A branch whose condition is unknown, as
in `if loss < best:`, is entered to see which loaders it reads. What it assigns is unknown afterwards, and its
`break` or `return` is not taken. So early stopping never ends a rehearsal.
"""

import ast
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from loadertune.analysis.source import LoopNode, definitions_of, name_of
from loadertune.script.inside.rehearsal.expressions import Expressions, operate, truth_of
from loadertune.script.inside.rehearsal.memory import Memory, Scope, as_plain
from loadertune.script.inside.rehearsal.stand_ins import UNKNOWN, Opaque, StandIn, Tally

_DEEPEST_CALL = 8
_MOST_IDLE_RUNS = 3  # A statement that has had no known effect this many times in a row is skipped.
_EXITS = ("exit", "quit", "_exit")


class LostTrack(Exception):
    """The number of iterations of a loop around the step cannot be worked out."""


class Exit(Exception):
    """The script would end here."""


class _Raised(Exit):
    """The script leaves its loops with an exception of its own, such as `StopTraining`."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(frozen=True)
class _Jump:
    """A `break`, `continue` or `return` that is on its way out to the loop or the call that handles it."""

    kind: type[ast.stmt]  # This is ast.Break, ast.Continue or ast.Return.
    value: Any = None


@dataclass(frozen=True)
class Position:
    """Where the real script is as the rehearsal begins."""

    loops: frozenset[LoopNode]  # The script is inside these loops.
    loop_over_batches: LoopNode | None  # This loop was taking its next item as the batch was asked for.
    counted: frozenset[ast.AugAssign]  # These statements have already run in the current iteration.


class Statements:
    """Interprets statements, without running the script's code or changing its objects."""

    def __init__(self, tally: Tally, memory: Memory, position: Position, folder: str, fuel: int) -> None:
        self.may_end_sooner = False  # True once a `break` or `return` under an unknown condition was skipped.
        self._tally = tally
        self._memory = memory
        self._position = position
        self._counted = set(position.counted)
        self._expressions = Expressions(tally, memory, self._call, folder, fuel)
        self._depth = 0
        self._decisions = 0
        self._idle_runs: Counter[ast.stmt] = Counter()
        self._visitors: dict[type, Callable[[Any, Scope], _Jump | None]] = {
            ast.Expr: self._simple_statement,
            ast.Assign: self._simple_statement,
            ast.AnnAssign: self._simple_statement,
            ast.AugAssign: self._simple_statement,
            ast.If: self._if,
            ast.For: self._for,
            ast.While: self._while,
            ast.With: self._with,
            ast.Try: self._try,
            ast.Return: self._return,
            ast.Raise: self._raise,
            ast.Break: lambda node, scope: _Jump(ast.Break),
            ast.Continue: lambda node, scope: _Jump(ast.Continue),
            ast.Global: lambda node, scope: scope.global_names.update(node.names),
        }

    def run(self, block: Sequence[ast.stmt], scope: Scope) -> _Jump | None:
        """Interpret statements in order, and return any `break`, `continue` or `return` that ends them.

        Kinds of statement that cannot affect the count of batches, such as imports, are skipped.
        """
        for statement in block:
            visit = self._visitors.get(type(statement))
            if visit is None:
                continue
            jump = visit(statement, scope)
            if jump:
                return jump
        return None

    def _effects(self) -> int:
        """Return a count that grows whenever the dry run does something that may affect the batches read.

        That is a use of a loader, the assignment of a known value, or a branch with a known condition. A
        statement that leaves the count unchanged can be skipped in later iterations.
        """
        return self._tally.events + self._memory.known_writes + self._decisions

    def _simple_statement(
        self, node: ast.Expr | ast.Assign | ast.AnnAssign | ast.AugAssign, scope: Scope
    ) -> None:
        """Interpret an assignment or a bare expression.

        Most statements only compute with tensors, which a dry run does not do. One that has neither used a
        loader nor produced a known value several times in a row is skipped from then on, to save time.
        """
        if self._idle_runs[node] >= _MOST_IDLE_RUNS:
            for target in _targets_of(node):
                self._expressions.assign(target, UNKNOWN, scope)
            return
        if isinstance(node, ast.AugAssign) and self._has_run_already(node, scope):
            return
        effects_before = self._effects()
        value = self._value_assigned(node, scope)
        for target in _targets_of(node):
            self._expressions.assign(target, value, scope)
        if self._effects() == effects_before:
            self._idle_runs[node] += 1
        else:
            self._idle_runs[node] = 0

    def _has_run_already(self, node: ast.AugAssign, scope: Scope) -> bool:
        """Return True, once, for a statement like `step += 1` that the real script has run in this iteration.

        The dry run begins in the middle of a real iteration, and repeats it from the top. The statement must
        still run again if it counts in a local variable of a function that the dry run has entered anew,
        since that variable starts afresh.
        """
        if node not in self._counted:
            return False
        self._counted.remove(node)
        is_local = isinstance(node.target, ast.Name) and node.target.id not in scope.global_names
        return scope.is_running or not is_local

    def _value_assigned(
        self, node: ast.Expr | ast.Assign | ast.AnnAssign | ast.AugAssign, scope: Scope
    ) -> Any:
        """Return the value that a simple statement computes. Raise Exit if it calls `exit` or `quit`."""
        if node.value is None:
            return UNKNOWN
        if isinstance(node.value, ast.Call) and name_of(node.value.func) in _EXITS:
            raise Exit
        value = self._expressions.value_of(node.value, scope)
        if isinstance(node, ast.AugAssign):
            old_value = self._expressions.value_of(node.target, scope)
            return operate(node.op, old_value, value)
        return value

    def _if(self, node: ast.If, scope: Scope) -> _Jump | None:
        """Interpret the branch that an `if` takes.

        If its condition is unknown, the first branch is tried, and the `else` branch too if the first used no
        loader.
        """
        truth = truth_of(self._expressions.value_of(node.test, scope))
        if truth is not None:
            self._decisions += 1
            branch = node.body if truth else node.orelse
            return self.run(branch, scope)
        events_before = self._tally.events
        self._run_uncertain(node.body, scope)
        if self._tally.events == events_before:
            self._run_uncertain(node.orelse, scope)
        return None

    def _run_uncertain(self, block: Sequence[ast.stmt], scope: Scope) -> None:
        """Interpret a block that the real script may or may not run, to count the loaders that it reads.

        The values that it changes become UNKNOWN, and its `break`, `return` or exit is noted but not taken.
        """
        outer_journal = self._memory.journal
        writes: list[Any] = []
        self._memory.journal = writes
        self._tally.doubts += 1
        try:
            jump = self.run(block, scope)
        except Exit:
            jump = _Jump(ast.Break)
        finally:
            self._memory.journal = outer_journal
            self._tally.doubts -= 1
        self._memory.forget(writes)
        if jump and jump.kind is ast.Return:
            scope.may_have_returned = True
        if jump and jump.kind is not ast.Continue:
            self.may_end_sooner = True

    def _for(self, node: ast.For, scope: Scope) -> _Jump | None:
        """Interpret a `for` loop.

        If we cannot tell what it iterates over, but the real script got its training batch from this loop, it
        is taken to iterate over the training loader.
        """
        iterable = self._expressions.value_of(node.iter, scope)
        items = self._expressions.items_of(iterable)
        if items is None and node is self._position.loop_over_batches:
            items = iter(StandIn(self._tally, self._tally.main))
        if items is None:
            self._expressions.assign(node.target, UNKNOWN, scope)
            self._run_loop_of_unknown_length(node, scope)
            return None
        iterations = self._assigning(items, node.target, scope)
        return self._iterate(node, iterations, scope)

    def _assigning(self, items: Iterator[Any], target: ast.expr, scope: Scope) -> Iterator[None]:
        """Assign each item to a loop's variable in turn, and yield once after each for the body to run.

        This is the `for` statement of the interpreter that dry-runs a script's loops to count its epochs.
        `as_plain` turns an item such as a NumPy integer into a built-in value.
        """
        for item in items:
            self._expressions.assign(target, as_plain(item), scope)
            yield

    def _while(self, node: ast.While, scope: Scope) -> _Jump | None:
        """Interpret a `while` loop."""
        iterations = self._while_true(node, scope)
        return self._iterate(node, iterations, scope)

    def _while_true(self, node: ast.While, scope: Scope) -> Iterator[None]:
        """Yield once for each iteration of a `while` loop, as long as its condition is known to be true."""
        while True:
            truth = truth_of(self._expressions.value_of(node.test, scope))
            if truth is None:
                self._run_loop_of_unknown_length(node, scope)
            if not truth:
                return
            yield
            if node not in self._position.loops and isinstance(node.test, ast.Constant):
                return  # Such a `while True` retries or polls, and its way out is seldom known.

    def _run_loop_of_unknown_length(self, node: LoopNode, scope: Scope) -> None:
        """Interpret the body of a loop whose number of iterations is unknown, once, as if it might not run.

        Raise LostTrack if the loop reads training batches, since the length of the run then cannot be known.
        """
        batches_before = self._tally.main_batches
        self._run_uncertain(node.body, scope)
        has_read_the_main_loader = self._tally.main_batches > batches_before
        is_around_the_fetch = node in self._position.loops and not batches_before
        if has_read_the_main_loader or is_around_the_fetch:
            raise LostTrack

    def _iterate(self, node: LoopNode, iterations: Iterator[None], scope: Scope) -> _Jump | None:
        """Interpret a loop's body once for each item of `iterations`, obeying `break` and `return`."""
        for _ in iterations:
            self._expressions.use_fuel()
            jump = self.run(node.body, scope)
            if jump and jump.kind is ast.Break:
                return None
            if jump and jump.kind is ast.Return:
                return jump
        return self.run(node.orelse, scope)

    def _with(self, node: ast.With, scope: Scope) -> _Jump | None:
        """Interpret a `with` block.

        A name after `as` gets the expression's own value, as for a progress bar.
        """
        for item in node.items:
            if item.optional_vars:
                value = self._expressions.value_of(item.context_expr, scope)
                self._expressions.assign(item.optional_vars, value, scope)
        return self.run(node.body, scope)

    def _try(self, node: ast.Try, scope: Scope) -> _Jump | None:
        """Interpret a `try` statement.

        The only exceptions in a dry run are StopIteration from an iterator, and those that the script raises
        itself.
        """
        try:
            jump = self.run(node.body, scope) or self.run(node.orelse, scope)
        except (StopIteration, _Raised) as error:
            name = error.name if isinstance(error, _Raised) else "StopIteration"
            handlers = [handler for handler in node.handlers if _catches(handler, name)]
            if not handlers:
                raise
            jump = self.run(handlers[0].body, scope)
        return self.run(node.finalbody, scope) or jump

    def _raise(self, node: ast.Raise, scope: Scope) -> None:
        """Interpret a `raise` that is used to leave the loops, such as `raise StopTraining`.

        A `raise` of an ordinary error is skipped, since a script that trains does not really reach it.
        """
        raised = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
        name = name_of(raised) if raised else ""
        is_an_error = name in ("", "Exception") or name.endswith("Error") or name.islower()
        if not is_an_error and not scope.may_have_returned:
            raise _Raised(name)

    def _return(self, node: ast.Return, scope: Scope) -> _Jump:
        """Interpret a `return` statement, as a jump that carries the returned value."""
        if node.value is None:
            return _Jump(ast.Return)
        value = self._expressions.value_of(node.value, scope)
        return _Jump(ast.Return, value)

    def _call(self, function: FunctionType, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Interpret the source of one of the user's functions, and return its result, or UNKNOWN."""
        definitions = definitions_of(function.__code__)
        if len(definitions) != 1 or self._depth >= _DEEPEST_CALL:
            return UNKNOWN
        variables = _variables_on_entry(function, arguments, keywords)
        scope = Scope(function.__code__.co_filename, variables, function.__globals__)
        body = definitions[0].body
        if not isinstance(body, list):
            body = [ast.Return(body)]  # The body of a lambda is one expression.
        self._depth += 1
        try:
            jump = self.run(body, scope)
        finally:
            self._depth -= 1
        if scope.may_have_returned or jump is None:
            return UNKNOWN
        if not isinstance(jump.value, Opaque):
            self._decisions += 1
        return jump.value


def _targets_of(node: ast.stmt) -> Sequence[ast.expr]:
    """Return the targets that a statement assigns to. A bare expression has none."""
    if isinstance(node, ast.Assign):
        return node.targets
    if isinstance(node, ast.AnnAssign | ast.AugAssign):
        return [node.target]
    return ()


def _catches(handler: ast.ExceptHandler, name: str) -> bool:
    """Return True if an `except` clause catches the exception of this name, judging by its text."""
    caught = ast.unparse(handler.type) if handler.type else "Exception"
    return name in caught or caught in ("Exception", "BaseException")


def _variables_on_entry(
    function: FunctionType, arguments: list[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    """Return a function's local variables at the start of a call: its arguments, defaults and closure.

    Its other local variables are UNKNOWN.
    """
    code = function.__code__
    variables: dict[str, Any] = dict.fromkeys((*code.co_varnames, *code.co_cellvars), UNKNOWN)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = as_plain(cell.cell_contents)
        except ValueError:  # The enclosing function has not assigned it yet.
            variables[name] = UNKNOWN
    try:
        bound = inspect.signature(function).bind_partial(*arguments, **keywords)
    except TypeError:
        return variables
    bound.apply_defaults()
    return variables | bound.arguments
