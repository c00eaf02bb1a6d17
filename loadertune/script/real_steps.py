"""Times the best settings against the user's own in the script's real training loop.

The search uses a simulated training step, which cannot show how workers slow a real one. So the script is
started again, and its loop is fed from each candidate's loader in turn. That is the race, and the answer and
the printed figures come from it. It is skipped if the script has too few steps or the budget too little time.

The favourite is what the search would recommend. If its set-up code changes the training process for good, it
is fed in a second run of the script, which takes turns with the first.
"""

import contextlib
import logging
from dataclasses import replace

from loadertune.answer.snippet import snippet_for_trials
from loadertune.findings import table
from loadertune.protocol.found import FoundLoader
from loadertune.protocol.messages import Built, Feed, UserError
from loadertune.remedies import changes_the_training_process
from loadertune.results import Failure, Settings, Trial
from loadertune.script.rivals import favourite_of, rivals_of
from loadertune.search.costs.warm_epochs import is_warmed_by_a_remedy
from loadertune.search.racing.race import Race
from loadertune.search.racing.schedule import TOO_FEW_STEPS, Schedule, Turn, schedule, too_few_steps
from loadertune.supervisor.challenger import Loaders, code_is_a_close_call, total_seconds
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.processes.launcher import Launcher, Process

logger = logging.getLogger(__name__)

_EXTRA_SECONDS = 60.0  # `--budget auto` allows this much past its ceiling, besides the script's set-up.
_TIME_MARGIN = 1.3  # Turns may take this much longer than their schedule expects.
_CACHE_HELPS = 0.5  # A cache matters if a later epoch takes less than this share of the first.


def race_on_real_steps(line: Loaders, found: FoundLoader, may_take_steps: bool, launcher: Launcher) -> None:
    """Time the best settings against the user's own, in turns, in the script's real training loop.

    `line` holds the tunings of the loaders that one DataLoader call builds, and `found` describes the first.
    The outcome is stored as that one's `race`. If real steps cannot be used, as when `may_take_steps` is
    False, that race holds the reason. If some settings fail, the others are timed again.
    """
    first = line[0]
    favourite = favourite_of(line)
    why_not = _why_not(favourite, first, found, may_take_steps)
    if not first.allows(first.baseline):
        # The user's settings must change anyway, so a race could only measure what the change gains.
        can_compare = not why_not and favourite is not None and _only_its_data_is_wrong(first)
        if not can_compare:
            return
    if why_not:
        if favourite:
            _do_without_real_steps(favourite, first, why_not)
        return

    rivals = [rival for rival in rivals_of(favourite, line) if _can_share_a_process(rival, first)]
    favourite = favourite_of(line)  # The check of a rival's data may have ruled more out.
    if favourite:
        rivals.insert(0, favourite)
    contenders = list(dict.fromkeys(rivals))
    if not contenders:
        return
    race = Race(first.runner, contenders, wants_real_steps=True, has_a_favourite=favourite is not None)
    race.seconds_beside = {settings: total_seconds(line[1:], settings) for settings in contenders}
    first.race = race
    _run(race, found, line, launcher)
    if race.failed and race.able and not race.gain():
        logger.debug("The race starts again, without the settings that failed.")
        race.start_again()
        _run(race, found, line, launcher)


def _why_not(
    favourite: Settings | None, tuning: LoaderTuning, found: FoundLoader, may_take_steps: bool
) -> str | None:
    """Return the reason why settings cannot be compared on the script's real steps, or None if they can.

    `favourite` is what the search would recommend, if anything.
    """
    if not may_take_steps:
        return "--step-time runs none"
    forecast = tuning.runner.forecast
    if forecast is None:
        return TOO_FEW_STEPS
    if not tuning.awaits_real_steps:
        return too_few_steps([favourite], forecast, found) if favourite else TOO_FEW_STEPS
    return _why_turns_would_mislead(favourite or tuning.baseline, tuning)


def _only_its_data_is_wrong(tuning: LoaderTuning) -> bool:
    """Return True if the user's own settings ran, and are ruled out only for giving wrong data.

    Such settings can still be timed on training steps, since the results of those steps are thrown away.
    """
    runner = tuning.runner
    baseline = tuning.baseline
    against = [finding for finding in runner.constraints.findings if finding.rules_out(baseline)]
    is_about_data = bool(against) and all(table.kind_of(finding).is_about_data for finding in against)
    return is_about_data and bool(runner.log.finished_trials(baseline))


