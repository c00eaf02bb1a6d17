"""Findings about the ranks of a distributed run."""

from loadertune.results import FindingKind, Section

NO_DISTRIBUTED_SAMPLER = FindingKind(
    code="no-distributed-sampler",
    section=Section.RANKS,
    meaning="a loader gives every rank its whole dataset",
    fix="add a `DistributedSampler`",
)

LAGGING_RANK = FindingKind(
    code="lagging-rank",
    section=Section.RANKS,
    meaning="one node or rank loads 1.3 times slower than another, or worse",
    fix="look at its storage and its share",
)

RANK_LOST = FindingKind(
    code="rank-lost",
    section=Section.RANKS,
    meaning="a rank died or went silent, and the run ended early",
    fix="see that rank's log",
    level="problem",
)
