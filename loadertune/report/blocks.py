"""The blocks that every report is made of.

A report is shown in the terminal, as HTML or as Markdown. So that no format has to know about results, a
report is first laid out as a list of these blocks (layout.py), and each format has one renderer that shows
any such list (terminal.py, markup.py and markdown.py).

All text in a block is plain text, and may come from the user. Escaping it is the renderer's job.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from loadertune.results.finding import Level


class Tone(enum.Enum):
    """How a paragraph stands out. Each renderer chooses its own look for these."""

    PLAIN = enum.auto()
    DIM = enum.auto()
    STRONG = enum.auto()
    CAUTION = enum.auto()
    GOOD_VERDICT = enum.auto()
    OPEN_VERDICT = enum.auto()
    BAD_VERDICT = enum.auto()


class Fit(enum.Enum):
    """How a table is fitted to a terminal. The other formats scroll, and need not fit it."""

    # It fills the width, and long row names wrap.
    FULL_WIDTH = enum.auto()
    # It takes only the room that its cells need, and is indented under its caption.
    COMPACT = enum.auto()
    # It has few rows and many columns, and is turned on its side where the terminal is narrow.
    TURN = enum.auto()
    # Its cells hold text and not figures. Columns that do not fit go on in another table below.
    SPLIT = enum.auto()


@dataclass(frozen=True)
class Title:
    """The name of what a report is about, shown as its top heading."""

    text: str


@dataclass(frozen=True)
class Heading:
    """The heading of one section of a report."""

    text: str


@dataclass(frozen=True)
class Paragraph:
    """Running text, which the renderer may wrap."""

    text: str
    tone: Tone = Tone.PLAIN


@dataclass(frozen=True)
class Alert:
    """A paragraph that begins with "Warning:"."""

    text: str


@dataclass(frozen=True)
class Callout:
    """A finding, shown under its code as a heading. `fix` is a command, a traceback or empty."""

    code: str
    level: Level
    text: str
    fix: str


@dataclass(frozen=True)
class Verbatim:
    """Lines that are shown as typed, such as a traceback."""

    text: str


@dataclass(frozen=True)
class Commands:
    """Commands to copy. Each step is a purpose and its command."""

    steps: Sequence[tuple[str, str]]

    def as_script(self) -> str:
        """Return the commands one to a line, each followed by its purpose as a shell comment."""
        return "\n".join(f"{command}  # {purpose.lower()}" for purpose, command in self.steps)


@dataclass(frozen=True)
class Snippet:
    """The Python code to paste."""

    code: str


@dataclass(frozen=True)
class Row:
    """One row of a table. `is_chosen` highlights the row of the recommended settings."""

    name: str
    cells: Sequence[str] = ()
    # A row without cells says here why it has none.
    instead: str = ""
    is_chosen: bool = False


@dataclass(frozen=True)
class Table:
    """A table. The header's first entry is over the rows' names, and the others are over their cells."""

    header: Sequence[str]
    rows: Sequence[Row]
    fit: Fit = Fit.FULL_WIDTH
    caption: str = ""
    # If this is set, a narrow terminal shows only this many of the last columns.
    essential_columns: int | None = None


@dataclass(frozen=True)
class Plot:
    """A chart, which only HTML shows. `svg` comes from plots.py, and is the one text that is not escaped."""

    svg: str
    caption: str = ""


@dataclass(frozen=True)
class Gallery:
    """Plots that stand side by side where there is room."""

    plots: Sequence[Plot]


@dataclass(frozen=True)
class Group:
    """Blocks that belong together. The terminal leaves no empty line between them."""

    blocks: Sequence["Block"]


Block = (
    Title
    | Heading
    | Paragraph
    | Alert
    | Callout
    | Verbatim
    | Commands
    | Snippet
    | Table
    | Plot
    | Gallery
    | Group
)
