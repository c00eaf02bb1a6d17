"""Tells the user of `run` what to do with the answer: give a flag, `exec`, `apply`, or paste it."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence

from loadertune.answer.calls import CallAnswer, answers_of
from loadertune.answer.keywords import literal
from loadertune.answer.reach import guard
from loadertune.answer.snippet import is_long
from loadertune.privacy import HIDDEN
from loadertune.report import extra_code, wording
from loadertune.results import CallSite, Result
from loadertune.results.result import is_safe_as_it_is
from loadertune.units import listed

_INSTALLED_PACKAGE = re.compile(r"(site|dist)-packages[/\\]")
# A script's own flags are said to gain nothing unless they make the run this many times faster.
_LEAST_GAIN_OF_FLAGS = 1.05


def as_typed(words: Sequence[str]) -> str:
    """Return the words as one command line, quoted for this platform's shell."""
    if os.name == "nt":
        return subprocess.list2cmdline(words)
    return shlex.join(words)


def changes_anything(result: Result) -> bool:
    """Return True if the answer differs from the user's present settings for any loader."""
    return any(answer.is_a_change for answer in answers_of(result))


def commands(result: Result, saved: str | None, arguments: Sequence[str] = ()) -> list[tuple[str, str]]:
    """Return the `exec` and `apply` commands that use a script's answer, as pairs of purpose and command.

    `saved` names the result's file. It is None if the commands will find the result without one.
    `arguments` are the script's, if they are known. A result does not keep them.

    The list is empty if no script was tuned, or if nothing changes. `apply` is left out if it cannot edit the
    call, or if the script's own flags (`shortcut`) are enough and its present settings are safe.
    """
    site = result.workload.site
    if site is None or not changes_anything(result):
        return []
    if result.machine.rules_of != result.machine.platform:
        return []  # With --like, the answer is for another platform, so it should not be used on this one.

    named_file = [saved] if saved else []
    steps = [("Train with it", _exec_command(result.workload.target, named_file, arguments))]
    flags_are_enough = result.shortcut and not beyond_the_flags(result) and is_safe_as_it_is(result)
    if _can_be_edited(site) and not flags_are_enough:
        places = [answer.site.place for answer in answers_of(result) if answer.is_a_change]
        apply_command = as_typed(["loadertune", "apply", *named_file, "--write"])
        steps.append((f"Or edit {listed(places)}", apply_command))
    return steps


def _exec_command(target: str, named_file: list[str], arguments: Sequence[str]) -> str:
    """Return the `exec` command for a script. `target` is its name, and then "..." if it had arguments."""
    script = target.removesuffix(f" {HIDDEN}")
    had_arguments = script != target
    is_a_dotted_name = all(part.isidentifier() for part in script.split("."))

    words = ["loadertune", "exec", *named_file]
    if is_a_dotted_name and not script.endswith(".py"):
        words.append("-m")
    words.append(script)
    if arguments:
        words += arguments
    elif had_arguments:
        words.append("ARGS")
    return as_typed(words)


def keywords_as_code(result: Result) -> list[str]:
    """Return a line with the tuned keywords for each DataLoader call of a script that changes.

    They are shown only if the code to paste is so long that it would bury them. There are no lines for an
    answer with extra code, since its keywords are not the whole answer.
    """
    if not is_long(result.recommendation.snippet) or extra_code.has_code(result):
        return []
    lines = []
    for answer in answers_of(result):
        if answer.is_a_change and answer.workload.site is not None:
            keywords = [f"{name}={literal(value)}" for name, value in answer.keywords.items()]
            lines.append(f"{answer.site.place} gets {', '.join(keywords)}")
    return lines


def _can_be_edited(site: CallSite) -> bool:
    """Return True if `apply` could edit this call: it was identified, and is in a file of the project."""
    is_identified = bool(site.fingerprint)
    is_outside_the_project = os.path.isabs(site.file) or _INSTALLED_PACKAGE.search(site.file) is not None
    return is_identified and not is_outside_the_project


def beyond_the_flags(result: Result) -> list[str]:
    """Return the parts of the answer that the script's own command-line flags cannot set.

    The training loader's keywords and pieces of extra code (remedies) are named one by one. Any other loader
    is named as a whole.
    """
    missing = []
    for answer in answers_of(result):
        if answer.flags_are_enough:
            continue
        for loader, settings in zip(answer.loaders, answer.settings_with_flags, strict=True):
            names = [*answer.changes_from(settings), *answer.settings.remedies]
            if loader is result:
                missing += names
            elif names:
                missing.append(f"the {wording.role(loader)}")
    return list(dict.fromkeys(missing))  # This drops repeats, and keeps the order.


