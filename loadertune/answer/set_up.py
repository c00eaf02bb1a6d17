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
    """Returns the remedies' code, and a call to whichever worker_init_fn theirs takes the place of."""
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
    """Returns the lines that keep the remedies out of the training process, which worker threads share.

    The function whose place ours has taken is called there all the same.
    """
    otherwise = textwrap.indent(f"{displaced_call}return\n", INDENT)
    return replace(_WORKER_CHECK, in_worker=f"if not in_a_worker_process():\n{otherwise}")


def with_their_needs(codes: list[Code]) -> list[Code]:
    """Returns these pieces of code, each after those that it uses."""
    complete: list[Code] = []
    for code in codes:
        complete.extend(code.needs)
        complete.append(code)
    return complete


def _calling_the_users_function(codes: list[Code], worker_init: str) -> list[Code]:
    """It is imported inside our function, so that the snippet can be pasted into its own module too."""
    module, name = worker_init.split(":")
    used = _names_in_the_worker(codes)
    alias = name
    while alias in used:
        alias = f"own_{alias}"
    statement = f"from {module} import {name}"
    if alias != name:
        statement += f" as {alias}"
    call = f"{alias}(worker_id)\n"
    return [Code(in_worker=f"{statement}\n\n"), _only_in_a_worker_process(call), *codes, Code(in_worker=call)]


def _names_in_the_worker(codes: list[Code]) -> set[str]:
    """Returns every variable that the answer's worker_init_fn reads or sets."""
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
    return "\n\n".join("\n".join(group) for group in (standard, others) if group)


def function_blocks(codes: list[Code], names: Names) -> list[str]:
    """Returns one call's worker_init_fn and its function around the dataset, where it needs them."""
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
        is_a_definition = _DEFINITION.match(_LEADING_COMMENT.sub("", block))
        if is_a_definition or _DEFINITION.search(previous):
            text += "\n"
        text += f"\n\n{block}"
    return text + "\n"
