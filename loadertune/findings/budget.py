"""Findings about the time that the tuning was given."""

from loadertune.results import FindingKind, Section

BUDGET_EXTENDED = FindingKind(
    code="budget-extended",
    section=Section.NOTE,
    meaning="With `--budget auto`, tuning was given more than a minute. The message says why.",
    is_urgent=False,
    is_about_the_tuning=True,
)

BUDGET_ENDED = FindingKind(
    code="budget-ended",
    section=Section.NOTE,
    meaning=(
        "Tuning ran out of time. The answer's data was checked, but a longer `--budget` may find faster"
        " settings, or confirm a predicted speed."
    ),
    is_about_the_tuning=True,
)

BUDGET_TOO_SMALL = FindingKind(
    code="budget-too-small",
    section=Section.NOTE,
    meaning=(
        "Tuning ran out of time before any settings were verified, so the answer keeps the settings that you"
        " started with."
    ),
    level="problem",
    is_about_the_tuning=True,
)
