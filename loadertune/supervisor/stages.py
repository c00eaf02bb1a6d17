"""The stages of one loader's tuning, and the loop that orders them.

The most useful stages come first, so that there is an answer whenever the budget or Ctrl-C ends the tuning.

One rule can change that order. A trial process can fork clean workers only until its dataset has been pickled
or read in-process. Usually the pool just builds the dataset again. If it is too large or too slow to build
for that, the stages are sorted by what they do to it: fork first, then pickle, then read.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from loadertune.findings import table
from loadertune.protocol.messages import Profile
from loadertune.remedies import used_by, without_speed_ups
from loadertune.results import Context, Settings
from loadertune.results.trial import Purpose
from loadertune.search import calibrating
from loadertune.search.budget import SEARCH_RESERVE
from loadertune.search.choice import loading_is_hidden
from loadertune.search.planning import planner
from loadertune.search.planning.candidates import Candidates
from loadertune.search.planning.proposal import Proposal
from loadertune.search.racing.race import Race
from loadertune.search.racing.stand_in_track import race_on_the_stand_in
from loadertune.search.space import Filter, anything
from loadertune.supervisor import wrapping
from loadertune.supervisor.code_trials import best_worth_its_code, weigh_the_code
from loadertune.supervisor.decide import decide
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.processes.pool import DatasetState
from loadertune.supervisor.result import bottleneck
from loadertune.supervisor.result.bottleneck_facts import facts_about

logger = logging.getLogger(__name__)

# If a data check rules out the best settings, the next best are checked, up to this many times in all.
_MOST_VERIFICATIONS = 6
# A stage takes at most this many trials beyond the usual ceiling of the budget.
_MOST_ESSENTIAL_TRIALS = 6
_PROFILE_SECONDS = 0.25
_LONGEST_PROFILE_SECONDS = 3.0
_LAST_RESERVE = 0.02  # The last stage leaves this share of the budget for shutting down.


@dataclass(frozen=True)
class Stage:
    """One step of a tuning. Its `name` completes the debug message "The next stage is to ..."."""

    name: str
    run: Callable[[LoaderTuning], None]
    dataset_state_after: DatasetState  # The stage does no more than this to a trial process's dataset.
    with_one_process: bool = True  # False leaves the stage out where one trial process must serve all.
    with_several_processes: bool = True  # False leaves the stage out where a second one can be built.


def run_stages(tuning: LoaderTuning) -> None:
    """Runs one loader's whole tuning, and leaves all that it measures in `tuning`.

    It times a few small batches, checks that workers deliver the right data, searches the settings, and then
    times the best against the user's own. Each stage works out its own cost, and leaves out what the budget
    cannot pay for.
    """
    _calibrate(tuning)
    if tuning.checks.is_cheap():
        tuning.checks.check_first_start_method()

    if tuning.pool.one_at_a_time:
        logger.debug("There is no time or memory for a second process, so workers are forked first.")
        stages = [stage for stage in _stages() if stage.with_one_process]
        stages.sort(key=lambda stage: stage.dataset_state_after)
    else:
        stages = [stage for stage in _stages() if stage.with_several_processes]
    for stage in stages:
        logger.debug("At %.1f s, the next stage is to %s.", tuning.runner.budget.spent, stage.name)
        stage.run(tuning)


def _stages() -> list[Stage]:
    """Returns the steps of a tuning that follow the first timing of samples, in their usual order."""
    as_built = DatasetState.AS_BUILT
    pickled = DatasetState.PICKLED
    read = DatasetState.READ
    return [
        Stage("check the likely best early", _check_the_leader_early, as_built, with_one_process=False),
        Stage("read a reference without workers", _take_a_reference, read),
        Stage("check the data with the likely best", _check_the_leader, as_built),
        Stage("search with workers only", _search_with_workers, as_built, with_several_processes=False),
        Stage("compare the start methods", _compare_starts_early, pickled, with_several_processes=False),
        Stage("inspect the dataset, if wrappers are allowed", _inspect_if_asked, read),
        Stage("search", _search, read),
        Stage("go on, if there is no answer yet", _go_on_until_there_is_an_answer, read),
        Stage("time your own settings, if they change the data", _time_a_faulty_baseline, read),
        Stage("race the winner against your own settings", _race, read),
        Stage("go on, if the race left no answer", _go_on_until_there_is_an_answer, read),
        Stage("check your own settings, if they stay", _check_a_baseline_that_stays, read),
        Stage("time what a fix to the dataset would gain", _time_as_if_fixed, read),
        Stage("profile the loading", _profile, read),
        Stage("see whether a wrapper would pay", _inspect_for_a_hint, read),
        Stage("compare the start methods", _compare_starts_last, pickled, with_one_process=False),
    ]


def _calibrate(tuning: LoaderTuning) -> None:
    """Measures what a sample costs, trying other ways to load it until one works or none is left.

    A measurement that fails does not say why, so the data checks are then run to find the cause.
    """
    runner = tuning.runner
    in_process = False
    while True:
        calibration = calibrating.measure_a_sample(runner, tuning.machine, in_process)
        if calibration is None or calibration.ok:
            break
        failure = calibration.failure
        if failure and failure.code == "out-of-time":
            break
        # Only loading in-process tells a long, silent warm-up from a hang.
        was_silent = failure is not None and failure.is_unexplained_hang
        in_process = was_silent and not in_process
        if not in_process:
            tuning.checks.check_first_start_method()
    if runner.forecast is None:
        runner.budget.limit_by(0.0)
    tuning.pool.weigh_builds_against(runner.budget.ceiling)


def _check_the_leader_early(tuning: LoaderTuning) -> None:
    """Checks the data of the predicted best settings now, if data checks are slow for this dataset.

    That puts the check before the dataset is read without workers for comparison, so that one build of the
    dataset serves both.
    """
    if not tuning.checks.is_cheap():
        _check_the_leader(tuning)


def _take_a_reference(tuning: LoaderTuning) -> None:
    """Reads samples without workers, for the data checks to compare the workers' samples with."""
    tuning.checks.ensure_a_reference()


