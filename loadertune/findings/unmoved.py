"""Rows that their check, remedy or framework does not declare yet."""

from loadertune.results import FindingKind, Section

EPOCH_LENGTH_CHANGES = FindingKind(
    code="epoch-length-changes",
    section=Section.DATA,
    meaning="the number of samples depends on the workers",
    rules_out=(
        "2 or more workers, or the count that loses samples; if your loader has 2 or more and the epoch"
        " grows with them, every other count"
    ),
    fix="divide the length between the workers",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
)

SHARED_HANDLE = FindingKind(
    code="shared-handle",
    section=Section.DATA,
    meaning="forked workers move the offset of a file, or need a socket, that was opened before they started",
    rules_out="2 or more forked workers; for a socket, any",
    fix="open it in each process",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
)

STALE_EPOCH = FindingKind(
    code="stale-epoch",
    section=Section.DATA,
    meaning="`set_epoch` does not reach persistent workers",
    rules_out="persistent workers",
    fix="keep the epoch in a shared tensor",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
)

REPEATED_EPOCH = FindingKind(
    code="repeated-epoch",
    section=Section.DATA,
    meaning="state that `__iter__` advances is lost with each worker",
    rules_out="workers that restart",
    fix="use `set_epoch`",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
)

WORKER_LEAK = FindingKind(
    code="worker-leak",
    section=Section.HARM,
    meaning="reading the same sample again keeps taking memory, over 256 MB in the run",
    rules_out="persistent workers; no workers, if you have some now",
    fix="find the list that grows or the handle left open",
    level="problem",
    may_be_allowed=True,
    is_precaution=True,
)

UNSPLIT_BETWEEN_RANKS = FindingKind(
    code="unsplit-between-ranks",
    section=Section.RANKS,
    meaning="ranks read the same samples of a stream",
    rules_out="workers, if only they overlap",
    fix="split the stream by rank",
    level="problem",
    may_be_allowed=True,
)

UNEQUAL_BATCHES = FindingKind(
    code="unequal-batches",
    section=Section.RANKS,
    meaning="one rank's epoch ends first, where DDP would hang",
    rules_out="a worker count that causes it",
    fix="stop every rank at one count",
    level="problem",
    may_be_allowed=True,
)

WORKER_LOST_RANK = FindingKind(
    code="worker-lost-rank",
    section=Section.RANKS,
    meaning="spawned workers are in no process group, so `get_rank()` raises or the code takes it for 0",
    rules_out="spawn and forkserver",
    fix="store the rank in `__init__`",
    level="problem",
)

CACHED_SAMPLES = FindingKind(
    code="cached-samples",
    section=Section.NOTE,
    meaning="what the answer's cache holds, and how much of it fits",
)

NOT_REPEATABLE = FindingKind(
    code="not-repeatable",
    section=Section.NOTE,
    meaning="where threads draw random numbers, a seeded run is not repeatable",
)

OUTER_STAGES = FindingKind(
    code="outer-stages",
    section=Section.SCRIPT,
    meaning="the stages that follow a WebLoader were not timed",
    is_urgent=False,
)