def shortcut(result: Result) -> str | None:
    """Return a sentence on what the script's own flags, such as `-j 4`, gain and cannot set.

    Return None if no such flags were found.
    """
    if result.shortcut is None:
        return None
    flags = f"`{as_typed(result.shortcut.arguments)}`"
    missing = beyond_the_flags(result)
    if not missing:
        return f"Give the script {flags}. That is the whole answer."
    gain = _gain_of_the_flags(result)
    need = "needs" if len(missing) == 1 else "need"
    return f"{flags} alone {gain}; {listed(missing)} {need} exec or an edit."


def _gain_of_the_flags(result: Result) -> str:
    """Return a phrase on how much faster the script's own flags make its run, such as "gives about 2×".

    A loader's `shortcut` holds those flags, such as `-j 4`, and its projected time with them.
    """
    seconds_now = result.baseline.projected_seconds
    if not seconds_now or result.shortcut is None or not result.shortcut.projected_seconds:
        return "is safe"  # There are no two times to compare.

    loaders = [result]
    if result.whole_run:
        seconds_now = result.whole_run.baseline_seconds
        loaders += [other for other in result.other_loaders if not other.workload.also_trains]
    seconds_with_flags = seconds_now
    for loader in loaders:
        if loader.shortcut and loader.baseline.projected_seconds:
            seconds_with_flags += loader.shortcut.projected_seconds - loader.baseline.projected_seconds

    ratio = seconds_now / seconds_with_flags
    if ratio > _LEAST_GAIN_OF_FLAGS:
        return f"gives about {wording.times(ratio)}"
    return "gains nothing"


def where_to_paste(result: Result) -> list[str]:
    """Return a paragraph for each call that builds a tuned loader: where it is, and how to paste there."""
    paragraphs = []
    for answer in answers_of(result):
        if answer.workload.site is None:
            continue
        paragraph = _where_it_is_built(answer, result)
        if answer.is_a_change:
            paragraph += f" {_how_to_paste(answer)}"
        paragraphs.append(paragraph)
    return paragraphs


def _where_it_is_built(answer: CallAnswer, result: Result) -> str:
    """Return a sentence that names the call, the file and the line where a script builds a loader."""
    loader = answer.loaders[0]
    role = "loader"
    if loader is not result:
        role = wording.role(loader)
    # A call that accepts no code only collects settings, from which a framework builds the loader.
    verb = "built" if answer.workload.accepts_code else "set up"
    call = "the call"
    if answer.site.call:
        call = f"{answer.site.call}(...)"
    return f"The {role} is {verb} by {call} at {answer.site.place}."


def _how_to_paste(answer: CallAnswer) -> str:
    """Return the instructions for editing one call by hand, so that it uses the snippet.

    `site.takes` lists the keywords that the call passes on to its DataLoader. If `**loader_kwargs` is not
    safe there, as when the call may load unchecked data too, the user is told to wrap the call.
    """
    site = answer.site
    takes_every_keyword = set(answer.settings.keywords) <= set(site.takes)
    if site.fingerprint and not takes_every_keyword:
        return "That call does not take all these keywords, so use exec or apply."
    if guard.is_needed_to_paste(answer):
        return _how_to_wrap_the_call(answer)

    named = [argument for argument in site.arguments if not argument.startswith("**")]
    unpacked = [argument for argument in site.arguments if argument.startswith("**")]
    if named:
        text = f"To paste by hand, replace {listed(named)} there with **{answer.names.loader_kwargs}."
    else:
        text = f"To paste by hand, add **{answer.names.loader_kwargs} there."
    if answer.wrap_dataset:
        text += f" Give it {answer.wrap_dataset}(dataset) in place of the dataset."
    if unpacked:
        text += f" Keep {listed(unpacked)}, less any of the arguments that the snippet's comment names."
    return text


def _how_to_wrap_the_call(answer: CallAnswer) -> str:
    """Return why a call cannot simply take the keywords, and how to write `tuned(DataLoader)(...)` there.

    The printed code defines that function.
    """
    reason = guard.reason_for(answer)
    wrapped = f"{answer.names.tuned}({answer.site.call})"
    return f"{reason} So to paste by hand, write {wrapped}(...) there, with the same arguments."