def _check_the_leader(tuning: LoaderTuning) -> None:
    """Checks the data of the predicted best settings, and of the next best for as long as those fail.

    Once this is done, and the dataset has been read without workers for comparison, there are settings to
    recommend, though only on a prediction.
    """
    runner = tuning.runner
    for _ in range(_MOST_VERIFICATIONS):
        calibrating.measure_a_worker_that_seems_too_large(runner)
        leader = _plain_leader(tuning)
        if leader is None or leader.num_workers == 0:
            return
        if calibrating.needs_its_start_measured(runner, leader):
            seconds = calibrating.start_cost(runner, leader)
            if not runner.budget.extend_for_essential_work(seconds, "time a worker's start"):
                return
            calibrating.measure_a_start(runner, leader)
            continue
        tuning.checks.verify(leader)
        if tuning.allows(leader):
            return


def _plain_leader(tuning: LoaderTuning) -> Settings | None:
    """Returns the first settings that the search must time, other than the user's own, or None.

    They are the predicted best. Settings with extra code for speed, such as threads or a cache, are left out,
    since those are never recommended on a prediction alone.
    """
    for proposal in planner.proposals(tuning.runner):
        settings = proposal.settings
        if proposal.needed_to and settings != tuning.baseline and settings == without_speed_ups(settings):
            return settings
    return None


def _search_with_workers(tuning: LoaderTuning) -> None:
    """Searches the settings that have workers, where only one process can hold the dataset.

    They go first, because reading without workers may open files that later workers would inherit. It leaves
    enough of the time budget for that read, which the data checks need for comparison.
    """

    def leaves_time_for_the_reference(settings: Settings) -> bool:
        """Returns True for settings with workers whose trial leaves time to read in-process afterwards."""
        seconds = tuning.runner.cost(settings) + tuning.checks.reference_seconds()
        return settings.num_workers > 0 and tuning.runner.budget.fits_if_essential(seconds)

    has_read_already = bool(tuning.checks.evidence.references)
    if has_read_already:
        _find_a_winner(tuning, anything)
    else:
        _find_a_winner(tuning, leaves_time_for_the_reference)


def _inspect_if_asked(tuning: LoaderTuning) -> None:
    """Finds out whether threads or a cache are safe here, if the user gave `--wrap` or `--cache`."""
    if tuning.workload.wraps:
        wrapping.inspect(tuning)


def _search(tuning: LoaderTuning) -> None:
    """Searches for the fastest settings that pass the data checks, and sets `tuning.winner`.

    Workers that would need the dataset built again are tried only if no winner of an earlier search stands.
    """
    earlier_winner = tuning.winner

    def is_worth_its_process(settings: Settings) -> bool:
        """Returns False for workers that need the dataset built again, while an earlier winner stands."""
        needs_a_build = settings.num_workers > 0 and tuning.pool.seconds_to_ready(settings) > 0
        has_a_winner = earlier_winner is not None and tuning.allows(earlier_winner)
        return not (needs_a_build and has_a_winner)

    _find_a_winner(tuning, is_worth_its_process)