def _do_without_real_steps(favourite: Settings, tuning: LoaderTuning, why: str) -> None:
    """Record why `favourite`, the search's best settings, was not timed in the script's own loop.

    The reason is stored in `tuning.race`. Timings of the same settings with a simulated step are kept.
    """
    if tuning.race is None or tuning.race.challenger != favourite:
        tuning.race = Race(tuning.runner, [favourite])
    tuning.race.wants_real_steps = True
    tuning.race.why_no_real_steps = why


def _run(race: Race, found: FoundLoader, line: Loaders, launcher: Launcher) -> None:
    """Start the script again, and time its training loop with batches from each of `race`'s settings.

    The settings take turns, as far as the time budget allows. If that cannot be done,
    `race.why_no_real_steps` says why. Extra rounds follow for as long as it is unclear whether extra code
    gains enough to be recommended. `line` has the loaders that one DataLoader call builds, and the first is
    timed.
    """
    tuning = line[0]
    runner = tuning.runner
    budget = runner.budget
    assert runner.forecast
    has_its_own_process = changes_the_training_process(race.able[0])
    runs = 2 if has_its_own_process else 1
    set_up_seconds = runs * (tuning.workload.startup_seconds + found.step.warm_up_seconds)
    budget.raise_ceiling(set_up_seconds + _EXTRA_SECONDS)
    seconds = (budget.left_at_most - set_up_seconds) / _TIME_MARGIN
    plan = schedule(race.able, runner.forecast, found, seconds)
    if isinstance(plan, str):
        race.why_no_real_steps = plan
        return
    race.withdraw([settings for settings in race.able if settings not in plan.turns])

    budget.make_room(set_up_seconds + plan.seconds, "race on the script's own steps")
    runner.listener.doing("Starting the script again, to race on its own steps")
    with contextlib.ExitStack() as stack:
        started = []
        for _ in range(runs):
            process = launcher.start(tuning.pool.file_system_sharing)
            stack.callback(process.stop)
            built = process.ask(replace(tuning.pool.build, feeds_the_script=True), budget.deadline())
            if not isinstance(built, Built):
                race.why_no_real_steps = _in_words(built)
                return
            started.append(process)
        processes = dict.fromkeys(plan.turns, started[0])
        processes[race.able[0]] = started[-1]
        track = _RealStepsTrack(race, plan, found.most_real_steps, processes)
        if not track.warm_up():
            return
        race.run(track, plan.rounds)
        while not track.has_ended and code_is_a_close_call(line) and race.run_another_round(track):
            logger.debug("The race had another round, since the gain of the extra code is near its price.")


def _why_turns_would_mislead(settings: Settings, tuning: LoaderTuning) -> str | None:
    """Return why these settings cannot be timed fairly in short turns with others, or None if they can."""
    workload = tuning.workload
    assert tuning.runner.forecast
    in_process = tuning.runner.forecast.estimate(Settings())
    cold_epoch_seconds = in_process.batch_seconds * workload.batches
    if workload.cache and in_process.epoch_seconds < _CACHE_HELPS * cold_epoch_seconds:
        return "the dataset's own cache would carry over between turns"
    if changes_the_training_process(settings) and not _may_run_twice_at_once(tuning):
        return "its set-up lines would carry over to the turns of your own settings"
    if is_warmed_by_a_remedy(settings, workload):
        return "the extra code pays only from the second epoch, and too few steps are run to reach it"
    return None


def _may_run_twice_at_once(tuning: LoaderTuning) -> bool:
    """Return True if two runs of the script may be alive together. A GPU may have no room for both."""
    return not tuning.pool.one_at_a_time and not tuning.machine.device and tuning.workload.ranks == 1


def _can_share_a_process(settings: Settings, tuning: LoaderTuning) -> bool:
    """Return True if these settings can be timed fairly in the same run of the script as others."""
    return not changes_the_training_process(settings) and not _why_turns_would_mislead(settings, tuning)


def _in_words(answer: UserError | Failure) -> str:
    """Return why a run of the script failed, as a clause to put into a sentence."""
    if isinstance(answer, Failure) and answer.code == "out-of-time":
        return "the budget ended first"
    return answer.message.rstrip(".")


