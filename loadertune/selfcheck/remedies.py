"""Runs each remedy's printed code on this machine, and compares its data with a plain loader's.

A tuning tries only the remedies that promise a gain, so most would otherwise never run here. Those that turn
themselves off on this platform are forced on, because only a real machine can show that they work there.
"""

import functools
import re
import sys
from dataclasses import dataclass

from loadertune import remedies
from loadertune.answer.snippet import snippet_as_module
from loadertune.machine.rules import rules_for
from loadertune.remedies.base import Remedy
from loadertune.results import Result, Settings, Workload
from loadertune.selfcheck.folder import Folder
from loadertune.selfcheck.outcomes import Check, Failed, Outcome, skipped

_WORKERS = 2
_SNIPPET_FILE = "loader_settings.py"
_NOT_OFFERED = "it is not offered here for any of the cases"
# Printed code that has one of these constants acts only on the platforms that the constant lists.
_PLATFORM_LISTS = ("TESTED_PLATFORMS", "CACHE_PLATFORMS")
# Printed code warns in these words when it falls back to plain loading.
_FALLBACK_WARNING = re.compile("tune again|cache is off", re.IGNORECASE)


@dataclass(frozen=True)
class Example:
    """A dataset and settings with which one remedy has something to do."""

    target: str
    workload: Workload
    settings: Settings


def remedy_checks(folder: Folder, tunings: dict[str, Result]) -> list[Check]:
    """Returns a check for each kind of remedy (extra code in an answer), that it leaves the data unchanged.

    `tunings` has the results of tuning the self-check's own datasets, under names such as "samples:Mixed". It
    may be empty now, because earlier checks fill it before these run.
    """
    one_of_each_kind: dict[str, Remedy] = {}
    for remedy in remedies.REMEDIES.values():
        one_of_each_kind.setdefault(remedy.parameter, remedy)

    checks = []
    for remedy in one_of_each_kind.values():
        run = functools.partial(_check_remedy, remedy, folder, tunings)
        checks.append(Check(f"{remedy.name} keeps the data", run))
    return checks


def _check_remedy(remedy: Remedy, folder: Folder, tunings: dict[str, Result]) -> Outcome:
    """Checks that a remedy, which is extra code that an answer may have, leaves the data unchanged.

    It reads the first of the self-check's datasets that the remedy applies to, with that code and with a
    plain DataLoader. If the code would turn itself off on this platform, it is forced on. The outcome is then
    only noted, and cannot fail the self-check.
    """
    example = example_for(remedy, tunings, sys.platform)
    if example is not None:
        return _compare_with_plain_loader(_snippet_of(example), example, folder)

    example = example_for(remedy, tunings, "linux")
    if example is None:
        return skipped(_NOT_OFFERED)
    snippet = _snippet_of(example)
    platform_lists = [name for name in _PLATFORM_LISTS if name in snippet]
    if not platform_lists:
        return skipped(_NOT_OFFERED)

    forced_on = snippet
    for name in platform_lists:  # A later assignment overrides the snippet's own list of platforms.
        forced_on += f"\n{name} = ({sys.platform!r},)\n"
    try:
        seen = _compare_with_plain_loader(forced_on, example, folder).seen
    except Failed as failure:
        seen = str(failure)
    return Outcome("noted", f"it is off on this platform. Forced on: {seen}")


def example_for(remedy: Remedy, tunings: dict[str, Result], platform: str) -> Example | None:
    """Returns the first dataset and settings with which a remedy (extra code) can be tried, or None.

    `tunings` has the results for the self-check's own datasets. Two workers are tried with each start method,
    and then no workers. `platform` is a value of `sys.platform`.
    """
    plain_settings = []
    for context in rules_for(None, None).searched:
        plain_settings.append(Settings(_WORKERS, context, persistent_workers=True))
    plain_settings.append(Settings())

    for target, result in tunings.items():
        for settings in plain_settings:
            if remedies.usable(remedy.name, settings, result.workload, platform):
                return Example(target, result.workload, settings.adding(remedy.name))
    return None


def _snippet_of(example: Example) -> str:
    """Returns the source of a module that holds the example's settings and the remedy's code."""
    return snippet_as_module(example.settings, example.workload)


def _compare_with_plain_loader(snippet: str, example: Example, folder: Folder) -> Outcome:
    """Reads the example's dataset in a new process with the generated code `snippet`, and judges its data.

    The check fails if the data differs from a plain loader's, or if the snippet fell back to plain loading.
    """
    snippet_file = folder.path / _SNIPPET_FILE
    snippet_file.write_text(snippet, encoding="utf-8")
    try:
        # -B writes no bytecode. Snippets follow each other within a second, so Python could mistake the
        # bytecode of the last snippet for this one's.
        done = folder.python("-B", "-m", "cases.read_through", example.target)
    finally:
        snippet_file.unlink()

    _, _, dataset_name = example.target.partition(":")
    how = f"{dataset_name} with {example.settings}"
    if done.stdout.strip() != "True":
        return Outcome("FAILED", f"other data, from {how}")
    if _FALLBACK_WARNING.search(done.stderr):
        return Outcome("FAILED", f"it fell back to plain loading, for {how}")
    return Outcome("passed", f"the same data, from {how}")
