"""Findings about a trial that failed. Most have the code of the `Failure` that the trial saved."""

from loadertune.results import FindingKind, Section

NOT_PICKLABLE = FindingKind(
    code="not-picklable",
    section=Section.FAILURE,
    meaning="spawn and forkserver cannot send the named attribute, or workers cannot send a batch",
    fix="use top-level functions; open files on first use",
    level="problem",
)

HANG = FindingKind(
    code="hang",
    section=Section.FAILURE,
    meaning=(
        "no batch came: for 3 s with workers waiting on a lock (Linux), 12 s idle, or 20 s busy; longer for"
        " slow batches. Except on Windows, it gives the line that waits, and whether on a lock, pool, queue"
        " or socket"
    ),
    fix="create pools, locks and connections in each process",
    level="problem",
)

WORKER_DIED = FindingKind(
    code="worker-died",
    section=Section.FAILURE,
    meaning="a worker crashed or was killed",
    fix="look for a native library that does not survive the start method",
    level="problem",
)

CRASH = FindingKind(
    code="crash",
    section=Section.FAILURE,
    meaning="the training process itself died",
    fix="its last output is shown",
    level="problem",
)

USER_ERROR = FindingKind(
    code="error",
    section=Section.FAILURE,
    meaning="your code raised",
    fix="your traceback is shown",
    level="problem",
)

OUT_OF_MEMORY = FindingKind(
    code="out-of-memory",
    section=Section.FAILURE,
    meaning="a trial was stopped as memory ran out",
    fix="fewer workers, or smaller batches",
    level="problem",
)

REMEDY_FAILED = FindingKind(
    code="remedy-failed",
    section=Section.FAILURE,
    meaning="a trial with a [speed-up](speed-ups.md) failed, so only that is ruled out",
)

SLOW_SHUTDOWN = FindingKind(
    code="slow-shutdown",
    section=Section.FAILURE,
    meaning="torch waits 5 s for each worker's exit; this is costed, not ruled out",
    fix="[on macOS](macos.md), forkserver or non-inheritable descriptors; else make threads daemons",
    level="problem",
)
