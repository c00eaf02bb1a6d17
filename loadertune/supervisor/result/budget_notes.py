"""Says what the budget did to the answer, and how large a budget would settle it."""

from collections.abc import Iterator

from loadertune.findings.budget import BUDGET_ENDED, BUDGET_EXTENDED, BUDGET_TOO_SMALL
from loadertune.results import Failure, Finding, Settings
from loadertune.search.budget import SEARCH_RESERVE
from loadertune.search.choice import fastest
from loadertune.search.planning import planner
from loadertune.search.planning.proposal import Proposal
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.units import format_seconds

_LEAST_SUGGESTED_SECONDS = 30


def budget_notes(tuning: LoaderTuning, chosen: Settings) -> Iterator[Finding]:
    """Yields a note if the tuning's time budget was extended, and one if it ran out too early.

    It ran out too early if nothing could be predicted, if a timing that the answer needs (`needed_to`) did
    not fit, or if a timing or a data check was cut off. With a fixed budget, any proposed settings that did
    not fit count too. The note suggests a larger --budget.
    """
    runner = tuning.runner
    budget = runner.budget
    if budget.reasons:
        yield BUDGET_EXTENDED.finding(
            f"The budget grew to {format_seconds(budget.seconds)}, to {budget.reasons[-1]}."
            " A --budget such as 60s is a hard limit."
        )

    proposals = list(planner.proposals(runner))
    unaffordable = []
    for proposal in proposals:
        if not budget.fits(runner.cost(proposal.settings), SEARCH_RESERVE):
            unaffordable.append(proposal)
    needed = {proposal.settings for proposal in unaffordable if proposal.needed_to}
    needed |= {trial.settings for trial in runner.log.trials if _ran_out_of_time(trial.failure)}
    is_unsettled = runner.forecast is None or bool(needed) or _check_was_cut_off(tuning, chosen)

    missing_seconds = sum(runner.cost(settings) for settings in needed)
    # The suggestion is generous, so that the next tuning does not fall short again.
    enough_seconds = 1.5 * (budget.spent + 2 * missing_seconds)
    seconds = max(2 * budget.seconds, enough_seconds, _LEAST_SUGGESTED_SECONDS)
    larger_budget = f"--budget {seconds:.0f}s"
    if is_unsettled and chosen == tuning.baseline:
        yield _too_small(tuning, proposals, larger_budget)
    elif is_unsettled or (unaffordable and not budget.extends):
        yield _ended(tuning, chosen, larger_budget)


def _ran_out_of_time(failure: Failure | None) -> bool:
    """Returns True if there is a failure, and its cause is that the budget ended."""
    return failure is not None and failure.code == "out-of-time"


def _check_was_cut_off(tuning: LoaderTuning, chosen: Settings) -> bool:
    """Returns True if time ran out during a data check, and the chosen workers' data was never read."""
    evidence = tuning.checks.evidence
    if chosen.num_workers > 0 and evidence.reading_of(chosen, tuning.workload):
        return False
    return any(_ran_out_of_time(reading.failure) for reading in (*evidence.readings, *evidence.references))


def _too_small(tuning: LoaderTuning, proposals: list[Proposal], larger_budget: str) -> Finding:
    """Returns the note that time ran out before anything better than the user's settings was verified.

    `proposals` are the settings that would have been timed next. If the first of them is predicted to be
    faster, the note says so. `larger_budget` is the option to suggest.
    """
    budget = format_seconds(tuning.runner.budget.seconds)
    sentences = [f"The budget of {budget} was too small to verify anything better."]
    forecast = tuning.runner.forecast
    if forecast:
        untried = [proposal.settings for proposal in proposals if proposal.settings != tuning.baseline]
        if untried and forecast.seconds(untried[0]) < forecast.seconds(tuning.baseline):
            run = format_seconds(forecast.seconds(untried[0]))
            sentences.append(f"With {untried[0]}, the run is predicted to take {run}.")
    sentences.append(f"Try {larger_budget}.")
    return BUDGET_TOO_SMALL.finding(" ".join(sentences))


def _ended(tuning: LoaderTuning, chosen: Settings, larger_budget: str) -> Finding:
    """Returns the note that time ran out before the search ended, and what more time would bring.

    `larger_budget` is the option to suggest, such as "--budget 120s".
    """
    when = "before the search did"
    best = fastest(tuning.runner.eligible())
    if best and best.settings != chosen and not tuning.was_checked(best.settings, was_timed=True):
        when = f"before other settings that looked faster ({best.settings}) could be confirmed"
    outcome = "would confirm the prediction"
    if tuning.runner.log.finished_trials(chosen):
        outcome = "may find better"
    budget = format_seconds(tuning.runner.budget.seconds)
    return BUDGET_ENDED.finding(f"The budget of {budget} ended {when}. {larger_budget} {outcome}.")
