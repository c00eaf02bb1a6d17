"""Puts together the snippet, which is the answer as code to paste.

Its only inputs are validated settings and names, never free text, since a result may be a stranger's.
"""

import symtable
from collections.abc import Sequence
from dataclasses import replace

from loadertune.answer import set_up
from loadertune.answer.assignment import assignment, instructions, instructions_for_a_guard, plain_keywords
from loadertune.answer.calls import CallAnswer, answers_of
from loadertune.answer.keywords import Answer
from loadertune.answer.names import Names, file_name_for, own_functions
from loadertune.answer.reach import guard
from loadertune.remedies.code import Code
from loadertune.remedies.guard import unguarded
from loadertune.results import Choice, Result, Settings, Workload

_MOST_LINES_TO_PASTE = 40


def snippet_for(settings: Settings, workload: Workload) -> str:
    """Returns the snippet for one loader, which may be pasted beside the user's own code."""
    names = Names(taken=own_functions([workload]))
    return _snippet([Answer(settings, (workload,), names)], [workload])


def snippet_as_module(settings: Settings, workload: Workload) -> str:
    """Returns a snippet that we will run as a module of its own, so it always has the usual names."""
    return _snippet([Answer(settings, (workload,))], [])


def snippet_for_trials(settings: Settings, workload: Workload) -> str:
    """Trials build the DataLoader themselves, so they take its own keywords and not a framework's.

    Their cache is in memory. One in the user's folder would be warm in the next trial, and would outlast us.
    """
    plain = unguarded(workload).accepting_only(()).but(framework=None, pins_untimed=False, cache_dir=None)
    return snippet_as_module(settings, plain)


def keywords_for(settings: Settings, workload: Workload) -> dict[str, int | bool | str]:
    """Returns the snippet's plain keywords, in the form that the user's framework takes."""
    return plain_keywords(Answer(settings, (workload,)))


def choice_of(settings: Settings, workload: Workload, projected_seconds: float | None) -> Choice:
    return Choice(
        settings, keywords_for(settings, workload), snippet_for(settings, workload), projected_seconds
    )


def with_whole_snippet(result: Result) -> Result:
    """Returns the result with a snippet that also holds the answers for a script's other calls."""
    training, *others = answers_of(result)
    changed = [answer for answer in others if answer.is_a_change]
    snippet = _snippet([training, *changed], workloads_of(result))
    return replace(result, recommendation=replace(result.recommendation, snippet=snippet))


def workloads_of(result: Result) -> list[Workload]:
    return [loader.workload for loader in (result, *result.other_loaders)]


def is_long(snippet: str) -> bool:
    """Returns True if the snippet is meant to be saved as a file, and not pasted."""
    return snippet.count("\n") > _MOST_LINES_TO_PASTE


def _snippet(answers: Sequence[Answer], neighbours: Sequence[Workload]) -> str:
    """`neighbours` are the loaders whose own functions the snippet may end up beside."""
    codes = []
    blocks = []
    for answer in answers:
        if isinstance(answer, CallAnswer) and answer.is_a_change and guard.is_needed_to_paste(answer):
            more_codes, more_blocks = _with_a_guard(answer)
            codes += more_codes
            blocks += more_blocks
            continue
        codes += answer.codes
        blocks += set_up.function_blocks(answer.codes, answer.names)
        blocks.append(f"{instructions([answer])}\n{assignment(answer)}")
    snippet = set_up.join_blocks([*set_up.shared_blocks(codes), *blocks])
    heading = heading_against_clashes(snippet, neighbours)
    if not heading and is_long(snippet):
        heading = _save_as(neighbours)
    return heading + snippet


def _with_a_guard(answer: CallAnswer) -> tuple[list[Code], list[str]]:
    """Returns the shared code and the blocks of an answer that goes around its call."""
    chains = guard.may_lose_their_init(answer)
    if chains:  # The function that the call is given will run, so the one that we saw is not named.
        answer = replace(answer, workloads=tuple(w.but(worker_init=None) for w in answer.workloads))
    blocks = set_up.function_blocks(answer.codes, answer.names)
    blocks.append(assignment(answer, guard.keywords_of(answer)))
    blocks.append(f"{instructions_for_a_guard(answer)}\n{guard.definition_of(answer, chains)}")
    return [*answer.codes, *guard.helpers_of(answer, chains)], blocks


def heading_against_clashes(snippet: str, neighbours: Sequence[Workload]) -> str:
    """Returns a comment that asks for a new file, if the usual place would cost the user their function.

    The names of the remedies' own classes, functions and imports are fixed, so they cannot give way.
    """
    functions = own_functions(neighbours)
    if not functions:
        return ""
    usual_file = file_name_for([])
    if file_name_for(neighbours) != usual_file:
        return _save_as(neighbours) + "# Keep the earlier file, which has your worker_init_fn.\n"
    for symbol in symtable.symtable(snippet, usual_file, "exec").get_symbols():
        is_bound = symbol.is_assigned() or symbol.is_imported()
        if is_bound and symbol.get_name() in functions:
            return _save_as(neighbours) + f"# If pasted, it would replace your {symbol.get_name()}.\n"
    return ""


def _save_as(neighbours: Sequence[Workload]) -> str:
    return f"# Save this as {file_name_for(neighbours)}, and import from it.\n"
