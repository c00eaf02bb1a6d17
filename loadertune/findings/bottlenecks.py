"""Findings that name what limits the loader. A result has at most one of them."""

from loadertune.results import FindingKind, Section

LIMITED_BY_CPU = FindingKind(
    code="limited-by-cpu",
    section=Section.BOTTLENECK,
    meaning="making samples takes the cores",
)

LIMITED_BY_STORAGE = FindingKind(
    code="limited-by-storage",
    section=Section.BOTTLENECK,
    meaning="samples wait for a disk or a network",
)

LIMITED_BY_STRAGGLERS = FindingKind(
    code="limited-by-stragglers",
    section=Section.BOTTLENECK,
    meaning="a few slow batches, or the pauses of a stream, hold up the rest",
)

LIMITED_BY_HANDOVER = FindingKind(
    code="limited-by-handover",
    section=Section.BOTTLENECK,
    meaning=(
        "sending batches from workers costs about as much as making them; it points to [`loadertune"
        " handoff`](handoff.md)"
    ),
)

LIMITED_BY_START_UP = FindingKind(
    code="limited-by-start-up",
    section=Section.BOTTLENECK,
    meaning="starting and stopping workers takes much of the run",
)

LIMITED_BY_SAMPLER = FindingKind(
    code="limited-by-sampler",
    section=Section.BOTTLENECK,
    meaning="the sampler, which runs in the training process, takes most of the wait",
)

LIMITED_BY_STEP = FindingKind(
    code="limited-by-step",
    section=Section.BOTTLENECK,
    meaning="loading keeps up with the training step",
)
