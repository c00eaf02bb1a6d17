"""Writes the code that comes before an answer's keywords.

Each remedy brings pieces of `Code`. Their imports and top-level code are printed once. Their parts that run
in a worker are joined into one worker_init_fn, and their wrappers into one function around the dataset.
"""

import ast
import itertools
import re
import sys
import textwrap
from dataclasses import replace

from loadertune import frameworks, remedies
from loadertune.answer.names import Names
from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.guard import guard_for
from loadertune.results import Settings, Workload

WIDTH = 79
INDENT = "    "

# This defines `chained`, with which `exec` and `apply` call the user's worker_init_fn after the answer's.
CHAIN = printed_code(__package__, "printed_chain")

_WORKER_CHECK = printed_code(__package__, "printed_worker")
_DEFINITION = re.compile("^(def |class |@)", re.MULTILINE)
_LEADING_COMMENT = re.compile(r"\A(#.*\n)+")


def codes_of(settings: Settings, workload: Workload) -> list[Code]:
    """Returns the pieces of extra code (remedies) that these settings need besides DataLoader keywords.

    If a dataset wrapper does not suit every dataset, a test is added that leaves unchecked datasets
    unwrapped. If the code needs a worker_init_fn, that takes the place of the user's or of a framework's, so
    a call to the replaced function is added.
    """
    used = remedies.used_by(settings)
    codes = []
    for remedy in used:
        codes += with_their_needs(remedy.code(settings, workload))
    wrappers = [remedy for remedy in used if remedy.flag and remedy.changes == "loading"]
    if not all(wrapper.suits_any_dataset for wrapper in wrappers):
        codes += guard_for(workload)
    if not any(code.in_worker for code in codes):
        return codes
    if workload.worker_init:
        return _calling_the_users_function(codes, workload.worker_init)
    if not workload.has_worker_init:
        for framework in frameworks.FRAMEWORKS:
            displaced = framework.worker_init(workload)
            if displaced:
                return [_only_in_a_worker_process(displaced.in_worker), *codes, displaced]
    return [_only_in_a_worker_process(), *codes]


def _only_in_a_worker_process(displaced_call: str = "") -> Code:
    """Returns lines that make the generated worker_init_fn return early if the worker is only a thread.

    Such a worker shares the training process, which the rest of that function must not patch.
    `displaced_call` is source that calls the worker_init_fn which ours has replaced, and runs before that
    early return.
    """
    early_return = textwrap.indent(f"{displaced_call}return\n", INDENT)
    return replace(_WORKER_CHECK, in_worker=f"if not in_a_worker_process():\n{early_return}")


def with_their_needs(codes: list[Code]) -> list[Code]:
    """Returns these pieces of code, each after those that it uses."""
    complete: list[Code] = []
    for code in codes:
        complete.extend(code.needs)
        complete.append(code)
    return complete


def _calling_the_users_function(codes: list[Code], worker_init: str) -> list[Code]:
    """Returns the codes with a call to the user's worker_init_fn, which is given as `module:name`, last.

    It is imported inside our function, so that the snippet can also be pasted into the module that has it.
    """
    module, name = worker_init.split(":")
    used = _names_in_the_worker(codes)
    alias = name
    while alias in used:
        alias = f"own_{alias}"
    statement = f"from {module} import {name}"
    if alias != name:
        statement += f" as {alias}"
    call = f"{alias}(worker_id)\n"
    importing = Code(in_worker=f"{statement}\n\n")
    calling = Code(in_worker=call)
    return [importing, _only_in_a_worker_process(call), *codes, calling]


def _names_in_the_worker(codes: list[Code]) -> set[str]:
    """Returns every variable that the answer's worker_init_fn reads or sets.

    The user's own function is imported into it, and must get a name that is none of these.
    """
    body = ast.parse("".join(code.in_worker for code in codes))
    names = {node.id for node in ast.walk(body) if isinstance(node, ast.Name)}
    return names | {"worker_id", "in_a_worker_process"}


def shared_blocks(codes: list[Code]) -> list[str]:
    """Returns the imports and the top-level code, which all the calls of a script share."""
    blocks = [_import_block(codes)]
    for code in codes:
        if code.top_level not in blocks:
            blocks.append(code.top_level)
    return [block for block in blocks if block]


def _import_block(codes: list[Code]) -> str:
    """Returns the imports of these codes in the usual order, with the standard library's as a first group."""
    statements: set[str] = set()
    for code in codes:
        statements.update(code.imports)
    standard = []
    others = []
    for statement in sorted(statements, key=lambda text: (text.startswith("from"), text)):
        package = statement.split()[1].partition(".")[0]
        if package in sys.stdlib_module_names:
            standard.append(statement)
        else:
            others.append(statement)
    groups = ["\n".join(group) for group in (standard, others) if group]
    return "\n\n".join(groups)


def function_blocks(codes: list[Code], names: Names) -> list[str]:
    """Returns the source of the `init_worker` and `wrap_dataset` functions that these pieces of code need.

    The first is a worker_init_fn with the `in_worker` lines of all pieces. The second applies their dataset
    wrappers in order, after any `guard` lines, which return an unchecked dataset as it is.
    """
    blocks = []
    in_worker = "".join(code.in_worker for code in codes)
    if in_worker:
        blocks.append(_function(f"{names.init_worker}(worker_id)", in_worker.rstrip()))
    wrappings = [code.wrapping for code in codes if code.wrapping]
    if wrappings:
        body = "".join(code.guard for code in codes)
        for inner in wrappings[:-1]:
            body += f"dataset = {inner}\n"
        body += f"return {wrappings[-1]}"
        blocks.append(_function(f"{names.wrap_dataset}(dataset)", body))
    return blocks


def _function(signature: str, body: str) -> str:
    return f"def {signature}:\n{textwrap.indent(body, INDENT)}"


def join_blocks(blocks: list[str]) -> str:
    """Joins top-level blocks with the blank lines that PEP 8 asks for."""
    text = blocks[0]
    for previous, block in itertools.pairwise(blocks):
        without_comment = _LEADING_COMMENT.sub("", block)
        # A function or a class has two blank lines before it and after it. Other blocks have one.
        if _DEFINITION.match(without_comment) or _DEFINITION.search(previous):
            text += "\n"
        text += f"\n\n{block}"
    return text + "\n"
