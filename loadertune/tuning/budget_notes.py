"""What the budget did to the answer."""

from collections.abc import Iterator

from loadertune.model.reading import Evidence
from loadertune.model.units import format_seconds
from loadertune.results import Finding, Settings
from loadertune.search import strategies
from loadertune.search.choice import fastest
from loadertune.search.runner import TrialRunner
from loadertune.tuning.answer import was_checked


def budget_notes(runner: TrialRunner, evidence: Evidence, chosen: Settings) -> Iterator[Finding]:
    budget, forecast, log = runner.budget, runner.forecast, runner.log
    if budget.reasons:
        message = f"The budget grew to {format_seconds(budget.seconds)}, to {budget.reasons[-1]}."
        yield Finding("budget-extended", f"{message} A --budget such as 60s is a hard limit.")
    proposals = list(strategies.proposals(runner))
    unmet = [p for p in proposals if not budget.fits(runner.cost(p.settings), strategies.SEARCH_RESERVE)]
    cut_off = {t.settings for t in log.trials if t.failure and t.failure.code == "out-of-time"}
    needed = {proposal.settings for proposal in unmet if proposal.why} | cut_off
    checks = (*evidence.readings, *evidence.references)
    was_cut_off = any(check.failure and check.failure.code == "out-of-time" for check in checks)
    is_unchecked = was_cut_off and not (chosen.num_workers and evidence.reading_of(chosen, log.workload))
    seconds = max(2 * budget.seconds, 30, 1.5 * (budget.spent + 2 * sum(map(runner.cost, needed))))
    more = f"--budget {seconds:.0f}s"
    timed = forecast.measured if forecast else {}
    is_unsettled = forecast is None or bool(needed) or is_unchecked
    if chosen == log.workload.baseline and is_unsettled:
        batch = forecast.model.costs.cold.seconds if forecast else 0.0
        slow = f" A batch takes about {format_seconds(batch)}." if batch > 0.5 else ""
        hoped = next((proposal.settings for proposal in proposals if proposal.settings != chosen), chosen)
        hoped_seconds = forecast.estimate(hoped).projected_seconds if forecast else 0.0
        if forecast and hoped_seconds < forecast.estimate(chosen).projected_seconds:
            run = format_seconds(hoped_seconds)
            slow += f" With {hoped}, the run is predicted to take {run}, but that is unchecked."
        message = f"The budget was too small to verify anything better.{slow} Try {more}."
        yield Finding("budget-too-small", message, "problem")
    elif is_unsettled or (unmet and not budget.extends):
        outcome = "may find better" if chosen in timed else "would confirm the prediction"
        ended = "before the search did"
        best = fastest(
            estimate for settings, estimate in timed.items() if runner.constraints.allows(settings)
        )
        if best and not was_checked(best.settings, evidence, log.workload):
            ended = f"before the data was checked with the fastest settings ({best.settings})"
        yield Finding("budget-ended", f"The budget ended {ended}. {more} {outcome}.")
