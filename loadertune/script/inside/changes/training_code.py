"""Reads the user's source for writes to a dataset's state that may run once training has begun.

We watch only a script's first few steps, and a change at epoch 30 or under another flag would escape that. So
the search starts at the bodies of the loops around the step, and at a framework's callbacks.
"""

import ast
import gc
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace

from loadertune.analysis.evaluate import variables_of
from loadertune.analysis.source import FunctionNode, nodes_of
from loadertune.script.inside import source
from loadertune.script.inside.loops import Loop
from loadertune.trial.changes.blocks import Block, Definition, users_definitions, users_modules
from loadertune.trial.changes.guesses import STRANGER, Guess
from loadertune.trial.changes.search import WriteSearch
from loadertune.trial.changes.used_state import UsedState
from loadertune.trial.changes.writes import Write

CALLBACK = re.compile(r"on_\w+|\w+_step|\w+_epoch_end")
_EACH_BATCH = re.compile(r"on_(train_batch|step)_\w+|training_step")


def writes_to(used_state: UsedState, loops: list[Loop], framework_runs_loop: bool) -> list[Write]:
    """Return the assignments and calls in the user's source that may change the dataset during training.

    Workers have their own copies, and would miss such a change. `used_state` has the attributes and variables
    that samples depend on. `loops` are the loops around the training step, innermost first.
    """
    definitions = users_definitions(users_modules())
    blocks = list(_loop_bodies(loops))
    if framework_runs_loop:
        blocks += _callbacks(definitions)
    return WriteSearch(used_state, definitions).from_blocks(blocks)


def _loop_bodies(loops: list[Loop]) -> Iterator[Block]:
    """Yield the code of each of the user's training loops, to be searched for changes to the dataset.

    The innermost loop is marked as running in the middle of an epoch, where even workers that restart in each
    epoch would miss a change. Its branches for another subcommand of the script are not marked.
    """
    for loop in loops:
        if not source.is_users_code(loop.frame):
            continue
        code = loop.frame.f_code
        # A loop's header runs in each iteration too: it assigns its variables, or tests its condition.
        header = loop.node.target if isinstance(loop.node, ast.For) else loop.node.test
        block = Block(
            code.co_filename,
            (header, *loop.node.body),
            variables_of(loop.frame),
            is_top_level=code.co_name == "<module>",
            cells=frozenset(code.co_cellvars + code.co_freevars),
        )
        if loop is not loops[0]:
            yield block
            continue
        of_other_jobs = [part for part in block.code if _is_for_another_job(part, block)]
        of_this_job = [part for part in block.code if part not in of_other_jobs]
        yield replace(block, code=tuple(of_this_job), within_epochs=True)
        yield replace(block, code=tuple(of_other_jobs))


def _is_for_another_job(statement: ast.AST, block: Block) -> bool:
    """Return True for a branch like `if sys.argv[1] == "distill":` when the script was given another word.

    Such a word selects another job, and is not a flag of this one. A change to the dataset in that job still
    rules out persistent workers, which costs little. But it does not rule out all workers for this job.
    """
    match statement:
        case ast.If(test=ast.Compare(left=word, ops=[ast.Eq()], comparators=[ast.Constant(job)]), orelse=[]):
            return _is_the_first_argument(word, block.file) and sys.argv[1:2] != [job]
    return False


def _is_the_first_argument(word: ast.expr, file: str) -> bool:
    """Return True for `sys.argv[1]`, and for a variable to which the file assigns only that."""
    if not isinstance(word, ast.Name):
        return ast.unparse(word) == "sys.argv[1]"
    bindings = []
    for node in nodes_of(file):
        if isinstance(node, ast.Name) and node.id == word.id and isinstance(node.ctx, ast.Store):
            bindings.append(node)
    for node in nodes_of(file):
        if isinstance(node, ast.Assign) and node.targets == bindings:
            return ast.unparse(node.value) == "sys.argv[1]"
    return False


def _callbacks(definitions: Mapping[str, list[Definition]]) -> Iterator[Block]:
    """Yield a block for each of the user's functions that is named like a framework's callback.

    They are searched for changes to the dataset, since a framework such as Lightning runs them during
    training. In each block, `self` stands for the live objects of the class that defines the callback.
    """
    callbacks = []
    for name in definitions:
        if CALLBACK.fullmatch(name):
            for definition in definitions[name]:
                class_name = _class_around(definition.node, definition.file)
                callbacks.append((name, definition, class_name))
    instances = _instances_of({class_name for _, _, class_name in callbacks})

    for name, definition, class_name in callbacks:
        owners = instances.get(class_name)
        value_of_self = Guess(tuple(owners)) if owners else STRANGER
        block = definition.block({"self": value_of_self})
        runs_for_each_batch = bool(_EACH_BATCH.fullmatch(name))
        yield replace(block, within_epochs=runs_for_each_batch)


def _class_around(function: FunctionNode, file: str) -> str:
    """Return the name of the class that has this function as a method, or "" if none has."""
    for node in nodes_of(file):
        if isinstance(node, ast.ClassDef) and function in node.body:
            return node.name
    return ""


def _instances_of(class_names: set[str]) -> dict[str, list[object]]:
    """Return the live objects of the classes that have these names, and of their subclasses."""
    everything = gc.get_objects()
    wanted: dict[type, set[str]] = {}
    for kind in set(map(type, everything)):
        names = class_names & {base.__name__ for base in kind.__mro__}
        if names:
            wanted[kind] = names
    instances: dict[str, list[object]] = {}
    for thing in everything:
        for name in wanted.get(type(thing), ()):
            instances.setdefault(name, []).append(thing)
    return instances
