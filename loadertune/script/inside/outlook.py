"""Says from a script's source what it may still do: train a model, or read another loader.

A pass in which nothing learns may be the script's whole job, or only a step on its way to training. We look
at the code that is still to run in each function on the stack, and at the user's functions that it names.
Names are all that is compared, so the outlook only says how long to wait. What the script then does decides.
"""

import ast
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType

from loadertune.analysis.evaluate import Evaluator, Unknown, variables_of
from loadertune.analysis.source import LoopNode, definitions_of, name_of, tree_of
from loadertune.script.inside import source
from loadertune.script.inside.loops import Stack
from loadertune.trial import internals
from loadertune.trial.changes.blocks import users_definitions, users_modules

logger = logging.getLogger(__name__)

_TRAINS = re.compile(r"backward|zero_grad|fit|learn|minimize|optimize|(fine_?)?tune|spawn|launch|_?train\w*")
_READS = re.compile(r"(?i).*(loader|predict|test|evaluate|validate|run).*")
_IS_A_MODEL = re.compile(r"(?i).*(model|net|module|coder).*")
_EXITS = ("exit", "quit", "_exit")


@dataclass(frozen=True)
class Outlook:
    may_train: bool
    may_read_again: bool  # True if it may begin another pass, over this loader or any other.


@dataclass
class _Remainder:
    """The code that is still to run."""

    nodes: list[ast.AST] = field(default_factory=list)
    step: list[ast.AST] = field(default_factory=list)  # This is the body of the loop over the batches.
    has_returned: bool = False
    has_exited: bool = False


def outlook_from(stack: Stack) -> Outlook:
    """`stack` is from a moment at which the script asked for a batch."""
    running = {frame.f_code.co_name for frame, _ in stack}
    theirs = [(frame, line) for frame, line in stack if source.is_theirs(frame)]
    remainder = _Remainder()
    loader_names = set()
    for frame, line in theirs:
        body = _body_of(frame)
        if body is None:
            continue
        remainder.has_returned = False
        _add_what_follows(line, body, frame, remainder)
        loader_names |= {name for name, value in variables_of(frame).items() if internals.is_loader(value)}
        # A call on this line that is not running yet still follows, as `train` does in `train(stats(data))`.
        to_come = [call for call in _calls_on(line, body) if name_of(call.func) not in running]
        remainder.step += [ast.Call(call.func, [], []) for call in to_come]
        if remainder.has_exited:
            break

    following = list(_with_their_functions(remainder.nodes))
    calls = filter(_trains, [*following, *_with_their_functions(remainder.step)])
    sign_of_training = _running_trainer(stack) or next(map(ast.unparse, calls), None)
    logger.debug("The sign that the script may still train is %s.", sign_of_training or "missing")
    may_train = sign_of_training is not None or not theirs
    names = {name_of(node) for node in following if isinstance(node, ast.Name | ast.Attribute)}
    calls_again = bool(names & (running - {"__iter__", "__next__"}))
    may_read_again = calls_again or bool(names & loader_names) or any(map(_names_a_reader, following))
    return Outlook(may_train, may_read_again)


def _running_trainer(stack: Stack) -> str | None:
    """Names a library's `fit` or `train` that the script is inside. Its source is not searched."""
    names = [frame.f_code.co_name for frame, _ in stack if not source.is_theirs(frame)]
    return next(filter(_TRAINS.fullmatch, names), None)


def _body_of(frame: FrameType) -> list[ast.stmt] | None:
    """Returns None for a comprehension or a lambda, whose code is on a line of another frame."""
    if frame.f_code.co_name == "<module>":
        return tree_of(frame.f_code.co_filename).body
    for definition in definitions_of(frame.f_code):
        if isinstance(definition.body, list):
            return definition.body
    return None


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _blocks_of(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody"):
        yield getattr(statement, name, [])
    for part in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield part.body


def _calls_on(line: int, body: Sequence[ast.stmt]) -> list[ast.Call]:
    for statement in body:
        if _holds(statement, line):
            inner = [part for block in _blocks_of(statement) for part in block]
            if inner:
                return _calls_on(line, inner)
            return [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return []


def _add_what_follows(line: int, block: Sequence[ast.stmt], frame: FrameType, remainder: _Remainder) -> None:
    place = next((place for place, statement in enumerate(block) if _holds(statement, line)), None)
    if place is None:
        return
    present = block[place]
    for inner in _blocks_of(present):
        _add_what_follows(line, inner, frame, remainder)
    _note_an_end(present, remainder)
    if isinstance(present, LoopNode) and not remainder.has_returned:
        is_over_the_batches = line < present.body[0].lineno or present.lineno == present.body[0].lineno
        (remainder.step if is_over_the_batches else remainder.nodes).extend(present.body)
    if isinstance(present, ast.Try) and line <= (present.body[-1].end_lineno or line):
        remainder.nodes += [*present.orelse, *present.finalbody]
    _add_statements(block[place + 1 :], frame, remainder)


def _add_statements(statements: Sequence[ast.stmt], frame: FrameType, remainder: _Remainder) -> None:
    for statement in statements:
        if remainder.has_returned:
            return
        if isinstance(statement, ast.If) and (truth := _flag_in(statement.test, frame)) is not None:
            _add_statements(statement.body if truth else statement.orelse, frame, remainder)
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            remainder.nodes.append(statement)
            _note_an_end(statement, remainder)


def _note_an_end(statement: ast.stmt, remainder: _Remainder) -> None:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and name_of(call.func) in _EXITS:
        remainder.has_exited = True
    if isinstance(statement, ast.Return) or remainder.has_exited:
        remainder.has_returned = True


def _flag_in(test: ast.expr, frame: FrameType) -> bool | None:
    """Returns the truth of a test such as `args.do_train`. A plain variable may yet be assigned."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        truth = _flag_in(test.operand, frame)
        return None if truth is None else not truth
    subject = test.left if isinstance(test, ast.Compare) else test
    if not isinstance(subject, ast.Attribute | ast.Subscript):
        return None
    try:
        value = Evaluator(variables_of(frame)).value_of(test)
    except Unknown:
        return None
    return value if type(value) is bool else None


def _with_their_functions(roots: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Yields every node under these, and those of each function of the user's that one of them names."""
    definitions = users_definitions(users_modules())
    waiting = list(roots)
    while waiting:
        for node in ast.walk(waiting.pop()):
            yield node
            if isinstance(node, ast.Name | ast.Attribute) and not _sets_a_models_mode(node):
                waiting += [found.node for found in definitions.pop(name_of(node), ())]


def _sets_a_models_mode(node: ast.expr) -> bool:
    if not isinstance(node, ast.Attribute) or node.attr != "train":
        return False
    return bool(_IS_A_MODEL.fullmatch(name_of(node.value)))


def _trains(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or _sets_a_models_mode(node.func):
        return False
    return bool(_TRAINS.fullmatch(name_of(node.func)))


def _names_a_reader(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(_READS.fullmatch(name_of(node.func)))
    return isinstance(node, ast.Name | ast.Attribute) and "loader" in name_of(node).lower()
