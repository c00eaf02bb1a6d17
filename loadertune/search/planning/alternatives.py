"""Plans the trials beside the best so far: other counts of workers, remedies, deeper queues and pinning.

The cost model is too rough to settle these, so each is timed wherever the model's error could hide a win.
"""

from collections.abc import Iterator

from loadertune.remedies import REMEDIES, changing_loading, without_speed_ups
from loadertune.results import DEFAULT_PREFETCH, Estimate, Settings, trial_figures
from loadertune.search import tolerance
from loadertune.search.choice import choose, loading_is_hidden, ties
from loadertune.search.costs.forecast import NEAR_COUNT, Forecast, family_of
from loadertune.search.planning.candidates import Candidates
from loadertune.search.planning.proposal import Proposal, Skip, Step, compared
from loadertune.search.runner import TrialRunner
from loadertune.search.space import DEEPEST_QUEUE, DEEPEST_QUEUE_OF_A_STREAM

# The neighbours of a count have these multiples of its workers.
FEWER_WORKERS = 0.7
_MORE_WORKERS = 1.5
# The model can be wrong by these ratios about a remedy, and about loading with workers against without.
_ERROR_ABOUT_REMEDIES = 1.4
_ERROR_ABOUT_WORKERS = 1.6
_TOO_SHORT_FOR_WORKERS = 5 * tolerance.LEAST_SECONDS
_QUICK_WAVE_SECONDS = 1.0


