"""Puts together the snippet, which is the answer as code to paste.

A snippet has the imports and helpers of the remedies, and then a block for each call that builds a loader.
A result may be a stranger's, so the code is made only of validated settings and names, never of free text.
"""

import symtable
from collections.abc import Sequence
from dataclasses import replace

from loadertune.answer import assignment, set_up
from loadertune.answer.calls import CallAnswer, answers_of
from loadertune.answer.heading import heading_of, without_heading
from loadertune.answer.keywords import Answer
from loadertune.answer.names import Names, file_name_for, own_functions
from loadertune.answer.reach import guard
from loadertune.remedies.code import Code
from loadertune.remedies.guard import unguarded
from loadertune.results import Choice, Result, Settings, Workload

_MOST_LINES_TO_PASTE = 40


def snippet_for(settings: Settings, workload: Workload) -> str:
    """Returns the code to paste for one loader. Its names avoid that of the user's own worker_init_fn."""
    names = Names(taken=own_functions([workload]))
    return _snippet([Answer(settings, (workload,), names)], neighbours=[workload])


def snippet_as_module(settings: Settings, workload: Workload, can_pin: bool = False) -> str:
    """Returns the code for these settings, for loadertune itself to import as a module.

    It always has the usual names, such as `loader_kwargs`, since there is no user's code to clash with.
    `can_pin` is True if the tuning had a device with which to measure `pin_memory`.
    """
    return _snippet([Answer(settings, (workload,), can_pin=can_pin)], neighbours=[])


def snippet_for_trials(settings: Settings, workload: Workload) -> str:
    """Returns the code from which a trial, which is one timed test of some settings, builds its DataLoader.

    It has DataLoader's own keywords and not a framework's. It always sets `pin_memory`, so that the user's
    value cannot reach the trial. Its cache is in memory, because a cache in the user's folder would be warm
    in the next trial, and would outlast the tuning.
    """
    plain = unguarded(workload).accepting_only(())
    plain = plain.but(framework=None, pins_untimed=False, cache_dir=None)
    return snippet_as_module(settings, plain, can_pin=True)


def keywords_for(
    settings: Settings, workload: Workload, can_pin: bool = False
) -> dict[str, int | bool | str]:
    """Returns the snippet's plain keywords, under the names that the user's framework has for them."""
    return assignment.plain_keywords(Answer(settings, (workload,), can_pin=can_pin))


def choice_of(settings: Settings, workload: Workload, projected_seconds: float | None) -> Choice:
    """Returns these settings together with their keywords and their snippet, as a result holds them."""
    keywords = keywords_for(settings, workload)
    snippet = snippet_for(settings, workload)
    return Choice(settings, keywords, snippet, projected_seconds)


def with_whole_snippet(result: Result) -> Result:
    """Returns the finished result, with the complete code for the user to paste in its recommendation.

    That code begins with a comment on where it came from, and also covers a script's other DataLoader calls.
    """
    first, *others = answers_of(result)
    changed = [answer for answer in others if answer.is_a_change]
    snippet = heading_of(result) + _snippet([first, *changed], workloads_of(result))
    result = _with_the_measured_keywords(result)
    return replace(result, recommendation=replace(result.recommendation, snippet=snippet))


def _with_the_measured_keywords(result: Result) -> Result:
    """Returns the result with the DataLoader keywords of each of its choices worked out again.

    They were first made without knowing whether the machine has a device that pins memory. If it has,
    `pin_memory` was measured, and belongs among them even where it is False.
    """
    can_pin = result.machine.accelerator is not None

    def updated(choice: Choice) -> Choice:
        return replace(choice, kwargs=keywords_for(choice.settings, result.workload, can_pin))

    keywords_only = result.keywords_only
    if keywords_only is not None:
        keywords_only = updated(keywords_only)
    return replace(
        result,
        baseline=updated(result.baseline),
        recommendation=updated(result.recommendation),
        keywords_only=keywords_only,
        other_loaders=tuple(_with_the_measured_keywords(other) for other in result.other_loaders),
    )


def workloads_of(result: Result) -> list[Workload]:
    """Returns the workload of each of a result's loaders."""
    return [loader.workload for loader in result.loaders]


def is_long(snippet: str) -> bool:
    """Returns True if the snippet is meant to be saved as a file, and not pasted."""
    return len(without_heading(snippet)) > _MOST_LINES_TO_PASTE


def _snippet(answers: Sequence[Answer], neighbours: Sequence[Workload]) -> str:
    """Returns the code for the user to paste, with one part for each of these DataLoader calls.

    A call normally gets a `loader_kwargs` dict. It also gets a function to wrap it in if passing that dict is
    not safe, as when the call may load unchecked data too. `neighbours` are the loaders whose own
    worker_init_fn may be in the file that the code goes into.
    """
    codes = []
    blocks = []
    for answer in answers:
        if isinstance(answer, CallAnswer) and answer.is_a_change and guard.is_needed_to_paste(answer):
            guard_codes, guard_blocks = _with_a_guard(answer)
            codes += guard_codes
            blocks += guard_blocks
            continue
        if answer.is_a_change:
            comment = assignment.instructions([answer])
        else:
            comment = assignment.instructions_for_kept_settings(answer, is_the_only_call=len(answers) == 1)
        codes += answer.codes
        blocks += set_up.function_blocks(answer.codes, answer.names)
        blocks.append(f"{comment}\n{assignment.assignment(answer)}")

    snippet = set_up.join_blocks([*set_up.shared_blocks(codes), *blocks])
    request_to_save = heading_against_clashes(snippet, neighbours)
    if not request_to_save and is_long(snippet):
        request_to_save = _save_as(neighbours)
    return request_to_save + snippet


def _with_a_guard(answer: CallAnswer) -> tuple[list[Code], list[str]]:
    """Returns the helper code and the source blocks for an answer that is used as `tuned(DataLoader)(...)`.

    That wrapper, the guard, is printed where plain keywords are not safe. `may_lose_their_init` is True if
    the answer has a worker_init_fn, and the source shows that the user's call may get one that the tuning did
    not see. The wrapper then runs both functions.
    """
    chains = guard.may_lose_their_init(answer)
    if chains:
        # The guard calls whichever worker_init_fn the call is given. Naming the one that the tuning saw
        # would make it run twice.
        workloads = tuple(workload.but(worker_init=None) for workload in answer.workloads)
        answer = replace(answer, workloads=workloads)
    blocks = set_up.function_blocks(answer.codes, answer.names)
    blocks.append(assignment.assignment(answer, guard.keywords_of(answer)))
    comment = assignment.instructions_for_a_guard(answer)
    blocks.append(f"{comment}\n{guard.definition_of(answer, chains)}")
    return [*answer.codes, *guard.helpers_of(answer, chains)], blocks


def heading_against_clashes(snippet: str, neighbours: Sequence[Workload]) -> str:
    """Returns a comment that asks for a new file if pasting would replace a worker_init_fn, or else "".

    That happens if the user's function is in loader_settings.py, or if the snippet defines or imports its
    name. The names in a remedy (extra code in the answer) are fixed, so the snippet cannot choose others.
    `neighbours` are the loaders whose worker_init_fn must be kept.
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
    """Returns the comment that tells the user which file to save the snippet as."""
    return f"# Save this as {file_name_for(neighbours)}, and import from it.\n"
