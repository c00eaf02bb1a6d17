"""Findings about the machine's limits, and about other programs that use it."""

from loadertune.results import Finding, FindingKind, Section

MEMORY_LIMIT = FindingKind(
    code="memory-limit",
    section=Section.MACHINE,
    meaning="More workers, or a higher `prefetch_factor`, would not fit in memory.",
    fix="Raise `--max-memory`, or the memory limit of the container or the job.",
)

SHARED_MEMORY_LIMIT = FindingKind(
    code="shared-memory-limit",
    section=Section.MACHINE,
    meaning="The batches that workers queue up would not fit in shared memory.",
    fix="Enlarge it with `docker run --shm-size=8g`, or `mount -o remount,size=8G /dev/shm`.",
)

DESCRIPTOR_LIMIT = FindingKind(
    code="descriptor-limit",
    section=Section.MACHINE,
    meaning=(
        "The run would need more open files than the limit allows: for queued batches, or on macOS for"
        " workers that restart in each epoch."
    ),
    fix="Run `ulimit -n 65536`. On macOS, run `ulimit -n 10240` or use persistent workers.",
)

COPIED_OBJECTS = FindingKind(
    code="copied-objects",
    section=Section.MACHINE,
    meaning=(
        "The dataset holds a large list of Python objects, of which each worker would make its own copy in"
        " memory."
    ),
    fix="Pack the named list into one NumPy array, which forked workers do not copy.",
)

DEVICE_BUSY = FindingKind(
    code="device-busy",
    section=Section.MACHINE,
    meaning="The GPU is in use, so loadertune copied no batch to it and left `pin_memory` as you have it.",
    fix="Tune again once the GPU is free, or name another with `--device`.",
    level="problem",
)

BUSY_MACHINE = FindingKind(
    code="busy-machine",
    section=Section.MACHINE,
    meaning=(
        "Other programs were using at least a fifth of the cores, and at least half a core, so the timings"
        " are slower and noisier."
    ),
    fix="Tune again when the machine is idle.",
    level="problem",
    is_about_the_tuning=True,
)


def device_busy(why: str) -> Finding:
    """Returns the `device-busy` finding. `why` begins its message, and says how the GPU is in use.

    Both the supervisor and a trial process may find the GPU in use, and they share this wording.
    """
    return DEVICE_BUSY.finding(
        f"{why}, so no batch was copied to it and pin_memory was not searched. Tune again when it is free,"
        " or name another with --device."
    )
