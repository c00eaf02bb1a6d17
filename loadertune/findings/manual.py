"""Writes the tables of docs/findings.md from the table of findings, so that the two cannot disagree.

The page's prose is edited by hand. Each table stands between two comments, and only that part is replaced.
"""

import re
import sys
from pathlib import Path

from loadertune.findings import table
from loadertune.results import FindingKind, Section

COMMAND = "./dev python -m loadertune.findings.manual docs/findings.md"
_END = "<!-- end of generated table -->"


def with_fresh_tables(page: str) -> str:
    """Returns the text of docs/findings.md with each generated table written anew."""
    for section in Section:
        start = f"<!-- generated table: {section.name.lower()} -->"
        old = re.search(f"{start}.*?{_END}", page, flags=re.DOTALL)
        if old is None:
            raise ValueError(f"The page needs the two lines {start} and {_END}.")
        new = f"{start}\n\n{_table_of(section)}\n\n{_END}"
        page = page.replace(old.group(), new)
    return page


def _table_of(section: Section) -> str:
    """Returns the Markdown table of the finding codes in one section."""
    rows = []
    for kind in table.all_kinds().values():
        if kind.section is section:
            rows.append(_cells_of(kind))
    # A column that is empty in every row is left out.
    headings = []
    for heading in rows[0]:
        if any(row[heading] for row in rows):
            headings.append(heading)

    rule = ["---"] * len(headings)
    lines = [_line(headings), _line(rule)]
    for row in rows:
        cells = [row[heading] for heading in headings]
        lines.append(_line(cells))
    return "\n".join(lines)


def _cells_of(kind: FindingKind) -> dict[str, str]:
    """Returns the cells of one finding code's row, keyed by their column headings."""
    return {
        "code": f"`{kind.code}`",
        "meaning": kind.meaning,
        "ruled out": kind.rules_out,
        "fix": kind.fix,
        "`--allow`": "yes" if kind.may_be_allowed else "",
    }


def _line(cells: list[str]) -> str:
    """Returns one row of a Markdown table."""
    escaped = [cell.replace("|", r"\|") for cell in cells]
    joined = " | ".join(escaped)
    return f"| {joined} |"


def main() -> None:
    """Rewrites the generated tables in the file that the command line names."""
    if len(sys.argv) != 2:
        sys.exit(f"Usage: {COMMAND}")
    path = Path(sys.argv[1])
    page = with_fresh_tables(path.read_text(encoding="utf-8"))
    path.write_text(page, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
