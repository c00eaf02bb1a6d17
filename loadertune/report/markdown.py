"""Shows blocks as Markdown, to paste into a bug report. All text is escaped or stands in a code fence."""

import re
from collections.abc import Sequence

from loadertune.report.blocks import (
    Alert,
    Block,
    Callout,
    Commands,
    Gallery,
    Group,
    Heading,
    Paragraph,
    Plot,
    Snippet,
    Table,
    Title,
    Verbatim,
)
from loadertune.units import printable

# These characters would make markup, a mention or a link on GitHub.
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&#!$@]|:(?=//)|(?<=www)\.")


def render(blocks: Sequence[Block]) -> str:
    """Return the blocks as one Markdown document."""
    return _joined(blocks) + "\n"


def _joined(blocks: Sequence[Block]) -> str:
    """Render each block, and put an empty line between those that give any text."""
    rendered = [_render_block(block) for block in blocks]
    return "\n\n".join(text for text in rendered if text)


def _render_block(block: Block) -> str:
    """Return one block as Markdown. Plots cannot be shown, and give an empty string."""
    match block:
        case Title():
            # A report is pasted under a bug's own title, so its headings start small.
            return f"### {_escaped(block.text)}"
        case Heading():
            return f"#### {_escaped(block.text)}"
        case Paragraph():
            return _escaped(block.text)
        case Alert():
            return f"**Warning:** {_escaped(block.text)}"
        case Callout():
            text = f"**{_escaped(block.code)}:** {_escaped(block.text)}"
            if block.fix:
                text += "\n\n" + _fenced(printable(block.fix))
            return text
        case Verbatim():
            return _fenced(printable(block.text))
        case Commands():
            return _fenced(printable(block.as_script()), "sh")
        case Snippet():
            return _fenced(block.code, "python")
        case Table():
            return _table(block)
        case Group():
            return _joined(block.blocks)
        case Plot() | Gallery():
            return ""


def _escaped(text: str) -> str:
    """Return the text on one line, with a backslash before each character that could become markup."""
    with_backslashes = _MARKUP.sub(r"\\\g<0>", printable(text))
    return with_backslashes.replace("\n", " ")


def _fenced(text: str, language: str = "") -> str:
    """Return the text as a fenced code block."""
    # The fence is longer than any run of backticks in the text, which therefore cannot close it.
    fence = "```"
    while fence in text:
        fence += "`"
    return "\n".join([fence + language, text.removesuffix("\n"), fence])


def _table(table: Table) -> str:
    """Return a Markdown table, below its caption if it has one."""
    titles = [_escaped(title) for title in table.header]
    lines = [_line(titles), _line(["---"] * len(titles))]
    for row in table.rows:
        # Markdown would drop the spaces that indent a name.
        name = _escaped(row.name).replace("  ", "&emsp;")
        cells = [_escaped(cell) for cell in row.cells or [row.instead]]
        lines.append(_line([name, *cells]))
    if table.caption:
        lines = [_escaped(table.caption), "", *lines]
    return "\n".join(lines)


def _line(cells: list[str]) -> str:
    """Return one row of a Markdown table. The cells must be escaped already."""
    return f"| {' | '.join(cells)} |"
