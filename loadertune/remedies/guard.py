"""Keeps a pasted wrapper off any dataset but the kind that was checked.

A wrapper that is safe today may not be once a flag of the script adds a random transform. So the inspection
records the names of the dataset's parts, and `wrap_dataset` begins by comparing the dataset that it is given
with those names. printed_guard.py holds that comparison.
"""

import textwrap
from dataclasses import dataclass, replace

from loadertune.remedies.code import Code, printed_code
from loadertune.results import Workload
from loadertune.results.codec import decode

_WIDTH = 75  # A line inside wrap_dataset may be this long, not counting its indentation.
_INDENT = "    "
_RETURN_UNWRAPPED = "if not is_as_checked(dataset, checked):\n    return dataset\n"


@dataclass(frozen=True)
class GuardTraits:
    parts: tuple[str, ...] = ()  # The names of the datasets and transforms that the probes saw.


def checked_names(workload: Workload) -> list[str]:
    """Returns the names of the dataset's parts. If there are any, `wrap_dataset` has them in `checked`."""
    traits = decode(GuardTraits, workload.traits or {})
    # The names go into the snippet, and they may come from a stranger's result file.
    return [name for name in traits.parts if name.isidentifier()]


def guard_for(workload: Workload) -> list[Code]:
    """Returns the guard's code, or nothing if no parts are known."""
    names = checked_names(workload)
    if not names:
        return []

    text = " ".join(names).encode("ascii", "backslashreplace").decode()
    assignment = f'checked = "{text}"'
    if len(assignment) > _WIDTH:
        lines = textwrap.fill(text, _WIDTH - len(_INDENT), break_long_words=False)
        assignment = f'checked = """\n{textwrap.indent(lines, _INDENT)}\n"""'
    code = printed_code(__package__, "printed_guard")
    return [replace(code, guard=f"{assignment}\n{_RETURN_UNWRAPPED}")]


def unguarded(workload: Workload) -> Workload:
    """Returns a workload whose snippet has no guard."""
    if workload.traits is None:
        return workload
    return workload.but(traits={**workload.traits, "parts": []})
