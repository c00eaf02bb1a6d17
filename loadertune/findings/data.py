"""Findings about the data that several checks or remedies name. The others are declared by their check."""

from loadertune.results import FindingKind, Section

SHUFFLE_ALIKE = (
    "Shuffle alike in every worker, with a seed such as `info.seed - info.id` from `get_worker_info()`"
)

DUPLICATED_SAMPLES = FindingKind(
    code="duplicated-samples",
    section=Section.DATA,
    meaning="workers of a stream give the same samples",
    rules_out="2 or more workers",
    fix="shuffle alike in every worker, then split by `get_worker_info()`",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
    explains=("epoch-length-changes", "poorly-mixed", "unverified"),
)

EPOCH_LENGTH_CHANGES = FindingKind(
    code="epoch-length-changes",
    section=Section.DATA,
    meaning="the number of samples depends on the workers",
    rules_out=(
        "2 or more workers, or the count that loses samples; if your loader has 2 or more and the epoch"
        " grows with them, every other count"
    ),
    fix="divide the length between the workers; split only once",
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
    explains=("poorly-mixed", "unverified"),
)

REPEATED_RANDOMNESS = FindingKind(
    code="repeated-randomness",
    section=Section.DATA,
    meaning="random values agree between workers, or between epochs",
    rules_out="2 or more workers, and workers that restart, unless they are reseeded",
    fix="the `reseed` remedy, where it passes",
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

SAMPLES_DIFFER = FindingKind(
    code="samples-differ",
    section=Section.DATA,
    meaning="a field's value depends on how it was loaded",
    rules_out="that start method, or persistence; no workers, if your `worker_init_fn` sets the data up",
    fix=(
        "keep settings on the dataset, not in globals; do not reuse a buffer, or store a worker's share on"
        " the dataset"
    ),
    level="problem",
    may_be_allowed=True,
    is_about_data=True,
)

REMEDY_REJECTED = FindingKind(
    code="remedy-rejected",
    section=Section.DATA,
    meaning="one of our remedies changed the data, or did not cure the fault that it is for",
    rules_out="only that remedy",
)

FORK_AFTER_READ = FindingKind(
    code="fork-after-read",
    section=Section.HARM,
    meaning="workers hang, crash or misread if they are forked after the training process has read a sample",
    rules_out=(
        "fork, unless your loader forks now or your script"
        " [reads none first](scripts.md#reading-a-sample-yourself)"
    ),
    fix="set up again whenever `os.getpid()` changes; for files, the `own-files` remedy",
    may_be_allowed=True,
)

WORKER_AFFINITY = FindingKind(
    code="worker-affinity",
    section=Section.HARM,
    meaning="every worker is held to the same core",
    fix="the `all-cores` remedy",
    level="problem",
)

DROPPED_TAIL = FindingKind(
    code="dropped-tail",
    section=Section.NOTE,
    meaning=(
        "with `drop_last`, each worker of a stream drops its own short batch; counts that lose over 2% are"
        " ruled out"
    ),
    may_be_allowed=True,
)

UNVERIFIED = FindingKind(
    code="unverified",
    section=Section.DATA,
    meaning="a data check could not show that workers are safe. It says what is unknown",
    rules_out="every worker count but your own that the doubt applies to",
    fix="it says how to settle the doubt",
    may_be_allowed=True,
    is_about_data=True,
)
