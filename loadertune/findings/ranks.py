"""Findings about the ranks of a distributed run."""

from loadertune.results import FindingKind, Section

NO_DISTRIBUTED_SAMPLER = FindingKind(
    code="no-distributed-sampler",
    section=Section.RANKS,
    meaning="A loader gives its whole dataset to every rank.",
    fix="Add a `DistributedSampler`.",
)

LAGGING_RANK = FindingKind(
    code="lagging-rank",
    section=Section.RANKS,
    meaning="One node or rank takes at least 1.3 times as long to load a batch as another.",
    fix="Look at its storage, and at its share of the data.",
)

RANK_LOST = FindingKind(
    code="rank-lost",
    section=Section.RANKS,
    meaning="A rank died or stopped answering, so the run ended early.",
    fix="Read that rank's log.",
    level="problem",
)
