"""Goes through a loop's statements in a rehearsal, and into the user's functions that they call.

A branch whose condition is unknown, as in `if loss < best:`, is entered to see which loaders it reads. What
it assigns is unknown afterwards, and its `break` or `return` is not taken. So early stopping never stops.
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
_IDLE_TURNS = 3  # A statement that has had no known effect this many times in a row is no longer worked out.
_EXITS = ("exit", "quit", "_exit")


class LostTrack(Exception):
    """The number of turns of a loop around the step cannot be worked out."""


class Exit(Exception):
    """The script would end here."""


class _Raised(Exit):
    """The script leaves its loops with an exception of its own, such as `StopTraining`."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(frozen=True)
class _Jump:
    kind: type[ast.stmt]  # This is ast.Break, ast.Continue or ast.Return.
    value: Any = None


@dataclass(frozen=True)
class Position:
    """Where the real script is as the rehearsal begins."""

    loops: frozenset[LoopNode]  # These are around it.
    loop_over_batches: LoopNode | None  # This one was taking its next item as the batch was asked for.
    counted: frozenset[ast.AugAssign]  # These have already run in the present turn of those loops.


class Statements:
    def __init__(self, tally: Tally, memory: Memory, position: Position, folder: str, fuel: int) -> None:
        self.may_end_sooner = False  # True once a way out of a loop was passed by for an unknown condition.
        self._tally = tally
        self._memory = memory
        self._position = position
        self._counted = set(position.counted)
        self._expressions = Expressions(tally, memory, self._call, folder, fuel)
        self._depth = 0
        self._decisions = 0
        self._idle_turns: Counter[ast.stmt] = Counter()
        self._visitors: dict[type, Callable[[Any, Scope], _Jump | None]] = {
            ast.Expr: self._simple,
            ast.Assign: self._simple,
            ast.AnnAssign: self._simple,
            ast.AugAssign: self._simple,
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
        for statement in block:
            visit = self._visitors.get(type(statement))
            jump = visit(statement, scope) if visit else None
            if jump:
                return jump
        return None

    def _effects(self) -> int:
        return self._tally.events + self._memory.known_writes + self._decisions

    def _simple(self, node: ast.Expr | ast.Assign | ast.AnnAssign | ast.AugAssign, scope: Scope) -> None:
        """Most statements only compute with tensors. Passing over those keeps a long rehearsal quick."""
        if self._idle_turns[node] >= _IDLE_TURNS:
            for target in _targets_of(node):
                self._expressions.assign(target, UNKNOWN, scope)
            return
        if isinstance(node, ast.AugAssign) and self._has_run_already(node, scope):
            return
        effects_before = self._effects()
        value = self._value_assigned(node, scope)
        for target in _targets_of(node):
            self._expressions.assign(target, value, scope)
        self._idle_turns[node] = self._idle_turns[node] + 1 if self._effects() == effects_before else 0

    def _has_run_already(self, node: ast.AugAssign, scope: Scope) -> bool:
        """A function that the rehearsal enters anew has fresh local variables, which have counted nothing."""
        if node not in self._counted:
            return False
        self._counted.remove(node)
        is_local = isinstance(node.target, ast.Name) and node.target.id not in scope.global_names
        return scope.is_running or not is_local

    def _value_assigned(
        self, node: ast.Expr | ast.Assign | ast.AnnAssign | ast.AugAssign, scope: Scope
    ) -> Any:
        if node.value is None:
            return UNKNOWN
        if isinstance(node.value, ast.Call) and name_of(node.value.func) in _EXITS:
            raise Exit
        value = self._expressions.value_of(node.value, scope)
        if isinstance(node, ast.AugAssign):
            return operate(node.op, self._expressions.value_of(node.target, scope), value)
        return value

    def _if(self, node: ast.If, scope: Scope) -> _Jump | None:
        truth = truth_of(self._expressions.value_of(node.test, scope))
        if truth is not None:
            self._decisions += 1
            return self.run(node.body if truth else node.orelse, scope)
        events_before = self._tally.events
        self._perhaps(node.body, scope)
        if self._tally.events == events_before:
            self._perhaps(node.orelse, scope)
        return None

    def _perhaps(self, block: Sequence[ast.stmt], scope: Scope) -> None:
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
        items = self._expressions.items_of(self._expressions.value_of(node.iter, scope))
        if items is None and node is self._position.loop_over_batches:
            items = iter(StandIn(self._tally, self._tally.main))
        if items is None:
            self._expressions.assign(node.target, UNKNOWN, scope)
            self._unknown_turns(node, scope)
            return None
        return self._turns(node, self._assigning(items, node.target, scope), scope)

    def _assigning(self, items: Iterator[Any], target: ast.expr, scope: Scope) -> Iterator[None]:
        for item in items:
            self._expressions.assign(target, as_plain(item), scope)
            yield

    def _while(self, node: ast.While, scope: Scope) -> _Jump | None:
        def while_it_holds() -> Iterator[None]:
            while truth := truth_of(self._expressions.value_of(node.test, scope)):
                yield
                if node not in self._position.loops and isinstance(node.test, ast.Constant):
                    return  # This one retries or polls, and its way out is seldom known.
            if truth is None:
                self._unknown_turns(node, scope)

        return self._turns(node, while_it_holds(), scope)

    def _unknown_turns(self, node: LoopNode, scope: Scope) -> None:
        batches_before = self._tally.main_batches
        self._perhaps(node.body, scope)
        has_read_the_main_loader = self._tally.main_batches > batches_before
        is_around_the_fetch = node in self._position.loops and not batches_before
        if has_read_the_main_loader or is_around_the_fetch:
            raise LostTrack

    def _turns(self, node: LoopNode, turns: Iterator[None], scope: Scope) -> _Jump | None:
        for _ in turns:
            self._expressions.use_fuel()
            jump = self.run(node.body, scope)
            if jump and jump.kind is ast.Break:
                return None
            if jump and jump.kind is ast.Return:
                return jump
        return self.run(node.orelse, scope)

    def _with(self, node: ast.With, scope: Scope) -> _Jump | None:
        for item in node.items:
            if item.optional_vars:
                value = self._expressions.value_of(item.context_expr, scope)
                self._expressions.assign(item.optional_vars, value, scope)
        return self.run(node.body, scope)

    def _try(self, node: ast.Try, scope: Scope) -> _Jump | None:
        """A rehearsal knows only of an iterator that has run out, and of what the script raises itself."""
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
        """An error is passed over, since a script that trains does not really come to it."""
        raised = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
        name = name_of(raised) if raised else ""
        is_an_error = name in ("", "Exception") or name.endswith("Error") or name.islower()
        if not is_an_error and not scope.may_have_returned:
            raise _Raised(name)

    def _return(self, node: ast.Return, scope: Scope) -> _Jump:
        return _Jump(ast.Return, self._expressions.value_of(node.value, scope) if node.value else None)

    def _call(self, function: FunctionType, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        definitions = definitions_of(function.__code__)
        if len(definitions) != 1 or self._depth >= _DEEPEST_CALL:
            return UNKNOWN
        variables = _variables_on_entry(function, arguments, keywords)
        scope = Scope(function.__code__.co_filename, variables, function.__globals__)
        body = definitions[0].body
        self._depth += 1
        try:
            jump = self.run(body if isinstance(body, list) else [ast.Return(body)], scope)
        finally:
            self._depth -= 1
        if scope.may_have_returned or jump is None:
            return UNKNOWN
        if not isinstance(jump.value, Opaque):
            self._decisions += 1
        return jump.value


def _targets_of(node: ast.stmt) -> Sequence[ast.expr]:
    if isinstance(node, ast.Assign):
        return node.targets
    return [node.target] if isinstance(node, ast.AnnAssign | ast.AugAssign) else ()


def _catches(handler: ast.ExceptHandler, name: str) -> bool:
    caught = ast.unparse(handler.type) if handler.type else "Exception"
    return name in caught or caught in ("Exception", "BaseException")


def _variables_on_entry(
    function: FunctionType, arguments: list[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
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
