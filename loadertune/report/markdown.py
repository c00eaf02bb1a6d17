"""Markdown to paste into a bug report."""

import re
from collections.abc import Iterable, Sequence

from loadertune.model.units import printable
from loadertune.report.comparison import Comparison

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#!$@]|:(?=//)|(?<=www)\.")


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).replace("\n", " ")


def table(header: Sequence[str], body: Iterable[tuple[str, Sequence[str]]]) -> str:
    rows = [list(map(_text, header)), ["---"] * len(header)]
    rows += [[_text(title).replace("  ", "&emsp;"), *map(_text, cells)] for title, cells in body]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown_of(comparison: Comparison) -> str:
    blocks = [
        *(f"**Warning:** {_text(warning)}" for warning in comparison.warnings),
        table(["", *comparison.names], comparison.rows),
        *map(_text, comparison.explanation),
        f"```python\n{comparison.snippet}```",
    ]
    return "\n\n".join(blocks) + "\n"
