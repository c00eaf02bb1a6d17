"""Tells whether two workers' shares of a stream hold the same rows.

A stream has no index, so a row is recognised by hashes, which are called *marks* here. There are several
*kinds* of mark: the hash of each field, the hash of the whole sample, and the hashes of short runs of tokens
in a field. The runs stay the same however documents are packed into blocks.
"""

import itertools
from collections.abc import Iterator, Sequence

from loadertune.checks.stream_split.probe.shares import Share

WHOLE = "the whole sample"  # This is the kind of mark that hashes all of a sample's fields together.
_APART = 0.1  # Shares with less than this fraction of their marks in common hold different rows.
_TOGETHER = 0.25  # Shares with at least this fraction in common hold many of the same rows.
_MOST = 0.7  # A share counts as covered by others if they have this fraction of its marks.
_FEWEST_FOR_ROWS = 4  # Fewer distinct marks than this could be labels.
_MOST_FOR_TELLING = 24  # At most this many shares are compared in pairs by `telling_kinds`.
_COLLISION_MARGIN = 3  # Colliding shares may have this many times less in common than two reads of one.

Marks = dict[str, set[int]]  # This maps each kind of mark to the hashes that a share has of that kind.


def marks_of(share: Share, noisy_fields: frozenset[str] = frozenset()) -> Marks:
    """Returns the hashes by which one worker's rows can be recognised, ignoring `noisy_fields`.

    There is one set of hashes for whole samples, one for each field, and one for each field's short runs of
    tokens.
    """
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
    """Returns the fraction of their hashes that two workers have in common, relative to the smaller set.

    `kind` selects which hashes: those of whole samples, of one field, or of a field's runs of tokens.
    """
    ours = one.get(kind, set())
    theirs = other.get(kind, set())
    if not ours or not theirs:
        return 0.0
    return len(ours & theirs) / min(len(ours), len(theirs))


def noisy_fields(share: Share, exact_twin: Share) -> frozenset[str]:
    """Returns the fields that have no value in common between two reads of one worker's samples.

    `exact_twin` repeats `share` with the same seeds. Such fields are noise, and cannot identify a row.
    """
    marks = marks_of(share)
    twins = marks_of(exact_twin)
    names: set[str] = set()
    for sample in share.samples:
        names.update(sample)
    return frozenset(name for name in names if in_common(marks, twins, name) == 0)


def hold_the_same_rows(one: Marks, other: Marks) -> bool:
    """Returns True if two workers' samples, given by their hashes, have many rows in common.

    Runs of tokens are compared where there are any, since packing documents into blocks changes every other
    hash.
    """
    kinds = [kind for kind in one if kind.startswith("runs in ")]
    if not kinds:
        kinds = [WHOLE]
    if all(in_common(one, other, kind) >= _TOGETHER for kind in kinds):
        return True
    common = one[WHOLE] & other[WHOLE]
    return len(common) >= _FEWEST_FOR_ROWS


def telling_kinds(shares: Sequence[Marks]) -> list[str]:
    """Returns the kinds of hash that can tell workers' samples apart: some two have almost none in common.

    A kind is the hash of whole samples, of one field, or of a field's runs of tokens.
    """
    telling = []
    for kind in shares[0]:
        with_this_kind = [marks for marks in shares[:_MOST_FOR_TELLING] if marks.get(kind)]
        pairs = itertools.combinations(with_this_kind, 2)
        if any(in_common(one, other, kind) < _APART for one, other in pairs):
            telling.append(kind)
    return telling


def pairs_that_meet(shares: Sequence[Marks], kinds: list[str]) -> Iterator[tuple[Marks, Marks]]:
    """Yields pairs of workers' hashes that have a value in common, in one of the sets that `kinds` names.

    A table from each hash to the last worker that had it avoids comparing each of a thousand workers with
    every other.
    """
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
    """Returns the kinds of hash, such as one field's, in which two workers seem to have the same rows.

    They must agree about as well as `twins` do, which are two reads of one worker's samples.
    """
    colliding = []
    for kind in kinds:
        expected = in_common(*twins, kind)
        if expected > 0 and in_common(one, other, kind) >= expected / _COLLISION_MARGIN:
            colliding.append(kind)
    return colliding


def identifies_rows(marks: Marks, kind: str) -> bool:
    """Returns True if a worker's samples have enough distinct hashes of this kind to identify its rows.

    A few distinct values could be class labels, which different files may have in common.
    """
    return len(marks.get(kind, ())) >= _FEWEST_FOR_ROWS


def lies_within(child: Marks, parent: Marks, sibling: Marks) -> bool:
    """Returns True if `child` has many of the rows of `parent`, and almost none of those of `sibling`.

    Each is the hashes of one worker's samples. `parent` and `sibling` are two workers of one loader, and
    `child` is a worker of a loader that has twice as many.
    """
    for kind in parent:
        if in_common(child, parent, kind) >= _TOGETHER and in_common(child, sibling, kind) < _APART:
            return True
    return False


def covers(children: Sequence[Marks], parent: Marks, sibling: Marks) -> bool:
    """Returns True if the workers in `children` together got most of the rows that `parent` got.

    Each is the hashes of one worker's samples, and the children belong to a loader with twice as many
    workers. `sibling` is another worker beside `parent`, which shows which kinds of hash can tell rows apart.
    """
    for kind in kinds_that_identify_rows(parent, sibling):
        found: set[int] = set()
        for child in children:
            found.update(child.get(kind, ()))
        if len(parent[kind] & found) >= _MOST * len(parent[kind]):
            return True
    return False


def kinds_that_identify_rows(one: Marks, other: Marks) -> list[str]:
    """Returns the kinds of hash, such as a field's, that vary in worker `one` and hardly occur in `other`."""
    return [kind for kind in one if identifies_rows(one, kind) and in_common(one, other, kind) < _APART]
