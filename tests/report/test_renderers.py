"""Every renderer shows every block, and the user's text stays text in all of them."""

from typing import get_args

import pytest

from loadertune.report import blocks, markdown, markup, terminal
from loadertune.report.blocks import Fit, Row, Table

RENDERERS = {"terminal": terminal.render, "html": markup.render, "markdown": markdown.render}
NASTY = "<i>[red]\x1b[2J"


def blocks_holding(text):
    """Return one of each block that can hold the user's text, with this text in every field."""
    rows = [Row(text, [text])]
    return [
        blocks.Title(text),
        blocks.Heading(text),
        blocks.Paragraph(text),
        blocks.Alert(text),
        blocks.Callout(text, "problem", text, text),
        blocks.Verbatim(text),
        blocks.Commands([(text, text)]),
        blocks.Group([blocks.Paragraph(text)]),
        *[Table([text, text], rows, fit, caption=text) for fit in Fit],
    ]


def name_of(block):
    """Return a block's class name, to serve as its test's id."""
    return type(block).__name__


def test_the_samples_cover_every_block_that_holds_the_users_text():
    covered = {type(block) for block in blocks_holding("")}
    assert set(get_args(blocks.Block)) - covered == {blocks.Snippet, blocks.Plot, blocks.Gallery}


@pytest.mark.parametrize("block", [*blocks_holding("needle"), blocks.Snippet("needle\n")], ids=name_of)
@pytest.mark.parametrize("render", RENDERERS.values(), ids=RENDERERS)
def test_a_blocks_text_is_shown(render, block):
    assert "needle" in render([block])


@pytest.mark.parametrize("render", RENDERERS.values(), ids=RENDERERS)
def test_control_characters_are_spelled_out(render):
    assert "\x1b" not in render(blocks_holding(NASTY))


def test_html_has_none_of_the_users_tags():
    assert "<i>" not in markup.render([*blocks_holding(NASTY), blocks.Snippet(NASTY)])


@pytest.mark.parametrize("fit", Fit)
def test_the_terminal_reads_no_markup_in_a_table(fit):
    table = Table(["[red]a", "[red]b"], [Row("[red]c", ["[red]d"])], fit)
    assert terminal.render([table]).count("[red]") == 4


def test_backticks_cannot_close_a_fence():
    assert markdown.render([blocks.Verbatim("```\n<i>")]) == "````\n```\n<i>\n````\n"


@pytest.mark.parametrize("render", [terminal.render, markdown.render])
def test_only_html_shows_a_plot(render):
    assert render([blocks.Gallery([blocks.Plot("<svg></svg>", "Memory")])]).strip() == ""


def test_a_row_without_cells_says_why_across_the_columns():
    rows = [Row("queue", ["1", "22"]), Row("ring", instead="not measured: no time")]
    assert terminal.render([Table(["", "a", "b"], rows, Fit.COMPACT)]).splitlines() == [
        "         a   b",
        "  queue  1  22",
        "  ring   not measured: no time",
    ]
