"""Predicts from a script's source what it may still do: train a model, or read another loader.

A pass in which nothing learns may be the script's whole job, or only a step on its way to training. We look
at the code that is still to run in each function on the stack, and at the user's functions that this code
names. Only names are compared, so the prediction merely sets how long we wait. What the script then really
does decides.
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
from loadertune.script.inside.loops import Stack, users_part_of
from loadertune.trial import internals
from loadertune.trial.changes.blocks import users_definitions, users_modules

logger = logging.getLogger(__name__)

_TRAINS = re.compile(r"backward|zero_grad|fit|learn|minimize|optimize|(fine_?)?tune|spawn|launch|_?train\w*")
_READS = re.compile(r"(?i).*(loader|predict|test|evaluate|validate|run).*")
_IS_A_MODEL = re.compile(r"(?i).*(model|net|module|coder).*")
_EXITS = ("exit", "quit", "_exit")


@dataclass(frozen=True)
class Outlook:
    """What a script may still do after its current pass, as far as its source shows."""

    may_train: bool
    may_read_again: bool  # True if it may begin another pass, over this loader or any other.


@dataclass
class _Remainder:
    """Collects the script's code that is still to run, from the innermost frame outwards."""

    nodes: list[ast.AST] = field(default_factory=list)
    step: list[ast.AST] = field(default_factory=list)  # This is the body of the loop over the batches.
    has_returned: bool = False  # True once the rest of the current function cannot be reached.
    has_exited: bool = False  # True once the rest of the whole script cannot be reached.


def outlook_from(stack: Stack) -> Outlook:
    """Return whether the script may still train, and whether it may begin another pass over a loader.

    `stack` is from a moment at which the script asked for a batch.
    """
    running = {frame.f_code.co_name for frame, _ in stack}
    users_stack = users_part_of(stack)
    remainder = _Remainder()
    loader_names = set()
    for frame, line in users_stack:
        body = _body_of(frame)
        if body is None:
            continue
        remainder.has_returned = False
        _add_what_follows(line, body, frame, remainder)
        loader_names |= _names_of_loaders(frame)
        # A call on this line that is not running yet still follows, as `train` does in `train(stats(data))`.
        for call in _calls_on(line, body):
            if name_of(call.func) not in running:
                remainder.step.append(ast.Call(call.func, [], []))
        if remainder.has_exited:
            break

    following = list(_with_their_functions(remainder.nodes))
    in_the_step = list(_with_their_functions(remainder.step))
    sign_of_training = _running_trainer(stack) or _first_training_call(following + in_the_step)
    logger.debug("The sign that the script may still train is %s.", sign_of_training or "missing")
    may_train = sign_of_training is not None or not users_stack

    names = {name_of(node) for node in following if isinstance(node, ast.Name | ast.Attribute)}
    calls_a_running_function = bool(names & (running - {"__iter__", "__next__"}))
    uses_a_loader = bool(names & loader_names) or any(_suggests_reading(node) for node in following)
    return Outlook(may_train, may_read_again=calls_a_running_function or uses_a_loader)


def _names_of_loaders(frame: FrameType) -> set[str]:
    """Return the names of the variables, as this frame sees them, that hold a DataLoader."""
    variables = variables_of(frame)
    return {name for name, value in variables.items() if internals.is_loader(value)}


def _first_training_call(nodes: Sequence[ast.AST]) -> str | None:
    """Return the source text of the first of these nodes that is a call like `loss.backward()`."""
    for node in nodes:
        if _is_a_training_call(node):
            return ast.unparse(node)
    return None


def _running_trainer(stack: Stack) -> str | None:
    """Return the name of a library function such as `fit` or `train` that is on the stack, if any is.

    A library's source is not searched, so the name is the only sign that it will train.
    """
    for frame, _ in stack:
        name = frame.f_code.co_name
        if not source.is_users_code(frame) and _TRAINS.fullmatch(name):
            return name
    return None


def _body_of(frame: FrameType) -> list[ast.stmt] | None:
    """Return the statements of the function or module that a frame runs.

    The result is None for a comprehension or a lambda, whose code is on a line of another frame.
    """
    if frame.f_code.co_name == "<module>":
        return tree_of(frame.f_code.co_filename).body
    for definition in definitions_of(frame.f_code):
        if isinstance(definition.body, list):
            return definition.body
    return None


