"""New, interleaved measurements: first among the finalists, then against the baseline."""

from loadertune.results import Estimate, Settings
from loadertune.search import gain as gains
from loadertune.search.bench import Filter, anything
from loadertune.search.choice import NEGLIGIBLE_SECONDS, choose, fastest
from loadertune.search.runner import TrialRunner
from loadertune.search.strategies import SEARCH_RESERVE

_CLOSE = 1.1
_SURE = 0.02  # a relative error that a repeat would not improve on
_FINALISTS = 2
_MOST_ROUNDS = 7
_COSTLY_RACE = 0.25  # of the time spent so far, or of the base budget


def eligible(runner: TrialRunner) -> list[Estimate]:
    measured = runner.forecast.measured.values() if runner.forecast else ()
    return [estimate for estimate in measured if runner.constraints.allows(estimate.settings)]


def confirm(runner: TrialRunner, only: Filter = anything) -> None:
    """Repeats the close contenders, since the fastest of many single trials is partly the luckiest."""
    estimates, baseline = eligible(runner), runner.log.workload.baseline
    best, chosen = fastest(estimates), choose(estimates, runner.space)
    if runner.forecast is None or best is None or chosen is None or chosen.settings == baseline:
        return
    others = (e for e in estimates if e.settings != baseline)  # the baseline has its turn in the race
    close = [e for e in others if NEGLIGIBLE_SECONDS < e.projected_seconds < _CLOSE * best.projected_seconds]
    if len(close) < 2 or max(estimate.error for estimate in close) < _SURE:
        return
    favoured = min((estimate.settings for estimate in close), key=runner.forecast.model.run_seconds)
    if chosen is best and favoured == chosen.settings:
        return  # the model owes nothing to these trials' luck
    close.sort(key=lambda e: (e is not chosen, e.projected_seconds))
    for settings in (estimate.settings for estimate in close[:_FINALISTS] if estimate.trials == 1):
        is_affordable = runner.budget.fits(runner.cost(settings), SEARCH_RESERVE)
        if only(settings) and runner.reads_cold(settings) and is_affordable:
            runner.measure(settings, "confirm")


def race(runner: TrialRunner, challenger: Settings) -> None:
    """Takes turns. The number of rounds depends on the search's figures and on the race's noise, never on
    who is ahead: stopping when the result looks good would make the interval too narrow.
    """
    log, budget, forecast = runner.log, runner.budget, runner.forecast
    order = [challenger, log.workload.baseline]
    if forecast is None or not all(settings in forecast.measured for settings in order):
        return
    expected = gains.from_estimates(*(forecast.measured[settings] for settings in order))
    is_clear, rounds = gains.is_clear(expected), gains.rounds_for(expected)
    cost = rounds * sum(map(runner.cost, order))
    if not budget.could_fit(cost) or (is_clear and cost > _COSTLY_RACE * max(budget.base, budget.spent)):
        return
    budget.make_room(cost, f"race {challenger} against your own settings")
    for _ in range(rounds):
        if not _round(runner, order):
            return
    pairs = gains.pairs_of(log.trials, forecast.model, challenger)
    needed = min(_MOST_ROUNDS, gains.pairs_needed(pairs, expected.ratio))
    for _ in range(needed - rounds if needed > len(pairs) else 0):
        if not budget.fits(sum(map(runner.cost, order))) or not _round(runner, order):
            return


def _round(runner: TrialRunner, order: list[Settings]) -> bool:
    """One trial of each. False if one would read cached samples and the other not."""
    workload = runner.log.workload
    if workload.shared_cache and not workload.stream:
        most = [runner.length(settings).most_batches or workload.batches for settings in order]
        if any(map(runner.reads_cold, order)) and sum(most) > runner.log.unread_batches:
            return False
    for settings in order:
        if not runner.budget.could_fit(runner.cost(settings)) or not runner.measure(settings, "race").ok:
            return False
    order.reverse()
    return True