def _is_the_loaders_fault(answer: UserError | Failure) -> bool:
    """Return True if this failure of the script should count against the settings that were being timed.

    It does not if the script raised or ended by itself, if time ran out, or if nothing shows why it hung,
    because the training step may be what hangs.
    """
    return isinstance(answer, Failure) and answer.code != "out-of-time" and not answer.is_unexplained_hang


class _RealStepsTrack:
    """Runs the turns of a race. In a turn, one contender's loader feeds a few of the script's steps."""

    def __init__(
        self, race: Race, plan: Schedule, most_steps: int, processes: dict[Settings, Process]
    ) -> None:
        """Prepare to time each of the settings in `plan`, in turns, in the script's training loop.

        `processes` maps each setting to the run of the script that it feeds. `most_steps` is the number of
        steps that the script can take before its training would end.
        """
        self.has_ended = False  # True once a process has failed to take a turn.
        self._race = race
        self._runner = race.runner
        self._plan = plan
        self._processes = processes
        self._steps_left = most_steps
        self._spare_steps = most_steps - plan.steps(plan.rounds)
        log = race.runner.log
        self._offset = log.batches_read
        # If a second read is faster, as from the page cache, then all turns must read new samples, or all
        # must read samples that were read before.
        has_too_few_cold = plan.steps(plan.rounds) > log.unread_batches
        self._reads_warm = bool(log.workload.shared_cache) and has_too_few_cold
        self._cold_samples_are_counted = bool(log.workload.shared_cache) and not self._reads_warm

    def warm_up(self) -> bool:
        """Run a few untimed steps in each run of the script, since the first are slow.

        Return False if a run fails.
        """
        quickest = self._plan.warm_up
        warm = []
        for settings in (quickest.settings, *self._processes):
            process = self._processes[settings]
            if process in warm:
                continue
            warm.append(process)
            trial = self._feed(replace(quickest, settings=settings))
            if trial is None:
                return False
        return True

    def take_turn(self, settings: Settings) -> Trial | None:
        """Time some of the script's steps on batches loaded with these settings. Return None on failure.

        If the model compiled meanwhile, workers had time to read ahead, so the timing is repeated if
        possible.
        """
        turn = self._plan.turns[settings]
        trial = self._feed(turn)
        if trial and trial.compile_seconds:
            budget = self._runner.budget
            budget.raise_ceiling(budget.left_at_most + trial.compile_seconds)
            if self._may_repeat(turn):
                logger.debug("The turn is taken again, because workers read ahead as the model compiled.")
                self._spare_steps -= turn.batches
                trial = self._feed(turn)
        if trial:
            self._runner.listener.measured(trial, self._race.projection_of(trial))
        return trial

    def _may_repeat(self, turn: Turn) -> bool:
        """Return True if this timing used workers, and there are enough steps and time to take it again."""
        has_steps = turn.batches <= min(self._spare_steps, self._steps_left)
        has_time = self._runner.budget.could_fit(turn.expected_seconds)
        return turn.settings.num_workers > 0 and has_steps and has_time

    def may_continue(self, sides: list[Settings], is_extra: bool) -> bool:
        """Return True if each of the settings in `sides` may be timed once more.

        A planned round always may. One beyond the plan (`is_extra`) needs enough steps and time, and must not
        need samples that no cache holds yet.
        """
        if not is_extra:
            return True
        if self._cold_samples_are_counted:
            return False  # Unread samples were set aside for the planned rounds only.
        turns = [self._plan.turns[settings] for settings in sides]
        has_steps = sum(turn.batches for turn in turns) <= self._steps_left
        round_seconds = sum(turn.expected_seconds for turn in turns)
        return has_steps and self._runner.budget.could_fit(round_seconds)

    def _feed(self, turn: Turn) -> Trial | None:
        """Have the script's loop train on the batches that `turn` plans, and return the timing.

        They are loaded with the turn's settings. If that fails, record the reason, and return None.
        """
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
        self._steps_left -= turn.batches
        answer = self._processes[settings].ask(request, runner.budget.deadline(), runner.waits(settings))
        if not isinstance(answer, Trial):
            self.has_ended = True
            self._race.why_no_real_steps = _in_words(answer)
            if settings in self._race.contenders and _is_the_loaders_fault(answer):
                self._race.failed[settings] = _in_words(answer)
            return None
        epochs = tuple(replace(epoch, replayed=self._reads_warm) for epoch in answer.epochs)
        return replace(answer, epochs=epochs)
