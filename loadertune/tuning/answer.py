"""The best answer so far, whenever it is asked for."""

import math

from loadertune.model.reading import Evidence
from loadertune.remedies import could_change_the_data
from loadertune.results import Estimate, Settings, Workload
from loadertune.search import race
from loadertune.search.candidates import Candidates
from loadertune.search.choice import choose
from loadertune.search.gain import gain_of, wins
from loadertune.search.runner import TrialRunner

_PREDICTION_MUST_GAIN = 1.15  # over the best that was timed


def was_checked(settings: Settings, evidence: Evidence, workload: Workload, timed: bool = True) -> bool:
    """Whether the data was checked with these settings. A stream's prediction needs that very count."""
    if not could_change_the_data(settings) or settings == workload.baseline:
        return True
    if not any(reference.passes for reference in evidence.references):
        return False
    several = {n for r in evidence.readings if (n := r.settings.num_workers) > 1 and settings.num_workers}
    counts = {settings.num_workers, *(several if timed or not workload.stream else ())}
    return any(evidence.reading_of(settings.but(num_workers=count), workload) for count in counts)


def recommend(runner: TrialRunner, evidence: Evidence) -> Settings:
    log, forecast, baseline = runner.log, runner.forecast, runner.log.workload.baseline
    chosen = _best(runner, evidence)
    if not runner.constraints.allows(baseline):
        return chosen.settings if chosen else Settings()
    if chosen is None or forecast is None:
        return baseline
    has_won = wins(gain_of(log.trials, forecast, chosen.settings), forecast.estimate(baseline))
    return chosen.settings if has_won else baseline


def best_so_far(runner: TrialRunner, evidence: Evidence) -> Settings | None:
    """Whether or not it has been shown to beat the baseline."""
    best = _best(runner, evidence)
    return best.settings if best else None


def _best(runner: TrialRunner, evidence: Evidence) -> Estimate | None:
    log, forecast, workload = runner.log, runner.forecast, runner.log.workload
    if forecast is None:
        return None
    timed = {e.settings: e for e in race.eligible(runner) if was_checked(e.settings, evidence, workload)}
    raced = [t.settings for t in log.trials if t.purpose == "race" and t.settings != workload.baseline]
    if raced and raced[-1] in timed:
        return timed[raced[-1]]
    chosen = choose(list(timed.values()), runner.space)

    if any(settings.num_workers for settings in log.failed) or (log.failed and not timed):
        return chosen  # small batches were no guide to what full ones do

    def can_be_predicted(settings: Settings) -> bool:
        return was_checked(settings, evidence, workload, timed=False) and runner.constraints.allows(settings)

    leader = Candidates(forecast, runner.space, can_be_predicted).leader()
    to_beat = chosen.projected_seconds if chosen else math.inf
    if leader and leader.projected_seconds * _PREDICTION_MUST_GAIN < to_beat:
        return leader
    return chosen
