"""Keeps a wrapper off any dataset but the kind that was checked, as when a flag adds a random transform."""

import textwrap
from dataclasses import replace

from loadertune.model.code import Code, printed_code
from loadertune.results import Workload

_WIDTH = 75  # inside wrap_dataset
_RETURN = "if not is_as_checked(dataset, checked):\n    return dataset\n"


def guard_for(workload: Workload) -> list[Code]:
    traits = workload.traits
    names = filter(str.isidentifier, traits.parts if traits else ())  # a result file is not trusted
    if not (text := " ".join(names).encode("ascii", "backslashreplace").decode()):
        return []
    checked = f'checked = "{text}"'
    if len(checked) > _WIDTH:
        lines = textwrap.fill(text, _WIDTH - 4, break_long_words=False)
        checked = f'checked = """\n{textwrap.indent(lines, "    ")}\n"""'
    return [replace(printed_code(__package__, "printed_guard"), guard=f"{checked}\n{_RETURN}")]


def unguarded(workload: Workload) -> Workload:
    traits = workload.traits and replace(workload.traits, parts=())
    return workload.but(traits=traits)
