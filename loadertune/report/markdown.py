"""A comparison to paste into a bug report."""

import re

from loadertune.model.units import printable
from loadertune.report.comparison import Comparison

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#!$@]|:(?=//)|(?<=www)\.")


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).replace("\n", " ")


def markdown_of(comparison: Comparison) -> str:
    rows = [["", *map(_text, comparison.names)], ["---"] * (len(comparison.names) + 1)]
    rows += [[_text(title).replace("  ", "&emsp;"), *map(_text, cells)] for title, cells in comparison.rows]
    blocks = [
        *(f"**Warning:** {_text(warning)}" for warning in comparison.warnings),
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        *map(_text, comparison.explanation),
        f"```python\n{comparison.snippet}```",
    ]
    return "\n\n".join(blocks) + "\n"
