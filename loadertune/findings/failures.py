"""Findings about a trial that failed. Most have the code of the `Failure` that the trial saved."""

from loadertune.results import FindingKind, Section

NOT_PICKLABLE = FindingKind(
    code="not-picklable",
    section=Section.FAILURE,
    meaning=(
        "The named attribute of the dataset cannot be pickled for spawn or forkserver workers, or a batch"
        " cannot be pickled to leave a worker."
    ),
    fix="Define functions at the top level of a module, and open files on first use.",
    level="problem",
)

HANG = FindingKind(
    code="hang",
    section=Section.FAILURE,
    meaning=(
        "No batch arrived in time. The limit is 3 s if workers wait on a lock (on Linux), 12 s if they are"
        " idle and 20 s if they are busy, or longer if batches are slow. Except on Windows, the message names"
        " the line that waits, and whether it waits on a lock, a pool, a queue or a socket."
    ),
    fix="Create pools, locks and connections in each process.",
    level="problem",
)

WORKER_DIED = FindingKind(
    code="worker-died",
    section=Section.FAILURE,
    meaning="A worker process crashed or was killed.",
    fix="Look for a native library that does not work under this start method.",
    level="problem",
)

CRASH = FindingKind(
    code="crash",
    section=Section.FAILURE,
    meaning="The process that reads from the loader, which stands in for your training process, died.",
    fix="Read its last output, which is shown.",
    level="problem",
)

USER_ERROR = FindingKind(
    code="error",
    section=Section.FAILURE,
    meaning="Your code raised an exception during loading.",
    fix="Read the traceback, which is shown.",
    level="problem",
)

OUT_OF_MEMORY = FindingKind(
    code="out-of-memory",
    section=Section.FAILURE,
    meaning="A trial was stopped because the machine was running out of memory.",
    fix="Use fewer workers or smaller batches.",
    level="problem",
)

REMEDY_FAILED = FindingKind(
    code="remedy-failed",
    section=Section.FAILURE,
    meaning=(
        "A trial that used one of loadertune's [speed-ups](speed-ups.md) failed, so only that speed-up is"
        " ruled out."
    ),
)

SLOW_SHUTDOWN = FindingKind(
    code="slow-shutdown",
    section=Section.FAILURE,
    meaning=(
        "Workers do not exit promptly, so torch waits 5 s for each at every shutdown. That time counts"
        " against these settings, but does not rule them out."
    ),
    fix=(
        "[On macOS](macos.md), use forkserver or make file descriptors non-inheritable. Elsewhere, make the"
        " dataset's threads daemons."
    ),
    level="problem",
)
