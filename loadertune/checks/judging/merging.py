"""Joins findings that have the same code, so that the user sees each code once and can allow it once.

One fault usually shows in several readings and trials, in words that differ only in their figures. Different
faults may share a code too, and each must keep its text, or its bans would apply unexplained. So a merged
finding has all the bans, and every sentence that says something new.
"""

import re
from dataclasses import replace

from loadertune.results import Finding

_SENTENCE_END = re.compile(r"(?<=\.) ")
# This matches a count, such as "1 worker" or "over 1,200", but no digit in a name, such as `parts[2]`.
_FIGURE = re.compile(r"(?:over )?(?<![\w\[-])\d[\d,.]*(?: workers?)?")


def merged(findings: list[Finding]) -> list[Finding]:
    """Returns one finding for each code and level, in the order in which they first appear."""
    by_code: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        key = (finding.code, finding.level)
        if key in by_code:
            by_code[key] = _joined(by_code[key], finding)
        else:
            by_code[key] = finding
    return list(by_code.values())


def _joined(first: Finding, later: Finding) -> Finding:
    """Returns `first` with the bans of `later` added, and those sentences of `later` that are new."""
    already_said = {_without_figures(sentence) for sentence in _SENTENCE_END.split(first.message)}
    message = first.message
    for sentence in _SENTENCE_END.split(later.message):
        if _without_figures(sentence) not in already_said:
            message += f" {sentence}"

    fix = first.fix
    if message != first.message and later.fix not in fix:
        fix = f"{fix}\n{later.fix}".lstrip("\n")
    bans = tuple(dict.fromkeys(first.bans + later.bans))
    return replace(first, message=message, fix=fix, bans=bans)


def _without_figures(sentence: str) -> str:
    """Returns the sentence with "#" for each number, so that sentences can be compared by their words."""
    return _FIGURE.sub("#", sentence).removesuffix(".")
