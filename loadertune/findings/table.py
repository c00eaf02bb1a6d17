"""The one table of finding codes.

A saved finding has only a code. To learn how to treat it, such as whether `--allow` takes it, look its row
up here: `table.kind_of(finding).may_be_allowed`. The table joins the rows of this package with those that
each check, remedy and framework lists in its `kinds`.
"""

import functools
from collections.abc import Iterable

from loadertune.findings import bottlenecks, budget, data, failures, machine, notes, ranks, script
from loadertune.results import Finding, FindingKind, Section

_TOPICS = (data, ranks, script, failures, machine, notes, budget, bottlenecks)


@functools.cache
def all_kinds() -> dict[str, FindingKind]:
    """Returns every kind of finding by its code, in the order in which the manual lists them."""
    rows: list[FindingKind] = []
    for topic in _TOPICS:
        for value in vars(topic).values():
            if isinstance(value, FindingKind):
                rows.append(value)
    rows.extend(_rows_of_features())
    return join(rows)


def _rows_of_features() -> list[FindingKind]:
    """Returns the kinds of finding that the checks, the remedies and the frameworks declare."""
    # These are imported on first use, so that a check or a remedy may itself import this module.
    from loadertune.checks import CHECKS
    from loadertune.frameworks import FRAMEWORKS
    from loadertune.remedies import REMEDIES

    rows: list[FindingKind] = []
    for check in CHECKS:
        rows.extend(check.kinds)
    for remedy in REMEDIES.values():
        rows.extend(remedy.kinds)
    for framework in FRAMEWORKS:
        rows.extend(framework.kinds)
    return rows


def join(rows: Iterable[FindingKind]) -> dict[str, FindingKind]:
    """Indexes rows by code. Several features may list the same row, but two rows may not share a code."""
    by_code: dict[str, FindingKind] = {}
    for row in rows:
        first = by_code.setdefault(row.code, row)
        if first is not row:
            raise ValueError(f"The finding code {row.code!r} is declared twice.")
    return by_code


def kind_named(code: str) -> FindingKind:
    """Returns the kind of finding that has this code.

    A saved result may hold a code that this version lacks. Such a code gets a plain note's kind.
    """
    known = all_kinds().get(code)
    if known is not None:
        return known
    return FindingKind(code=code, section=Section.NOTE, meaning="")


def kind_of(finding: Finding) -> FindingKind:
    """Returns the row of the table that says how findings with this one's code are treated."""
    return kind_named(finding.code)


def allowable_codes() -> list[str]:
    """Returns the codes that `--allow` takes."""
    return [kind.code for kind in all_kinds().values() if kind.may_be_allowed]
