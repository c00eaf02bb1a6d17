"""Runs the race on a script's own steps in a process of its own, if the steps and the time are there."""

from dataclasses import replace

from loadertune.execution.supervisor.launcher import Launcher
from loadertune.model.found import FoundLoader
from loadertune.model.messages import Built, Feed, UserError, Waits
from loadertune.remedies import cached_share, changes_the_training_process
from loadertune.results import Failure, Settings, Trial
from loadertune.search import real_race
from loadertune.search.real_race import RealRace
from loadertune.tuning.setup import Tools

_EXTRA_SECONDS = 60.0  # that `--budget auto` allows past its ceiling, besides the script's set-up
_CACHE_HELPS = 0.5  # a later epoch's share of the first one's time
_SLOW_STEP = 300.0  # the first may compile the model


def race_on_real_steps(race: RealRace, loader: FoundLoader, tools: Tools, launcher: Launcher) -> None:
    runner, budget = tools.runner, tools.runner.budget
    workload, forecast = runner.log.workload, runner.forecast
    assert forecast
    alone = forecast.estimate(Settings())
    if workload.cache and alone.epoch_seconds < _CACHE_HELPS * alone.batch_seconds * workload.batches:
        race.why_not = "the dataset's own cache would carry over between turns"
        return
    if changes_the_training_process(race.challenger):
        race.why_not = "its set-up lines would carry over to the turns of your own settings"
        return
    if cached_share(race.challenger, workload):
        race.why_not = "a turn is too short to reach a second epoch, where the cache pays"
        return
    set_up = workload.startup_seconds
    if budget.extends:
        budget.ceiling = max(budget.ceiling, budget.spent + set_up + _EXTRA_SECONDS)
    plan = real_race.schedule(
        race.challenger, forecast, loader, (budget.ceiling - budget.spent - set_up) / 1.3
    )
    if isinstance(plan, str):
        race.why_not = plan
        return
    budget.make_room(set_up + plan.seconds, "race on the script's own steps")
    runner.listener.doing("Starting the script again, to race on its own steps")
    process = launcher.start(tools.pool.file_system_sharing)

    def why(answer: UserError | Failure) -> str:
        is_late = isinstance(answer, Failure) and answer.code == "out-of-time"
        return "the budget ended first" if is_late else answer.message.rstrip(".")

    def feed(request: Feed) -> Trial | str:
        waits = runner.waits(request.settings)
        if request.settling == 0:
            waits = Waits(_SLOW_STEP, waits.start_seconds)
        answer = process.ask(request, budget.deadline(), waits)
        return answer if isinstance(answer, Trial) else why(answer)

    try:
        built = process.ask(replace(tools.pool.build, feeds_the_script=True), budget.deadline())
        if isinstance(built, Built):
            real_race.run(runner, plan, loader.most_real_steps, feed, race)
        else:
            race.why_not = why(built)
    finally:
        process.stop()
