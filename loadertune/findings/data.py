"""Findings about the data that several checks or remedies name. The others are declared by their check."""

from loadertune.results import FindingKind, Section

SHUFFLE_ALIKE = (
    "Shuffle alike in every worker, with a seed such as `info.seed - info.id` from `get_worker_info()`"
)

DUPLICATED_SAMPLES = FindingKind(
    code="duplicated-samples",
    section=Section.DATA,
    meaning="Several workers of an IterableDataset give the same samples.",
    rules_out="2 or more workers",
    fix="Shuffle with the same seed in every worker, and then split the samples by `get_worker_info()`.",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
    explains=("epoch-length-changes", "poorly-mixed", "unverified"),
)

EPOCH_LENGTH_CHANGES = FindingKind(
    code="epoch-length-changes",
    section=Section.DATA,
    meaning="The number of samples in an IterableDataset's epoch depends on the number of workers.",
    rules_out=(
        "2 or more workers, or each worker count that loses samples. If you use 2 or more workers now and"
        " the epoch grows with them, every other count is ruled out"
    ),
    fix="Divide the epoch's length between the workers, and split the samples only once.",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
    explains=("poorly-mixed", "unverified"),
)

REPEATED_RANDOMNESS = FindingKind(
    code="repeated-randomness",
    section=Section.DATA,
    meaning="Random values, such as those of augmentation, are the same in every worker or in every epoch.",
    rules_out="2 or more workers, and workers that are not persistent, unless each worker is reseeded",
    fix="The printed code reseeds each worker with the `reseed` remedy, if that passes the same check.",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
)

REPEATED_EPOCH = FindingKind(
    code="repeated-epoch",
    section=Section.DATA,
    meaning=(
        "An IterableDataset counts its epochs in `__iter__`. Workers that restart lose the count, and repeat"
        " the first epoch."
    ),
    rules_out="workers that are not persistent",
    fix="Set the epoch from the training loop, with a `set_epoch` method.",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
)

SAMPLES_DIFFER = FindingKind(
    code="samples-differ",
    section=Section.DATA,
    meaning="A sample has other values when workers load it than when the training process does.",
    rules_out=(
        "the start method under which the values differ, or persistent workers. If your `worker_init_fn`"
        " sets the data up, `num_workers=0` is ruled out"
    ),
    fix=(
        "Keep settings on the dataset, and not in globals. Do not reuse a buffer, or store a worker's share"
        " on the dataset."
    ),
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
)

REMEDY_REJECTED = FindingKind(
    code="remedy-rejected",
    section=Section.DATA,
    meaning=(
        "A remedy, which is code that loadertune would add, changed the data or did not cure the fault that"
        " it is for."
    ),
    rules_out="only that remedy",
)

FORK_AFTER_READ = FindingKind(
    code="fork-after-read",
    section=Section.HARM,
    meaning=(
        "Workers hang, crash or read wrong data if they are forked after the training process has read a"
        " sample itself."
    ),
    rules_out=(
        "the fork start method, unless your loader uses it now or your script [reads no sample"
        " first](scripts.md#reading-a-sample-yourself)"
    ),
    fix="Open handles again whenever `os.getpid()` changes. For files, the `own-files` remedy does that.",
    may_be_allowed=True,
)

WORKER_AFFINITY = FindingKind(
    code="worker-affinity",
    section=Section.HARM,
    meaning="Every worker is pinned to the same CPU core, so more workers load no faster.",
    fix="The `all-cores` remedy lets workers use all of the job's cores.",
    level="problem",
)

DROPPED_TAIL = FindingKind(
    code="dropped-tail",
    section=Section.NOTE,
    meaning=(
        "With `drop_last`, each worker of an IterableDataset drops its own last, short batch. Worker counts"
        " that lose over 2% of the batches are ruled out."
    ),
    may_be_allowed=True,
)

UNVERIFIED = FindingKind(
    code="unverified",
    section=Section.DATA,
    meaning=(
        "A data check could not show that workers deliver the same data. The message says what is unknown."
    ),
    rules_out="every worker count that is in doubt, except the one that you use now",
    fix="Follow the message, which says how to settle the doubt.",
    may_be_allowed=True,
    is_about_data=True,
)
