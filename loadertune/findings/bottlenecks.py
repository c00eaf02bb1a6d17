"""Findings that name what limits the loader. A result has at most one of them."""

from loadertune.results import FindingKind, Section

LIMITED_BY_CPU = FindingKind(
    code="limited-by-cpu",
    section=Section.BOTTLENECK,
    meaning="Making samples keeps the CPU cores busy, so CPU time limits the loader.",
)

LIMITED_BY_STORAGE = FindingKind(
    code="limited-by-storage",
    section=Section.BOTTLENECK,
    meaning="Samples spend most of their time waiting for a disk or a network.",
)

LIMITED_BY_STRAGGLERS = FindingKind(
    code="limited-by-stragglers",
    section=Section.BOTTLENECK,
    meaning="A few slow batches, or pauses in an IterableDataset, hold up the other batches.",
)

LIMITED_BY_HANDOVER = FindingKind(
    code="limited-by-handover",
    section=Section.BOTTLENECK,
    meaning=(
        "Sending batches from workers to the training process costs about as much as making them."
        " [`loadertune handoff`](handoff.md) measures that cost."
    ),
)

LIMITED_BY_START_UP = FindingKind(
    code="limited-by-start-up",
    section=Section.BOTTLENECK,
    meaning="Starting and stopping workers takes a large part of the run.",
)

LIMITED_BY_SAMPLER = FindingKind(
    code="limited-by-sampler",
    section=Section.BOTTLENECK,
    meaning="Training waits mostly for the sampler, which runs in the training process and not in workers.",
)

LIMITED_BY_STEP = FindingKind(
    code="limited-by-step",
    section=Section.BOTTLENECK,
    meaning="Loading keeps up with training, so the training step sets the speed.",
)
