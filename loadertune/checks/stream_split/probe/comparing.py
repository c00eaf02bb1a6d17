"""Tells whether two shares hold the same rows.

A stream has no index, so a row is known by its *marks*: the values of a field, of all fields together, or
the short runs of tokens in a field, which stay the same however documents are packed into blocks.
"""

import itertools
from collections.abc import Iterator, Sequence

from loadertune.checks.stream_split.probe.shares import Share

WHOLE = "the whole sample"
_APART = 0.1  # Shares with less than this fraction of their marks in common hold different rows.
_TOGETHER = 0.25  # With at least this fraction, they hold many of the same.
_MOST = 0.7  # A share whose marks are found in this fraction is all there.
_FEWEST_FOR_ROWS = 4  # Fewer distinct marks than this could be labels.
_MOST_FOR_TELLING = 24

Marks = dict[str, set[int]]


def marks_of(share: Share, noisy_fields: frozenset[str] = frozenset()) -> Marks:
    marks: Marks = {WHOLE: set()}
    for sample in share.samples:
        steady = {name: value for name, value in sample.items() if name not in noisy_fields}
        if steady:
            marks[WHOLE].add(hash(tuple(steady.values())))
        for name, value in steady.items():
            marks.setdefault(name, set()).add(value)
    for name, runs in share.runs.items():
        if name not in noisy_fields:
            marks[f"runs in {name}"] = runs
    return marks


def in_common(one: Marks, other: Marks, kind: str) -> float:
    """Returns the fraction of the smaller set of marks that the other has too."""
    ours = one.get(kind, set())
    theirs = other.get(kind, set())
    if not ours or not theirs:
        return 0.0
    return len(ours & theirs) / min(len(ours), len(theirs))


def noisy_fields(share: Share, exact_twin: Share) -> frozenset[str]:
    """Returns the fields of which two reads with the very same seeds have no value in common."""
    marks = marks_of(share)
    twins = marks_of(exact_twin)
    names = {name for sample in share.samples for name in sample}
    return frozenset(name for name in names if in_common(marks, twins, name) == 0)


def hold_the_same_rows(one: Marks, other: Marks) -> bool:
    """Returns True if no kind of mark tells the two apart. Packing moves all marks but the runs."""
    kinds = [kind for kind in one if kind.startswith("runs in ")] or [WHOLE]
    if all(in_common(one, other, kind) >= _TOGETHER for kind in kinds):
        return True
    common = one[WHOLE] & other[WHOLE]
    return len(common) >= _FEWEST_FOR_ROWS


def telling_kinds(shares: Sequence[Marks]) -> list[str]:
    """Returns the kinds of mark by which some two of these shares differ entirely."""
    telling = []
    for kind in shares[0]:
        pairs = itertools.combinations([marks for marks in shares[:_MOST_FOR_TELLING] if marks.get(kind)], 2)
        if any(in_common(one, other, kind) < _APART for one, other in pairs):
            telling.append(kind)
    return telling


def pairs_that_meet(shares: Sequence[Marks], kinds: list[str]) -> Iterator[tuple[Marks, Marks]]:
    """Yields the pairs that have a mark in common, without comparing each of a thousand with every other."""
    pairs: set[tuple[int, int]] = set()
    for kind in kinds:
        last_holder: dict[int, int] = {}
        for number, marks in enumerate(shares):
            for mark in marks.get(kind, ()):
                if mark in last_holder:
                    pairs.add((last_holder[mark], number))
                last_holder[mark] = number
    for one, other in sorted(pairs):
        yield shares[one], shares[other]


def colliding_kinds(one: Marks, other: Marks, kinds: list[str], twins: tuple[Marks, Marks]) -> list[str]:
    """Returns the kinds in which two shares agree about as well as two reads of one share, the `twins`."""
    colliding = []
    for kind in kinds:
        expected = in_common(*twins, kind)
        if expected > 0 and in_common(one, other, kind) >= expected / 3:
            colliding.append(kind)
    return colliding


def names_rows(marks: Marks, kind: str) -> bool:
    """Returns False for marks that are so few that they could be labels, which two files may share."""
    return len(marks.get(kind, ())) >= _FEWEST_FOR_ROWS


def lies_within(child: Marks, parent: Marks, sibling: Marks) -> bool:
    """Returns True if some kind of mark ties the child to the parent, and not to the parent's sibling."""
    for kind in parent:
        if in_common(child, parent, kind) >= _TOGETHER and in_common(child, sibling, kind) < _APART:
            return True
    return False


def covers(children: Sequence[Marks], parent: Marks, sibling: Marks) -> bool:
    """Returns True if the children together have most of the parent's rows."""
    for kind in kinds_that_name_rows(parent, sibling):
        found = set().union(*(child.get(kind, set()) for child in children))
        if len(parent[kind] & found) >= _MOST * len(parent[kind]):
            return True
    return False


def kinds_that_name_rows(one: Marks, other: Marks) -> list[str]:
    """Returns the kinds of mark by which a row of the first share is told from those of the other."""
    return [kind for kind in one if names_rows(one, kind) and in_common(one, other, kind) < _APART]