class Alternatives:
    """Proposes or skips each setting that differs from the best timed one in a single respect."""

    def __init__(self, runner: TrialRunner, forecast: Forecast, candidates: Candidates) -> None:
        self._runner = runner
        self._log = runner.log
        self._space = runner.space
        self._workload = runner.log.workload
        self._forecast = forecast
        self._model = forecast.model
        self._candidates = candidates

    def of(self, chosen: Estimate) -> Iterator[Step]:
        """Yields each small variation on `chosen`, the best settings timed so far.

        Each comes as a `Proposal` if it is worth a trial, or as a `Skip` with the reason why it is not.
        """
        yield from self._with_workers(chosen)
        if chosen.settings.num_workers == 0:
            yield from self._without_remedies(chosen)
            if self._space.can_pin and chosen.settings.remedies:
                yield Proposal(chosen.settings.but(pin_memory=True), "only a trial shows what pinning gains")

        in_process = self._forecast.estimate(Settings())
        if not _could_rival(in_process, chosen):
            yield Skip(Settings(), compared(in_process, chosen))
            return
        yield Proposal(Settings(), compared(in_process, chosen))
        if self._space.can_pin:
            yield Proposal(Settings(pin_memory=True), "only a trial shows what pinning gains")

    def _with_workers(self, chosen: Estimate) -> Iterator[Step]:
        """Yields the variations on the best timed settings that have workers.

        `chosen` is the best of all timed settings, and may have no workers. If only the user's own workers
        were timed, or none, the predicted best with workers is proposed first.
        """
        searched = []
        for estimate in self._runner.eligible():
            if self._has_workers_and_is_new(estimate.settings):
                searched.append(estimate)
        best = choose(searched, self._space)
        if best is None:
            leader = self._candidates.leader_with_workers()
            if leader and _could_rival(leader, chosen) and chosen.projected_seconds > _TOO_SHORT_FOR_WORKERS:
                yield Proposal(leader.settings, compared(leader, chosen))
            if chosen.settings.num_workers == 0:
                return
            best = chosen
        yield from self._with_remedies(best)
        if _could_rival(best, chosen):
            yield self._more_workers(best)
            yield self._fewer_workers(best)
            yield from self._variants(best)
            yield from self._without_remedies(best)

    def _has_workers_and_is_new(self, settings: Settings) -> bool:
        """Returns True for settings that have workers, and that are not the user's own."""
        return settings.num_workers > 0 and settings != self._workload.baseline

    def _with_remedies(self, best: Estimate) -> Iterator[Step]:
        """Yields the best settings with one more remedy (extra code), for each that might help them.

        A remedy is considered if it is untried, and their trial showed the problem that it fixes.
        """
        trial = self._log.first_trial(best.settings)
        if trial is None or loading_is_hidden(best, self._workload):
            return
        in_process_trial = self._log.first_trial(Settings())
        predicted_seconds = self._model.run_seconds(best.settings)
        is_unexplained = best.projected_seconds > _ERROR_ABOUT_REMEDIES * predicted_seconds
        for name, remedy in REMEDIES.items():
            was_tried = any(name in other.settings.remedies for other in self._log.trials)
            if was_tried or not remedy.symptom_shows_in(trial, in_process_trial):
                continue
            cured = best.settings.adding(name)
            if not self._candidates.can_add(name, best.settings):
                yield Skip(cured, f"the remedy {name} is not offered here")
                continue
            is_promising = tolerance.LEAST_REMEDY_GAIN * self._model.run_seconds(cured) < predicted_seconds
            if is_promising or is_unexplained or not remedy.has_common_symptom:
                yield Proposal(cured, f"a trial showed the symptom that {name} cures")
            else:
                yield Skip(cured, f"{name} is predicted to gain too little to be worth its lines")

    def _without_remedies(self, best: Estimate) -> Iterator[Step]:
        """Yields the best settings without each piece of extra code that changes how batches load.

        Such code is recommended only if the run is slower without it, which these trials test.
        """
        for name in changing_loading(best.settings):
            plain = best.settings.without(name)
            if self._model.run_seconds(plain) >= _ERROR_ABOUT_REMEDIES * best.projected_seconds:
                yield Skip(plain, f"it is predicted to be far slower without {name}")
            elif self._is_known_to_pay(name, best.settings):
                yield Skip(plain, f"what {name} saves was timed on its own")
            elif self._forecast.has_measured_near(plain):
                yield Skip(plain, "nearly the same count of workers was timed")
            else:
                yield Proposal(plain, f"{name} is printed only if the run is slower without it")

    def _is_known_to_pay(self, name: str, settings: Settings) -> bool:
        """Returns True if the named remedy (extra code) needs no trial without it to prove its worth.

        That is so if its saving was timed directly when the dataset was inspected, and the settings have
        other code for speed anyway. Two noisy trials would often hide such a small gain.
        """
        plain = settings.without(name)
        has_another_speed_up = plain != without_speed_ups(plain)
        return REMEDIES[name].has_a_timed_saving and has_another_speed_up

    def _more_workers(self, best: Estimate) -> Step:
        """Proposes about 50% more workers, if an optimistic prediction gains and no such count was timed."""
        workers = best.settings.num_workers
        count = max(workers + 1, round(_MORE_WORKERS * workers))
        settings = best.settings.but(num_workers=min(count, self._space.max_workers))
        if self._forecast.has_measured_between(best.settings, NEAR_COUNT, 2):
            return Skip(settings, "a similar count of workers was timed")
        hoped = self._forecast.predict(settings, hopeful=True)
        if hoped.projected_seconds * tolerance.LEAST_GAIN < best.projected_seconds:
            return Proposal(settings, compared(hoped, best))
        return Skip(settings, compared(hoped, best))

    def _fewer_workers(self, best: Estimate) -> Step:
        """Proposes about 30% fewer workers, if those might be just as fast and no such count was timed."""
        workers = best.settings.num_workers
        count = min(workers - 1, round(FEWER_WORKERS * workers))
        settings = best.settings.but(num_workers=max(1, count))
        if self._forecast.has_measured_between(best.settings, 1 / 2, 1 / NEAR_COUNT):
            return Skip(settings, "a similar count of workers was timed")
        predicted = self._forecast.predict(settings)
        if predicted.projected_seconds < self._forecast.tolerance.predicted_tie * best.projected_seconds:
            return Proposal(settings, f"fewer workers may tie, since {compared(predicted, best)}")
        pace = self._model.pace(settings)
        is_quick_to_time = pace.warm_up + pace.first_wave < _QUICK_WAVE_SECONDS
        if loading_is_hidden(best, self._workload) and is_quick_to_time:
            return Proposal(settings, "loading hides behind the step, and fewer workers may also keep up")
        return Skip(settings, compared(predicted, best))

    def _variants(self, best: Estimate) -> Iterator[Step]:
        """Yields the best settings with each of `prefetch_factor`, `pin_memory` and `in_order` changed.

        Each kind of variant is tried once, at whichever worker count is the best by then.
        """
        settings = best.settings
        steps: list[Step] = []
        if settings.prefetch_factor == DEFAULT_PREFETCH:
            steps.append(self._deeper_queue(best))
        if self._space.can_pin:
            flipped = settings.but(pin_memory=not settings.pin_memory)
            usable = tuple(name for name in flipped.remedies if self._candidates.can_add(name, flipped))
            steps.append(Proposal(flipped.but(remedies=usable), "only a trial shows what pinning gains"))
        if self._space.out_of_order and settings.num_workers > 1:
            steps.append(Proposal(settings.but(in_order=False), "--out-of-order asks for it"))

        tried = set()
        for trial in self._log.trials:
            if self._has_workers_and_is_new(trial.settings):
                tried.add(family_of(trial.settings))
        for step in steps:
            if family_of(step.settings) in tried:
                yield Skip(step.settings, "it was timed with another count of workers")
            else:
                yield step

    def _deeper_queue(self, best: Estimate) -> Step:
        """Proposes a higher `prefetch_factor` that is not ruled out, or says why that would not help.

        A deeper queue hides slow batches, provided that the cores have time to fill it.
        """
        settings = best.settings
        is_uneven = self._has_slow_batches()
        depth = DEEPEST_QUEUE // 2
        if is_uneven:
            depth = DEEPEST_QUEUE
        why_not = self._why_no_deeper_queue(best, is_uneven)
        if why_not:
            return Skip(settings.but(prefetch_factor=depth), why_not)

        # A stream's workers all pause together, so its queue must outlast a whole pause.
        while self._workload.stream and depth < DEEPEST_QUEUE_OF_A_STREAM:
            if not self._model.pace(settings.but(prefetch_factor=depth)).pauses:
                break
            depth *= 2
        for affordable_depth in (depth, depth // 2, depth // 4):
            deeper = settings.but(prefetch_factor=affordable_depth)
            if affordable_depth > DEFAULT_PREFETCH and self._runner.constraints.allows(deeper):
                return Proposal(deeper, "a deeper queue may hide slow batches")
        return Skip(settings.but(prefetch_factor=depth), "no deeper queue is eligible")

    def _has_slow_batches(self) -> bool:
        """Returns True if measurements in a single process met batches far slower than the rest."""
        if self._model.costs.pause > 0:
            return True
        in_process_trial = self._log.first_trial(Settings())
        return in_process_trial is not None and trial_figures.straggler_share(in_process_trial) > 0

    def _why_no_deeper_queue(self, best: Estimate, is_uneven: bool) -> str | None:
        """Returns the reason why a higher `prefetch_factor` cannot help, or None if it might.

        `is_uneven` says that some batches were seen to be far slower than the rest.
        """
        settings = best.settings
        if loading_is_hidden(best, self._workload):
            return "loading already hides behind the step"
        for point in self._forecast.points_for(settings):
            if point.cores_full and point.workers <= settings.num_workers:
                return "the cores are full, so a deeper queue would not fill"
        if self._workload.batches <= settings.num_workers * settings.prefetch_factor:
            return "the queue already holds a whole epoch"
        if not is_uneven and ties(best, self._model.predict(settings, slowdown=1.0)):
            return "batches come evenly, and as fast as the cost model allows"
        return None


def _could_rival(estimate: Estimate, chosen: Estimate) -> bool:
    """Returns True if `estimate` is so near the best so far, `chosen`, that it might win when timed."""
    return estimate.projected_seconds < _ERROR_ABOUT_WORKERS * chosen.projected_seconds