def _find_a_winner(tuning: LoaderTuning, only: Filter) -> None:
    """Searches the settings that pass `only`, checks the best one's data, and sets `tuning.winner`.

    If the check rules those settings out, it searches again without them.
    """
    tuning.winner = None
    for _ in range(_MOST_VERIFICATIONS):
        tuning.search.run(only)
        weigh_the_code(tuning, only)
        best = best_worth_its_code(tuning)
        if best is None:
            return
        tuning.checks.verify(best)
        if tuning.allows(tuning.baseline) and tuning.checks.is_cheap():
            tuning.checks.verify(tuning.baseline)
        objection = tuning.runner.constraints.objection_to(best)
        if objection is None:
            logger.debug("The search's winner is %s.", best)
            tuning.winner = best
            return
        logger.debug("The search goes on without its winner, %s, because %s.", best, objection)


def _go_on_until_there_is_an_answer(tuning: LoaderTuning) -> None:
    """Times the predicted best settings and the user's own, if the search had no time for them.

    A recommendation needs those trials, so `--budget auto` may pass its usual limit for them.
    """
    runner = tuning.runner
    for _ in range(_MOST_ESSENTIAL_TRIALS):
        proposal = _trial_that_the_answer_needs(tuning)
        if proposal is None:
            return
        settings = proposal.settings
        assert proposal.needed_to
        runner.budget.extend_for_essential_work(runner.cost(settings), proposal.needed_to)
        tuning.search.time(settings, "there is no answer without it")
        _search(tuning)


def _trial_that_the_answer_needs(tuning: LoaderTuning) -> Proposal | None:
    """Returns the next trial that matters enough for `--budget auto` to pass its usual limit, or None.

    The user's own settings always qualify. Others do only until some change has been timed and checked.
    """
    runner = tuning.runner
    if not runner.budget.extends or runner.forecast is None:
        return None
    answer = _answer_so_far(tuning)
    is_a_change = answer not in (tuning.baseline, Settings())
    has_an_answer = is_a_change and answer in runner.forecast.measured
    for proposal in planner.proposals(runner):
        is_needed = proposal.settings == tuning.baseline or not has_an_answer
        if not proposal.needed_to or not is_needed:
            continue
        seconds = runner.cost(proposal.settings)
        if runner.budget.fits_if_essential(seconds):
            return proposal
    return None


def _time_a_faulty_baseline(tuning: LoaderTuning) -> None:
    """Times the user's own settings if they give wrong data, to show what safe settings cost."""
    _time_if_only_its_data_is_wrong(tuning, tuning.baseline, "race")


def _time_if_only_its_data_is_wrong(tuning: LoaderTuning, settings: Settings, purpose: Purpose) -> None:
    """Times ruled-out settings for comparison, if wrong data is their only fault and there is time."""
    runner = tuning.runner
    against = [finding for finding in runner.constraints.findings if finding.rules_out(settings)]
    if not against or not all(table.kind_of(finding).is_about_data for finding in against):
        return
    if runner.constraints.limit_on(settings) is None and runner.budget.fits(runner.cost(settings)):
        logger.debug("Timing %s, though it changes the data, to say what that costs.", settings)
        runner.measure(settings, purpose)


def _race(tuning: LoaderTuning) -> None:
    """Times the search's winner and the user's own settings in turns, to confirm the gain.

    A script's loader is not raced here, since it races later on the script's own training steps.
    """
    winner = tuning.winner
    baseline = tuning.baseline
    if tuning.awaits_real_steps or winner is None or winner == baseline or not tuning.allows(baseline):
        return
    if tuning.pool.one_at_a_time:
        for settings in (winner, baseline):
            if settings.num_workers == 0 or tuning.pool.seconds_to_ready(settings) > 0:
                logger.debug("There is no race, because one process cannot serve both sides in turn.")
                return
    tuning.race = Race(tuning.runner, [winner])
    race_on_the_stand_in(tuning.race)


def _answer_so_far(tuning: LoaderTuning) -> Settings:
    """Returns the settings that would be recommended if the tuning ended now."""
    return decide([tuning]).settings_for(tuning)


