"""New, interleaved measurements: first among the finalists, then against the baseline."""

import math
import statistics

from loadertune.model.result import Estimate, Gain
from loadertune.model.settings import Settings
from loadertune.model.trial import Trial
from loadertune.model.workload import Workload
from loadertune.search.bench import Bench
from loadertune.search.choice import NEGLIGIBLE_SECONDS, choose, fastest
from loadertune.search.projection import PRIOR_NOISE, estimates_of, project

_CLOSE = 1.15
_FINALISTS = 3
_CONFIRMATIONS = 2
_MOST_ROUNDS = 6
_LEAST_GAIN = 1.02
_T_95 = (2.92, 2.35, 2.13, 2.02, 1.94, 1.89)  # Student's t by rounds; the prior adds two degrees of freedom


def eligible(bench: Bench) -> list[Estimate]:
    return [e for e in estimates_of(bench.trials, bench.workload).values() if bench.allows(e.settings)]


def confirm(bench: Bench) -> None:
    """Repeats the close contenders, since the fastest of many single trials is partly the luckiest."""
    for round_number in range(_CONFIRMATIONS):
        estimates = eligible(bench)
        best, chosen = fastest(estimates), choose(estimates, bench.space)
        if best is None or chosen is None or best.projected_seconds < NEGLIGIBLE_SECONDS:
            return
        if chosen.settings == bench.workload.baseline:
            return
        # The baseline has its turn in the race.
        rivals = (e for e in estimates if e.settings != bench.workload.baseline)
        close = [e for e in rivals if e.projected_seconds < _CLOSE * best.projected_seconds]
        close.sort(key=lambda e: (e is not chosen, e.projected_seconds))
        if len(close) < 2 or (round_number and chosen.trials > 1):
            return
        for estimate in close[:_FINALISTS]:
            if estimate.trials <= round_number + 1 and bench.affords(estimate.settings, "confirm"):
                bench.measure(estimate.settings, "confirm")


def race(bench: Bench, challenger: Settings) -> None:
    """Takes turns until the result is clear, either way."""
    order = [challenger, bench.workload.baseline]
    for round_number in range(_MOST_ROUNDS):
        for settings in order:
            if not bench.affords(settings, "race") or not bench.measure(settings, "race").ok:
                return
        order.reverse()
        gain = gain_of(bench.trials, bench.workload, challenger)
        if round_number and gain and (gain.low > _LEAST_GAIN or gain.ratio < _LEAST_GAIN):
            return


def gain_of(trials: list[Trial], workload: Workload, challenger: Settings) -> Gain | None:
    def raced(settings: Settings) -> list[float]:
        runs = (t for t in trials if t.purpose == "race" and t.ok and t.settings == settings)
        return [project(trial, workload).projected_seconds for trial in runs]

    ours = raced(challenger)
    theirs = raced(workload.baseline)[-len(ours) :]
    logs = [math.log(slow / fast) for slow, fast in zip(theirs, ours, strict=False)]
    estimates = estimates_of(trials, workload)
    if challenger not in estimates or workload.baseline not in estimates:
        return None
    fast, slow = estimates[challenger], estimates[workload.baseline]
    if len(logs) >= 2:
        waiting = max(0.25, 1 - workload.training_seconds / slow.projected_seconds)
        squares = 2 * 2 * (PRIOR_NOISE * waiting) ** 2 + statistics.variance(logs) * (len(logs) - 1)
        mean = statistics.fmean(logs)
        spread = _T_95[min(len(logs), len(_T_95)) - 1] * math.sqrt(squares / (len(logs) + 1) / len(logs))
    else:
        mean = math.log(slow.projected_seconds / fast.projected_seconds)
        spread = 2 * math.hypot(slow.error, fast.error)
    rounds = len(logs) if len(logs) >= 2 else 0
    return Gain(
        math.exp(mean), math.exp(mean - spread), math.exp(mean + spread), rounds, interleaved=rounds > 0
    )


def wins(gain: Gain, baseline: Estimate) -> bool:
    """A tie keeps the baseline."""
    saved = baseline.projected_seconds * (1 - 1 / gain.ratio)
    return gain.low > 1 and gain.ratio > _LEAST_GAIN and saved > NEGLIGIBLE_SECONDS
