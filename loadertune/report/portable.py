"""Writes one snippet that picks its settings by platform."""

import textwrap

from loadertune.answer import set_up
from loadertune.answer.assignment import assignment, entries_of, instructions
from loadertune.answer.keywords import Answer
from loadertune.answer.names import Names, own_functions
from loadertune.answer.snippet import heading_against_clashes
from loadertune.remedies import tested_on
from loadertune.report.wording import platform_name
from loadertune.results import Machine, Result, Settings

ByPlatform = dict[str, tuple[Settings, Result]]
PLATFORMS = ("linux", "darwin", "win32")


def portable_snippet(chosen: ByPlatform) -> str:
    """Return code that picks the DataLoader settings by `sys.platform`, with one branch for each.

    `chosen` maps each measured platform to its settings and to the result that they come from. A last `else`
    branch serves the platforms that were not measured.
    """
    workloads = [result.workload for _, result in chosen.values()]
    names = Names(taken=own_functions(workloads))
    answers = {}
    for platform, (settings, result) in chosen.items():
        can_pin = result.machine.accelerator is not None
        answers[platform] = Answer(tested_on(platform, settings), (result.workload,), names, can_pin)
    replaces_pinning = any(answer.decides_pinning for answer in answers.values())

    text = "import sys\n\n"
    if any(answer.wrap_dataset for answer in answers.values()):
        text += f"\ndef {names.wrap_dataset}(dataset):  # unless a platform below has its own\n"
        text += f"{set_up.INDENT}return dataset\n\n\n"
    text += instructions(list(answers.values())) + "\n"
    keyword = "if"
    for platform in PLATFORMS:
        if platform in chosen:
            _, result = chosen[platform]
            text += f'{keyword} sys.platform == "{platform}":{_emulation_note(result.machine)}\n'
            text += _branch(answers[platform], replaces_pinning)
            keyword = "elif"
    text += "else:  # not measured\n"
    text += _branch(Answer(_fallback(chosen), (workloads[0],), names), replaces_pinning)
    return heading_against_clashes(text, workloads) + text


def _branch(answer: Answer, replaces_pinning: bool) -> str:
    """Return the body of one platform's `if sys.platform == ...` branch: extra code, and then keywords.

    Its imports stay inside the branch, since another platform may lack the package. `replaces_pinning` is
    True if any platform's answer sets `pin_memory`. `pins_untimed` is True if the user has `pin_memory` on,
    and this platform could not measure it.
    """
    blocks = set_up.shared_blocks(answer.codes)
    blocks += set_up.function_blocks(answer.codes, answer.names)
    entries = entries_of(answer)
    if replaces_pinning and answer.workload.pins_untimed and answer.workload.accepts("pin_memory"):
        # Another platform's answer makes the user delete their own value, so this one must give it back.
        entries[f"{answer.framework.keyword_prefix}pin_memory"] = "True"
    blocks.append(assignment(answer, entries))
    return textwrap.indent("\n\n".join(blocks), set_up.INDENT) + "\n"


def _emulation_note(machine: Machine) -> str:
    """Return a comment for the branch of a platform that was only emulated, or else ""."""
    if machine.like and machine.platform in PLATFORMS:
        return f"  # emulated on {platform_name(machine.platform)}"
    return ""


def _fallback(chosen: ByPlatform) -> Settings:
    """Return the settings for a platform that was not measured.

    They have no workers, unless the dataset needs some. Then the workers are spawned, which works everywhere.
    """
    for settings, result in chosen.values():
        if any(finding.rules_out(Settings()) for finding in result.findings):
            return settings.but(multiprocessing_context="spawn", remedies=(), pin_memory=False)
    return Settings()
