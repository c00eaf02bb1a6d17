"""Tells the user of `run` what to do with the answer: give a flag, `exec`, `apply`, or paste it."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence

from loadertune.answer.calls import CallAnswer, answers_of
from loadertune.answer.reach import guard
from loadertune.privacy import HIDDEN
from loadertune.report import wording
from loadertune.results import CallSite, Result
from loadertune.results.result import is_safe_as_it_is
from loadertune.units import listed

_INSTALLED = re.compile(r"(site|dist)-packages[/\\]")
_LEAST_GAIN_OF_FLAGS = 1.05


def as_typed(words: Sequence[str]) -> str:
    """Returns the words quoted for this platform's shell."""
    if os.name == "nt":
        return subprocess.list2cmdline(words)
    return shlex.join(words)


def changes_anything(result: Result) -> bool:
    return any(answer.is_a_change for answer in answers_of(result))


def commands(result: Result, saved: str | None) -> list[tuple[str, str]]:
    """Returns the commands that use the answer, each after its purpose.

    `saved` names the result's file. It is None if the commands will find the result without one.
    """
    site = result.workload.site
    if site is None or not changes_anything(result):
        return []
    if result.machine.rules_of != result.machine.platform:
        return []  # With --like, the answer is for another platform, so it should not be used on this one.
    named_file = [saved] if saved else []
    steps = [("Train with it", _exec_command(result.workload.target, named_file))]
    flags_are_enough = result.shortcut and not beyond_the_flags(result) and is_safe_as_it_is(result)
    if _can_be_edited(site) and not flags_are_enough:
        places = [answer.site.place for answer in answers_of(result) if answer.is_a_change]
        steps.append((f"Or edit {listed(places)}", as_typed(["loadertune", "apply", *named_file, "--write"])))
    return steps


def _exec_command(target: str, named_file: list[str]) -> str:
    script = target.removesuffix(f" {HIDDEN}")
    words = [*named_file, script]
    is_a_module = not script.endswith(".py") and all(part.isidentifier() for part in script.split("."))
    if is_a_module:
        words = [*named_file, "-m", script]
    command = f"loadertune exec {as_typed(words)}"
    if script != target:
        command += " ARGS"  # A result does not keep the script's arguments.
    return command


def _can_be_edited(site: CallSite) -> bool:
    return bool(site.fingerprint) and not _INSTALLED.search(site.file) and not os.path.isabs(site.file)


def beyond_the_flags(result: Result) -> list[str]:
    """Returns what the script's flags cannot set: the training loader's keywords and remedies by name, and
    any other loader as a whole.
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
    return list(dict.fromkeys(missing))


def shortcut(result: Result) -> str | None:
    """Says what the script's own arguments gain alone, and what they cannot set."""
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
    seconds_now = result.baseline.projected_seconds
    if not seconds_now or result.shortcut is None or not result.shortcut.projected_seconds:
        return "is safe"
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
    """Returns a paragraph for each call in the script that builds a tuned loader."""
    paragraphs = []
    for answer in answers_of(result):
        if answer.workload.site is None:
            continue
        loader = answer.loaders[0]
        role = "loader" if loader is result else wording.role(loader)
        verb = "built" if answer.workload.accepts_code else "set up"
        call = f"{answer.site.call}(...)" if answer.site.call else "the call"
        paragraph = f"The {role} is {verb} by {call} at {answer.site.place}."
        if answer.is_a_change:
            paragraph += f" {_how_to_paste(answer)}"
        paragraphs.append(paragraph)
    return paragraphs


def _how_to_paste(answer: CallAnswer) -> str:
    site = answer.site
    if site.fingerprint and not set(answer.settings.keywords) <= set(site.takes):
        return "That call does not take all these keywords, so use exec or apply."
    if guard.is_needed_to_paste(answer):
        wrapped = f"{answer.names.tuned}({site.call})"
        why = (
            "build loaders that were not checked"
            if guard.may_build_others(answer)
            else "get another worker_init_fn"
        )
        return f"It may {why}, so to paste by hand, write {wrapped}(...) there, with the same arguments."
    named = [argument for argument in site.arguments if not argument.startswith("**")]
    spread = [argument for argument in site.arguments if argument.startswith("**")]
    if named:
        text = f"To paste by hand, replace {listed(named)} there with **{answer.names.loader_kwargs}."
    else:
        text = f"To paste by hand, add **{answer.names.loader_kwargs} there."
    if answer.wrap_dataset:
        text += f" Give it {answer.wrap_dataset}(dataset) in place of the dataset."
    if spread:
        text += f" Keep {listed(spread)}, less any of the arguments that the snippet's comment names."
    return text