def _check_a_baseline_that_stays(tuning: LoaderTuning) -> None:
    """Checks the data of the user's own settings, if those are going to be the answer."""
    if tuning.allows(tuning.baseline) and _answer_so_far(tuning) == tuning.baseline:
        tuning.checks.verify(tuning.baseline)


def _time_as_if_fixed(tuning: LoaderTuning) -> None:
    """Times the best workers that a fault in the data rules out, to show what fixing the dataset would gain.

    Nothing is timed if the extra code that will be recommended already cures every fault.
    """
    runner = tuning.runner
    faults = [finding for finding in runner.constraints.findings if table.kind_of(finding).is_about_data]
    if runner.forecast is None or not faults:
        return
    cured_codes = {remedy.cures for remedy in used_by(_answer_so_far(tuning))}
    if all(fault.code in cured_codes for fault in faults):
        return

    def is_held_back(settings: Settings) -> bool:
        """Returns True for settings that are ruled out, though they would fit in the machine."""
        return not tuning.allows(settings) and runner.constraints.limit_on(settings) is None

    family = Settings(1, runner.space.contexts[0], persistent_workers=tuning.workload.epochs > 1)
    best = Candidates(runner.forecast, runner.space, is_held_back).best_count(family)
    if best:
        _time_if_only_its_data_is_wrong(tuning, best.settings, "if-fixed")


def _profile(tuning: LoaderTuning) -> None:
    """Profiles loading briefly to find its slowest functions, if the bottleneck is in the user's code."""
    runner = tuning.runner
    facts = facts_about(_answer_so_far(tuning), runner)
    if facts is None:
        return
    limit = bottleneck.explain(facts)
    if limit is None or not bottleneck.is_worth_a_profile(limit):
        return
    loading_seconds = 2 * facts.costs.warm_up + 3 * facts.costs.cold.seconds
    seconds = _PROFILE_SECONDS + loading_seconds + tuning.pool.seconds_to_inspect
    if seconds <= _LONGEST_PROFILE_SECONDS and runner.budget.fits(seconds):
        tuning.time_spent = tuning.pool.profile(Profile(_PROFILE_SECONDS, runner.log.batches_read))


def _inspect_for_a_hint(tuning: LoaderTuning) -> None:
    """Takes a quick look at the dataset, so that the result can say if `--wrap` or `--cache` would pay."""
    forecast = tuning.runner.forecast
    if forecast is None or tuning.workload.wraps:
        return
    if not loading_is_hidden(forecast.estimate(_answer_so_far(tuning)), tuning.workload):
        wrapping.inspect(tuning)


def _compare_starts_early(tuning: LoaderTuning) -> None:
    """Times a worker's start with each start method, leaving part of the time budget for later stages."""
    _compare_start_methods(tuning, SEARCH_RESERVE)


def _compare_starts_last(tuning: LoaderTuning) -> None:
    """Times a worker's start with each start method, if time is left and the dataset can be rebuilt."""
    if not tuning.pool.one_at_a_time:  # A second build may have failed since the stages were ordered.
        _compare_start_methods(tuning, _LAST_RESERVE)


def _compare_start_methods(tuning: LoaderTuning, reserve: float) -> None:
    """Times one worker's start with fork and with spawn, and checks that the data survives pickling.

    Every platform has spawn, so any two results then have a row in common. A forkserver's start costs another
    import of torch, which is worth it only where the user cannot fork. The fraction `reserve` of the time
    budget must be left afterwards.
    """
    _time_one_start(tuning, "fork", reserve)
    tuning.checks.check_pickling(reserve)
    _time_one_start(tuning, "spawn", reserve)
    forks_by_default = tuning.runner.space.contexts[0] == "fork"
    if not forks_by_default or not tuning.allows(Settings(2, "fork", persistent_workers=True)):
        _time_one_start(tuning, "forkserver", reserve)


def _time_one_start(tuning: LoaderTuning, context: Context, reserve: float) -> None:
    """Times the start of one worker with this start method, unless that is known, needless or too costly.

    The fraction `reserve` of the budget must be left afterwards.
    """
    runner = tuning.runner
    own = None
    if runner.forecast:
        own = runner.forecast.measured.get(tuning.baseline)
    if own and tuning.allows(tuning.baseline) and loading_is_hidden(own, tuning.workload):
        return
    settings = Settings(1, context)
    if not calibrating.needs_its_start_measured(runner, settings):
        return
    if not calibrating.may_start(runner, settings):
        return
    if runner.budget.fits(calibrating.start_cost(runner, settings), reserve):
        calibrating.measure_a_start(runner, settings)
