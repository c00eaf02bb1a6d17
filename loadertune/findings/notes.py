"""Notes on what the answer changes, and on what its figures assume."""

from loadertune.results import FindingKind, Section

SEEDED_ORDER = FindingKind(
    code="seeded-order",
    section=Section.NOTE,
    meaning=(
        "The answer changes `persistent_workers`, which changes a seeded run's order of samples from the"
        " second epoch on."
    ),
)

CHECKPOINT_WORKERS = FindingKind(
    code="checkpoint-workers",
    section=Section.NOTE,
    meaning=(
        "The answer changes `num_workers`, and the loader's `state_dict` may load only with the worker count"
        " that saved it."
    ),
)

OUT_OF_ORDER = FindingKind(
    code="out-of-order",
    section=Section.NOTE,
    meaning=(
        "The answer has `in_order=False`, so the order of batches depends on timing and a seeded run is not"
        " repeatable."
    ),
)

ONE_PROCESS = FindingKind(
    code="one-process",
    section=Section.NOTE,
    meaning=(
        "The machine has several GPUs, but the answer was tuned for one training process. With DDP, give"
        " `--ranks`."
    ),
    is_about_the_tuning=True,
)

PINS_ELSEWHERE = FindingKind(
    code="pins-elsewhere",
    section=Section.NOTE,
    meaning=(
        "The model is not on the current CUDA device, which pinning would use, so `pin_memory` stays off."
    ),
    is_about_the_tuning=True,
)

WRAPPER_RULED_OUT = FindingKind(
    code="wrapper-ruled-out",
    section=Section.NOTE,
    meaning="`--wrap` or `--cache` could not use threads or a cache for this dataset. The message says why.",
)

TRY_A_WRAPPER = FindingKind(
    code="try-a-wrapper",
    section=Section.NOTE,
    meaning=(
        "Tuning with `--wrap` or `--cache` would probably find a faster answer. The message gives the most"
        " that it could gain."
    ),
)

OWN_CACHE = FindingKind(
    code="own-cache",
    section=Section.NOTE,
    meaning=(
        "The dataset caches the samples that it loads. The projected time assumes that it keeps all of them."
    ),
    is_urgent=False,
)

COLD_READS = FindingKind(
    code="cold-reads",
    section=Section.NOTE,
    meaning=(
        "A sample is faster to read a second time, as from the page cache. The message says which epochs"
        " were projected at the slower speed."
    ),
    is_urgent=False,
)

UNEVEN_EPOCH = FindingKind(
    code="uneven-epoch",
    section=Section.NOTE,
    meaning=(
        "The loader does not shuffle, and samples are slower in one part of the epoch. The trials therefore"
        " took samples from all over the epoch."
    ),
    is_urgent=False,
)

SLOW_SAMPLER = FindingKind(
    code="slow-sampler",
    section=Section.NOTE,
    meaning=(
        "The sampler takes noticeable time in each epoch. It runs in the training process, so workers cannot"
        " speed it up."
    ),
    is_urgent=False,
)

SLOW_START = FindingKind(
    code="slow-start",
    section=Section.NOTE,
    meaning=(
        "A spawn or forkserver worker is slow to start. The message divides that time into imports and"
        " pickling."
    ),
    is_urgent=False,
)

STUDY_SET_ASIDE = FindingKind(
    code="study-set-aside",
    section=Section.NOTE,
    meaning=(
        "The dataset's code has changed since the [study](usage.md#studies) was saved, so its timings were"
        " not reused."
    ),
    is_about_the_tuning=True,
)

STUDY_NOT_SAVED = FindingKind(
    code="study-not-saved",
    section=Section.FAILURE,
    meaning="The answer is valid, but it could not be written to the file that `--study` names.",
    fix="Free some disk space, or close the program that has locked the file.",
    level="problem",
    is_about_the_tuning=True,
)
