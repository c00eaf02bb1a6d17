"""Runs the race on a script's own steps, in a process of its own, if the steps and the time are there.

The stand-in step only steers the search. The figure that we print for a script comes from its own loop, which
is fed from each side's loader in turn.
"""

import logging
from dataclasses import replace

from loadertune.answer.snippet import snippet_for_trials
from loadertune.protocol.found import FoundLoader
from loadertune.protocol.messages import Built, Feed, UserError, Waits
from loadertune.remedies import changes_the_training_process
from loadertune.results import Failure, Settings, Trial
from loadertune.search.costs.warm_epochs import is_warmed_by_a_remedy
from loadertune.search.racing.race import Race
from loadertune.search.racing.schedule import Schedule, Turn, schedule
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.processes.launcher import Launcher, Process

logger = logging.getLogger(__name__)

_EXTRA_SECONDS = 60.0  # `--budget auto` allows this much past its ceiling, besides the script's set-up.
_TIME_MARGIN = 1.3  # Turns may take this much longer than their schedule expects.
_CACHE_HELPS = 0.5  # A cache matters if a later epoch takes less than this share of the first.
_FIRST_STEP_SECONDS = 300.0  # The first step may compile the model.


def race_on_real_steps(race: Race, found: FoundLoader, tuning: LoaderTuning, launcher: Launcher) -> None:
    """Fills in the race's turns, or else its `why_no_real_steps`."""
    runner = tuning.runner
    budget = runner.budget
    assert runner.forecast
    objection = _why_turns_would_mislead(race.challenger, tuning)
    if objection:
        race.why_no_real_steps = objection
        return

    set_up_seconds = tuning.workload.startup_seconds
    budget.raise_ceiling(set_up_seconds + _EXTRA_SECONDS)
    seconds = (budget.left_at_most - set_up_seconds) / _TIME_MARGIN
    plan = schedule(race.challenger, runner.forecast, found, seconds)
    if isinstance(plan, str):
        race.why_no_real_steps = plan
        return

    budget.make_room(set_up_seconds + plan.seconds, "race on the script's own steps")
    runner.listener.doing("Starting the script again, to race on its own steps")
    process = launcher.start(tuning.pool.file_system_sharing)
    try:
        built = process.ask(replace(tuning.pool.build, feeds_the_script=True), budget.deadline())
        if not isinstance(built, Built):
            race.why_no_real_steps = _in_words(built)
            return
        track = _RealStepsTrack(race, plan, found.most_real_steps, process)
        if track.warm_up():
            race.run(track, plan.rounds)
    finally:
        process.stop()


def _why_turns_would_mislead(challenger: Settings, tuning: LoaderTuning) -> str | None:
    workload = tuning.workload
    assert tuning.runner.forecast
    in_process = tuning.runner.forecast.estimate(Settings())
    cold_epoch_seconds = in_process.batch_seconds * workload.batches
    if workload.cache and in_process.epoch_seconds < _CACHE_HELPS * cold_epoch_seconds:
        return "the dataset's own cache would carry over between turns"
    if changes_the_training_process(challenger):
        return "its set-up lines would carry over to the turns of your own settings"
    if is_warmed_by_a_remedy(challenger, workload):
        return "a turn is too short to reach a second epoch, where its remedies pay"
    return None


def _in_words(answer: UserError | Failure) -> str:
    if isinstance(answer, Failure) and answer.code == "out-of-time":
        return "the budget ended first"
    return answer.message.rstrip(".")


def _is_the_loaders_fault(answer: UserError | Failure) -> bool:
    """A script may end for reasons of its own, and a long silence may be a step that compiles."""
    return isinstance(answer, Failure) and answer.code != "out-of-time" and not answer.is_silence


class _RealStepsTrack:
    def __init__(self, race: Race, plan: Schedule, most_steps: int, process: Process) -> None:
        self._race = race
        self._runner = race.runner
        self._plan = plan
        self._most_steps = most_steps
        self._process = process
        log = race.runner.log
        self._offset = log.batches_read
        # Under the page cache, all turns must read cold samples, or else all must read warm ones.
        has_too_few_cold = plan.steps(plan.rounds) > log.unread_batches
        self._reads_warm = bool(log.workload.shared_cache) and has_too_few_cold

    def warm_up(self) -> bool:
        return self._feed(self._plan.warm_up) is not None

    def take_turn(self, settings: Settings) -> Trial | None:
        trial = self._feed(self._plan.turns[settings])
        if trial:
            self._runner.listener.measured(trial, self._runner.projection_of(trial))
        return trial

    def may_continue(self, rounds_done: int, is_extra: bool) -> bool:
        if not is_extra:
            return True
        if self._runner.log.workload.shared_cache and not self._reads_warm:
            return False  # Cold samples were counted out for the planned rounds only.
        has_steps = self._plan.steps(rounds_done + 1) <= self._most_steps
        return has_steps and self._runner.budget.could_fit(self._plan.round_seconds)

    def _feed(self, turn: Turn) -> Trial | None:
        runner = self._runner
        settings = turn.settings
        workload = runner.log.workload
        runner.listener.doing(f"Feeding the script's own steps from {settings}", True)
        request = Feed(
            settings=settings,
            snippet=snippet_for_trials(settings, workload),
            offset=0 if self._reads_warm else self._offset,
            settling=turn.settling,
            batches=turn.batches,
            epoch_batches=workload.batches,
        )
        prefetched = settings.num_workers * settings.prefetch_factor
        self._offset += turn.batches + prefetched
        waits = runner.waits(settings)
        if turn is self._plan.warm_up:
            waits = Waits(_FIRST_STEP_SECONDS, waits.start_seconds)
        answer = self._process.ask(request, runner.budget.deadline(), waits)
        if not isinstance(answer, Trial):
            self._race.why_no_real_steps = _in_words(answer)
            self._race.challenger_failed = settings == self._race.challenger and _is_the_loaders_fault(answer)
            return None
        epochs = tuple(replace(epoch, replayed=self._reads_warm) for epoch in answer.epochs)
        return replace(answer, epochs=epochs)
