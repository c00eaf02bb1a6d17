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
    """What the inspection of the dataset recorded for the guard."""

    parts: tuple[str, ...] = ()  # The names of the datasets and transforms that the probes saw.


def checked_names(workload: Workload) -> list[str]:
    """Returns the names of the datasets and transforms that the data checks saw.

    If there are any, the printed `wrap_dataset` has them in a variable called `checked`.
    """
    traits = decode(GuardTraits, workload.traits or {})
    # The names go into the snippet, and they may come from a stranger's result file.
    return [name for name in traits.parts if name.isidentifier()]


def guard_for(workload: Workload) -> list[Code]:
    """Returns the check with which the pasted `wrap_dataset` begins.

    It leaves a dataset unwrapped if that holds a dataset class or a transform that the data checks did not
    see. The list is empty if no names of those were recorded.
    """
    names = checked_names(workload)
    if not names:
        return []

    escaped = " ".join(names).encode("ascii", "backslashreplace")
    text = escaped.decode()
    assignment = f'checked = "{text}"'
    if len(assignment) > _WIDTH:
        lines = textwrap.fill(text, _WIDTH - len(_INDENT), break_long_words=False)
        indented = textwrap.indent(lines, _INDENT)
        assignment = f'checked = """\n{indented}\n"""'
    code = printed_code(__package__, "printed_guard")
    return [replace(code, guard=f"{assignment}\n{_RETURN_UNWRAPPED}")]


def unguarded(workload: Workload) -> Workload:
    """Returns the workload without the recorded names of its dataset classes and transforms.

    A snippet that is built from it wraps any dataset, without first comparing that with the checked one.
    """
    if workload.traits is None:
        return workload
    return workload.but(traits={**workload.traits, "parts": []})
