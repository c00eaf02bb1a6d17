"""Notes on what the answer changes, and on what its figures assume."""

from loadertune.results import FindingKind, Section

SEEDED_ORDER = FindingKind(
    code="seeded-order",
    section=Section.NOTE,
    meaning="persistence changes a seeded run's order from the second epoch on",
)

CHECKPOINT_WORKERS = FindingKind(
    code="checkpoint-workers",
    section=Section.NOTE,
    meaning="the loader's `state_dict` may load only under the worker count that saved it",
)

OUT_OF_ORDER = FindingKind(
    code="out-of-order",
    section=Section.NOTE,
    meaning="with `in_order=False`, a seeded run is not repeatable",
)

ONE_PROCESS = FindingKind(
    code="one-process",
    section=Section.NOTE,
    meaning="the machine has several GPUs, but the answer is for one process. With DDP, give `--ranks`",
    is_about_the_tuning=True,
)

PINS_ELSEWHERE = FindingKind(
    code="pins-elsewhere",
    section=Section.NOTE,
    meaning="the model's GPU is not the current one, which pinning would use, so `pin_memory` stays off",
    is_about_the_tuning=True,
)

WRAPPER_RULED_OUT = FindingKind(
    code="wrapper-ruled-out",
    section=Section.NOTE,
    meaning="why `--wrap` or `--cache` could not use threads or a cache",
)

TRY_A_WRAPPER = FindingKind(
    code="try-a-wrapper",
    section=Section.NOTE,
    meaning="`--wrap` or `--cache` would probably pay, with the most that it could gain",
)

OWN_CACHE = FindingKind(
    code="own-cache",
    section=Section.NOTE,
    meaning="the dataset keeps what it loads, and the projection assumes that it keeps all of it",
    is_urgent=False,
)

COLD_READS = FindingKind(
    code="cold-reads",
    section=Section.NOTE,
    meaning="a cache makes a second read faster; says which epochs were projected cold",
    is_urgent=False,
)

UNEVEN_EPOCH = FindingKind(
    code="uneven-epoch",
    section=Section.NOTE,
    meaning="samples cost more in one part of an unshuffled epoch, so trials drew from all over it",
    is_urgent=False,
)

SLOW_SAMPLER = FindingKind(
    code="slow-sampler",
    section=Section.NOTE,
    meaning="the sampler's cost in each epoch, which no worker can take over",
    is_urgent=False,
)

SLOW_START = FindingKind(
    code="slow-start",
    section=Section.NOTE,
    meaning="a spawn or forkserver worker's start, split into imports and pickling",
    is_urgent=False,
)

STUDY_SET_ASIDE = FindingKind(
    code="study-set-aside",
    section=Section.NOTE,
    meaning="the dataset's code has changed, so the [study's](usage.md#studies) timings were not reused",
    is_about_the_tuning=True,
)

STUDY_NOT_SAVED = FindingKind(
    code="study-not-saved",
    section=Section.FAILURE,
    meaning="the answer stands, but `--study` could not write it into the study",
    fix="free the disk, or close the program that has locked the file",
    level="problem",
    is_about_the_tuning=True,
)
