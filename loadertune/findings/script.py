"""Findings about a user's script or notebook."""

from loadertune.results import FindingKind, Section

NO_MAIN_GUARD = FindingKind(
    code="no-main-guard",
    section=Section.SCRIPT,
    meaning=(
        "A spawned worker imports your script, and that import would train, rewrite a file or register an"
        " exit handler. So spawn and forkserver are ruled out."
    ),
    is_urgent=False,
    leaves_only_fork=True,
)

DEFINED_IN_MAIN = FindingKind(
    code="defined-in-main",
    section=Section.SCRIPT,
    meaning=(
        "The loader uses a class or a function that workers cannot import, such as one defined in a"
        " notebook. So spawn and forkserver are ruled out."
    ),
    is_urgent=False,
    leaves_only_fork=True,
)

DATASET_CHANGES = FindingKind(
    code="dataset-changes",
    section=Section.SCRIPT,
    meaning=(
        "The script [changes state](scripts.md#changes-to-the-dataset) that samples depend on, or the"
        " dataset has a setter for such state. Persistent workers would miss the change, so they are ruled"
        " out. If the state changes within an epoch, as a model in training does, all workers are ruled out,"
        " unless you use workers now."
    ),
    level="problem",
    may_be_allowed=True,
)

LOADER_REBUILT = FindingKind(
    code="loader-rebuilt",
    section=Section.SCRIPT,
    meaning=(
        "The script builds the loader anew in each epoch, so workers could not persist and"
        " `persistent_workers` is ruled out."
    ),
    may_be_allowed=True,
)

LOADERS_SEEN = FindingKind(
    code="loaders-seen",
    section=Section.SCRIPT,
    meaning="The message lists the script's loaders, with the numbers that `--loader` takes.",
    is_urgent=False,
)

LOST_ON_REAL_STEPS = FindingKind(
    code="lost-on-real-steps",
    section=Section.SCRIPT,
    meaning=(
        "The settings that won the search were no faster in the script's own training loop, or failed there,"
        " so they were dropped."
    ),
)

GAIN_PROJECTED = FindingKind(
    code="gain-projected",
    section=Section.SCRIPT,
    meaning=(
        "The speed-up is a projection, since it could not be timed on the script's [real"
        " steps](scripts.md#real-steps). The message says why."
    ),
    is_urgent=False,
)

BATCHES_REPLAYED = FindingKind(
    code="batches-replayed",
    level="problem",
    section=Section.SCRIPT,
    meaning=(
        "The script stores the batches of its first pass and trains on them again, so only that pass is"
        " tuned."
    ),
)

STOPPED_EARLY = FindingKind(
    code="stopped-early",
    section=Section.SCRIPT,
    meaning=(
        "A script [that does not train](scripts.md#jobs-that-do-not-train) was stopped in the middle of a"
        " step, so the step's time leaves out the rest."
    ),
)

KEEPS_WORKERS = FindingKind(
    code="keeps-workers",
    section=Section.SCRIPT,
    meaning=(
        "The loader's class starts its workers only once, so they persist whatever `persistent_workers` says."
    ),
    is_urgent=False,
)

UNSUPPORTED = FindingKind(
    code="unsupported",
    section=Section.SCRIPT,
    meaning=(
        "One of the script's other loaders could not be tuned. The message says why, and what that means for"
        " the line that builds it."
    ),
)

FILES_KEPT = FindingKind(
    code="files-kept",
    section=Section.SCRIPT,
    meaning=(
        "The script changed none of [your files](your-files.md) while it was tuned, judging by their sizes"
        " and times. The message lists the writes that were discarded."
    ),
    is_urgent=False,
)

FILES_WRITTEN = FindingKind(
    code="files-written",
    section=Section.SCRIPT,
    meaning=(
        "Some of [your files](your-files.md) changed while the script was tuned. The message lists them, and"
        " the writes that were discarded."
    ),
)
