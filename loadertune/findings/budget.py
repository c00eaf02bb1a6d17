"""Findings about the time that the tuning was given."""

from loadertune.results import FindingKind, Section

BUDGET_EXTENDED = FindingKind(
    code="budget-extended",
    section=Section.NOTE,
    meaning="`--budget auto` went past a minute, and why",
    is_urgent=False,
    is_about_the_tuning=True,
)

BUDGET_ENDED = FindingKind(
    code="budget-ended",
    section=Section.NOTE,
    meaning="the answer's data is checked, but a longer `--budget` may find better, or confirm a prediction",
    is_about_the_tuning=True,
)

BUDGET_TOO_SMALL = FindingKind(
    code="budget-too-small",
    section=Section.NOTE,
    meaning="nothing was verified, so the answer is the baseline",
    level="problem",
    is_about_the_tuning=True,
)
