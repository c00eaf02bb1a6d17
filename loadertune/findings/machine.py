"""Findings about the machine's limits, and about other programs that use it."""

from loadertune.results import Finding, FindingKind, Section

MEMORY_LIMIT = FindingKind(
    code="memory-limit",
    section=Section.MACHINE,
    meaning="more workers or longer queues would not fit in memory",
    fix="`--max-memory`, or the container's or job's limit",
)

SHARED_MEMORY_LIMIT = FindingKind(
    code="shared-memory-limit",
    section=Section.MACHINE,
    meaning="the queued batches would not fit in shared memory",
    fix="`docker run --shm-size=8g`, or `mount -o remount,size=8G /dev/shm`",
)

DESCRIPTOR_LIMIT = FindingKind(
    code="descriptor-limit",
    section=Section.MACHINE,
    meaning="the queued batches, or workers that restart on macOS, would need too many open files",
    fix="`ulimit -n 65536`; on macOS, `ulimit -n 10240` or persistent workers",
)

COPIED_OBJECTS = FindingKind(
    code="copied-objects",
    section=Section.MACHINE,
    meaning="each worker would copy a large list of Python objects",
    fix="pack the named list into one NumPy array, which workers do not copy",
)

DEVICE_BUSY = FindingKind(
    code="device-busy",
    section=Section.MACHINE,
    meaning="the GPU is in use, so nothing is copied to it, and your `pin_memory` stays",
    fix="tune again once it is free, or give `--device`",
    level="problem",
)

BUSY_MACHINE = FindingKind(
    code="busy-machine",
    section=Section.MACHINE,
    meaning="other programs use a fifth of the cores, and at least half of one",
    fix="tune again when the machine is idle",
    level="problem",
    is_about_the_tuning=True,
)


def device_busy(why: str) -> Finding:
    """Both the supervisor and a trial process may find the device in use, and they say the same."""
    return DEVICE_BUSY.finding(
        f"{why}, so no batch was copied to it and pin_memory was not searched. Tune again when it is free,"
        " or name another with --device."
    )
