"""Shows blocks as HTML. All text passes through `_tag`, which escapes it."""

import base64
import hashlib
import html
import re
from collections.abc import Sequence
from importlib import resources

from loadertune.report.blocks import (
    Alert,
    Block,
    Callout,
    Commands,
    Fit,
    Gallery,
    Group,
    Heading,
    Paragraph,
    Plot,
    Row,
    Snippet,
    Table,
    Title,
    Tone,
    Verbatim,
)
from loadertune.units import printable

_COPY_BUTTON_SCRIPT = """
document.querySelector("button").onclick = async ({target}) => {
  const code = document.getElementById("snippet");
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    target.textContent = "Copied";
  } catch {
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
};
"""
# These classes are styled in page.css.
_CLASSES = {
    Tone.DIM: "dim",
    Tone.GOOD_VERDICT: "verdict",
    Tone.OPEN_VERDICT: "verdict",
    Tone.BAD_VERDICT: "verdict",
}


def render_page(title: str, blocks: Sequence[Block]) -> str:
    """Return a self-contained HTML page. Its policy lets it load nothing, and run only the copy button."""
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    script_digest = hashlib.sha256(_COPY_BUTTON_SCRIPT.encode()).digest()
    script_hash = base64.b64encode(script_digest).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    lines = [
        "<!doctype html>",
        '<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        _tag("title", f"loadertune: {title}"),
        f"<style>{style}</style></head><body>",
        render(blocks),
        f"<script>{_COPY_BUTTON_SCRIPT}</script></body></html>",
    ]
    return "\n".join(lines) + "\n"


def render_for_notebook(blocks: Sequence[Block]) -> str:
    """Return the blocks as an HTML fragment for a notebook, with no style or script.

    The classes of the outer element keep MathJax from reading a $ as the start of a formula.
    """
    return f'<div class="tex2jax_ignore mathjax_ignore">{render(blocks)}</div>'


def render(blocks: Sequence[Block]) -> str:
    """Return the blocks as HTML elements, without a page around them."""
    return "\n".join(_render_block(block) for block in blocks)


def _render_block(block: Block) -> str:
    """Return one block as HTML."""
    match block:
        case Title():
            return _tag("h1", block.text)
        case Heading():
            return _tag("h2", block.text)
        case Paragraph(tone=Tone.STRONG):
            return f"<b>{_tag('p', block.text)}</b>"
        case Paragraph():
            return _tag("p", block.text, _CLASSES.get(block.tone, ""))
        case Alert():
            return _tag("p", f"Warning: {block.text}", "problem")
        case Callout():
            return _callout(block)
        case Verbatim():
            return _tag("pre", block.text)
        case Commands():
            return _tag("pre", block.as_script())
        case Snippet():
            # The code is not made printable, since the button has to copy it exactly.
            heading = '<h2>Paste this<button type="button">Copy</button></h2>'
            return f'{heading}<pre id="snippet">{html.escape(block.code)}</pre>'
        case Table():
            return _table(block)
        case Plot():
            return _plot(block)
        case Gallery():
            figures = "".join(_plot(plot) for plot in block.plots)
            return f'<div class="plots">{figures}</div>'
        case Group():
            return render(block.blocks)


def _tag(name: str, text: str, css_class: str = "") -> str:
    """Return an HTML element that holds this text, escaped. In a paragraph, `quoted` words become code."""
    attribute = f' class="{css_class}"' if css_class else ""
    escaped = html.escape(printable(text))
    if name == "p":
        escaped = re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped)
    return f"<{name}{attribute}>{escaped}</{name}>"


def _callout(callout: Callout) -> str:
    """Return a finding as a box with its code, its message and any fix. Its level sets the colour."""
    content = _tag("h3", callout.code) + _tag("p", callout.text)
    if callout.fix:
        content += _tag("pre", callout.fix)
    return f'<div class="{callout.level}">{content}</div>'


def _table(table: Table) -> str:
    """Return an HTML table that scrolls sideways if it is too wide."""
    caption = _tag("caption", table.caption) if table.caption else ""
    head = "".join(_tag("th", title) for title in table.header)
    body = "".join(_row(row) for row in table.rows)
    content = f"{caption}<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
    css_class = "" if table.fit is Fit.SPLIT else "figures"
    return f'<div class="scroll"><table class="{css_class}">{content}</table></div>'


def _row(row: Row) -> str:
    """Return one table row. A row without cells shows the reason why it has none."""
    cells = "".join(_tag("td", cell) for cell in row.cells or [row.instead])
    return f"<tr>{_tag('th', row.name)}{cells}</tr>"


def _plot(plot: Plot) -> str:
    """Return the plot's SVG, inside a captioned figure if it has a caption."""
    if not plot.caption:
        return plot.svg
    return f"<figure>{_tag('figcaption', plot.caption)}{plot.svg}</figure>"
