"""Findings about a user's script or notebook."""

from loadertune.results import FindingKind, Section

NO_MAIN_GUARD = FindingKind(
    code="no-main-guard",
    section=Section.SCRIPT,
    meaning=(
        "a spawned worker's import of the script would train, rewrite a file or register an exit handler,"
        " so spawn and forkserver are ruled out"
    ),
    is_urgent=False,
    leaves_only_fork=True,
)

DEFINED_IN_MAIN = FindingKind(
    code="defined-in-main",
    section=Section.SCRIPT,
    meaning=(
        "a live object or a script uses a class or function that workers cannot import, so spawn and"
        " forkserver are ruled out"
    ),
    is_urgent=False,
    leaves_only_fork=True,
)

DATASET_CHANGES = FindingKind(
    code="dataset-changes",
    section=Section.SCRIPT,
    meaning=(
        "the script [changes state](scripts.md#changes-to-the-dataset) that samples depend on, or a TARGET"
        " has a setter for it, so persistence is ruled out. If it changes within an epoch, as a model in"
        " training does, so are all workers, unless you have some now"
    ),
    level="problem",
    may_be_allowed=True,
)

LOADER_REBUILT = FindingKind(
    code="loader-rebuilt",
    section=Section.SCRIPT,
    meaning="the loader is built inside a loop over epochs, so persistence is ruled out",
    may_be_allowed=True,
)

LOADERS_SEEN = FindingKind(
    code="loaders-seen",
    section=Section.SCRIPT,
    meaning="the script's loaders, numbered for `--loader`",
    is_urgent=False,
)

LOST_ON_REAL_STEPS = FindingKind(
    code="lost-on-real-steps",
    section=Section.SCRIPT,
    meaning="the search's winner was no faster in the script's own loop, or failed there, so it was dropped",
)

GAIN_PROJECTED = FindingKind(
    code="gain-projected",
    section=Section.SCRIPT,
    meaning="why the gain could not be timed on [real steps](scripts.md#real-steps)",
    is_urgent=False,
)

BATCHES_REPLAYED = FindingKind(
    code="batches-replayed",
    level="problem",
    section=Section.SCRIPT,
    meaning="the script stores its first pass's batches, so only that pass is tuned",
)

STOPPED_EARLY = FindingKind(
    code="stopped-early",
    section=Section.SCRIPT,
    meaning="a script [that does not train](scripts.md#jobs-that-do-not-train) was stopped within its step",
)

KEEPS_WORKERS = FindingKind(
    code="keeps-workers",
    section=Section.SCRIPT,
    meaning="the loader's class starts its workers once, so they always persist",
    is_urgent=False,
)

UNSUPPORTED = FindingKind(
    code="unsupported",
    section=Section.SCRIPT,
    meaning="a further loader could not be tuned, and why. Its line stays as it is",
)

FILES_KEPT = FindingKind(
    code="files-kept",
    section=Section.SCRIPT,
    meaning="what was discarded; [your files](your-files.md) still have their sizes and times",
    is_urgent=False,
)

FILES_WRITTEN = FindingKind(
    code="files-written",
    section=Section.SCRIPT,
    meaning="what was discarded, and which of [your files](your-files.md) changed",
)