def _spans_line(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _blocks_of(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """Yield each list of statements directly inside a compound statement, such as its `else` branch."""
    for name in ("body", "orelse", "finalbody"):
        yield getattr(statement, name, [])
    for part in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield part.body


def _calls_on(line: int, body: Sequence[ast.stmt]) -> list[ast.Call]:
    """Return the calls in the innermost simple statement that spans this line."""
    for statement in body:
        if not _spans_line(statement, line):
            continue
        inner_statements = []
        for block in _blocks_of(statement):
            inner_statements += block
        if inner_statements:
            return _calls_on(line, inner_statements)
        return [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return []


def _add_what_follows(line: int, block: Sequence[ast.stmt], frame: FrameType, remainder: _Remainder) -> None:
    """Add to `remainder` the statements of a block that may still run, given that the frame is at `line`.

    They are the statements after that line, and the whole bodies of the loops around it. They are later
    searched for signs that the script will train or read another loader.
    """
    positions = [position for position, statement in enumerate(block) if _spans_line(statement, line)]
    if not positions:
        return
    position = positions[0]
    present = block[position]
    for inner in _blocks_of(present):
        _add_what_follows(line, inner, frame, remainder)
    _note_an_end(present, remainder)
    if isinstance(present, LoopNode) and not remainder.has_returned:
        # The script is asking for a batch, so a loop that is at its header goes over the batches.
        is_at_its_header = line < present.body[0].lineno or present.lineno == present.body[0].lineno
        if is_at_its_header:
            remainder.step.extend(present.body)
        else:
            remainder.nodes.extend(present.body)
    if isinstance(present, ast.Try) and line <= (present.body[-1].end_lineno or line):
        remainder.nodes += [*present.orelse, *present.finalbody]
    _add_statements(block[position + 1 :], frame, remainder)


def _add_statements(statements: Sequence[ast.stmt], frame: FrameType, remainder: _Remainder) -> None:
    """Add these statements to `remainder`, the script's code still to run, up to a `return` or an exit.

    Definitions are skipped. For an `if` on a flag whose value is known, only the branch taken is added.
    """
    for statement in statements:
        if remainder.has_returned:
            return
        if isinstance(statement, ast.If):
            truth = _truth_of_a_flag(statement.test, frame)
            if truth is not None:
                branch = statement.body if truth else statement.orelse
                _add_statements(branch, frame, remainder)
                continue
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            remainder.nodes.append(statement)
            _note_an_end(statement, remainder)


def _note_an_end(statement: ast.stmt, remainder: _Remainder) -> None:
    """Record in `remainder` that nothing follows this statement, if it is a `return` or a call of `exit`."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and name_of(call.func) in _EXITS:
        remainder.has_exited = True
    if isinstance(statement, ast.Return) or remainder.has_exited:
        remainder.has_returned = True


def _truth_of_a_flag(test: ast.expr, frame: FrameType) -> bool | None:
    """Return the present value of a condition such as `args.do_train`, or None if it cannot be relied on.

    Only attributes and items count as flags, since a plain variable may yet be assigned.
    """
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        truth = _truth_of_a_flag(test.operand, frame)
        if truth is None:
            return None
        return not truth
    subject = test.left if isinstance(test, ast.Compare) else test
    if not isinstance(subject, ast.Attribute | ast.Subscript):
        return None
    try:
        value = Evaluator(variables_of(frame)).value_of(test)
    except Unknown:
        return None
    return value if type(value) is bool else None


def _with_their_functions(roots: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Yield every syntax node under `roots`, and under each of the user's functions that those nodes name."""
    definitions = users_definitions(users_modules())
    waiting = list(roots)
    while waiting:
        for node in ast.walk(waiting.pop()):
            yield node
            if isinstance(node, ast.Name | ast.Attribute) and not _sets_a_models_mode(node):
                named_functions = definitions.pop(name_of(node), ())  # Each is searched only once.
                waiting += [function.node for function in named_functions]


def _sets_a_models_mode(node: ast.expr) -> bool:
    """Return True for an expression like `model.train`, which switches a mode and does not train."""
    if not isinstance(node, ast.Attribute) or node.attr != "train":
        return False
    return bool(_IS_A_MODEL.fullmatch(name_of(node.value)))


def _is_a_training_call(node: ast.AST) -> bool:
    """Return True if a node calls something whose name suggests training, such as `backward` or `fit`."""
    if not isinstance(node, ast.Call) or _sets_a_models_mode(node.func):
        return False
    return bool(_TRAINS.fullmatch(name_of(node.func)))


def _suggests_reading(node: ast.AST) -> bool:
    """Return True if a node's name suggests a pass over data, as `evaluate()` and `val_loader` do."""
    if isinstance(node, ast.Call):
        return bool(_READS.fullmatch(name_of(node.func)))
    return isinstance(node, ast.Name | ast.Attribute) and "loader" in name_of(node).lower()
