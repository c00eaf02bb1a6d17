"""The search, from its first measurement to its answer, on a bench that needs no process."""

from loadertune.model.options import Options
from loadertune.model.target import parse_target
from loadertune.report.progress import Progress
from loadertune.results import Machine
from loadertune.search import calibrating, race, samplers, strategies
from loadertune.search.bench import SearchSpace
from loadertune.search.budget import Budget
from loadertune.search.choice import choose
from loadertune.search.constraints import Constraints
from loadertune.search.gain import gain_of, wins
from loadertune.search.log import TrialLog
from loadertune.search.runner import TrialRunner

PLENTY = 1 << 40
MACHINE = Machine("linux", "", "", "", 1, "", PLENTY, PLENTY, "", None, None, "pss", "fork")


def runner_on(bench, budget=None, known=(), **space):
    """Its clock is the bench's. Without a `budget`, it is auto."""
    usual = {"contexts": ("fork", "forkserver", "spawn"), "max_workers": max(128, 4 * bench.cores)}
    space = SearchSpace(cpus=bench.cores, **usual | space)
    log, options = TrialLog(bench.workload), Options(parse_target("a:b"), max_workers=space.max_workers)
    budget = Budget(budget or 60, extends=budget is None, clock=lambda: bench.now)
    budget.begin()
    return TrialRunner(
        bench, space, log, Constraints(options, space, log, known=known), budget, Progress(None)
    )


def searched(runner, sampler="structured", seed=0):
    """The search's choice."""
    if not runner.log.calibrations:
        calibrating.measure_a_sample(runner, MACHINE)
    if sampler == "structured":
        strategies.search(runner)
    else:
        samplers.search(runner, sampler, seed=seed)
    race.confirm(runner)
    return choose(race.eligible(runner), runner.space).settings


def answer(runner):
    """The recommendation after the race, and its gain."""
    winner, baseline = searched(runner), runner.log.workload.baseline
    if winner == baseline:
        return baseline, None
    race.race(runner, winner)
    gain = gain_of(runner.log.trials, runner.forecast, winner)
    return winner if wins(gain, runner.forecast.estimate(baseline)) else baseline, gain
