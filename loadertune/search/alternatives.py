"""Settings worth a trial beside the current best: other counts, remedies, deeper queues and pinning."""

from collections.abc import Iterator

from loadertune.model import trial_figures
from loadertune.remedies import REMEDIES, changing_loading
from loadertune.results import DEFAULT_PREFETCH, Estimate, Settings, Trial
from loadertune.search.bench import Filter, SearchSpace
from loadertune.search.candidates import Candidates
from loadertune.search.choice import NEGLIGIBLE_SECONDS, WORTH_A_TRIAL, choose, is_hidden, ties
from loadertune.search.forecast import NEAR, Forecast, family_of
from loadertune.search.log import TrialLog

FEWER, _MORE = 0.7, 1.5  # the neighbours of a count
# Predicted run times over the best, within which the model's usual error could hide a tie.
_NEIGHBOUR_MARGIN, _REMEDY_MARGIN, _OTHER_KIND_MARGIN = 1.15, 1.4, 1.6
_REMEDY_MUST_PROMISE = 1.1
_QUICK_WAVE = 1.0  # seconds
_DEEPEST_QUEUE = 64


class Alternatives:
    def __init__(
        self,
        log: TrialLog,
        forecast: Forecast,
        space: SearchSpace,
        allows: Filter,
        candidates: Candidates,
    ) -> None:
        self._log, self._forecast, self._space, self._allows = log, forecast, space, allows
        self._candidates, self._workload, self._model = candidates, log.workload, forecast.model

    def of(self, chosen: Estimate) -> Iterator[Settings]:
        def is_close(estimate: Estimate) -> bool:
            return estimate.projected_seconds < _OTHER_KIND_MARGIN * chosen.projected_seconds

        ours = [e for s, e in self._forecast.measured.items() if self._is_ours(s) and self._allows(s)]
        best = choose(ours, self._space)
        if best is None:
            leader = self._candidates.leader_with_workers()
            if leader and is_close(leader) and chosen.projected_seconds > 5 * NEGLIGIBLE_SECONDS:
                yield leader.settings
            best = chosen if chosen.settings.num_workers else None
        if best:
            yield from self._with_remedies(best)
        if best and is_close(best):
            yield from self._neighbours(best)
            yield from self._variants(best)
            yield from self._without_remedies(best)
        if not chosen.settings.num_workers:
            yield from self._without_remedies(chosen)
            if self._space.can_pin and chosen.settings.remedies:
                yield chosen.settings.but(pin_memory=True)
        if is_close(self._forecast.estimate(Settings())):
            yield Settings()
            if self._space.can_pin:
                yield Settings(pin_memory=True)

    def _is_ours(self, settings: Settings) -> bool:
        return settings.num_workers > 0 and settings != self._workload.baseline

    def _trial_of(self, settings: Settings) -> Trial | None:
        return next((trial for trial in self._log.trials if trial.ok and trial.settings == settings), None)

    def _with_remedies(self, best: Estimate) -> Iterator[Settings]:
        trial = self._trial_of(best.settings)
        if trial is None or is_hidden(best, self._workload):
            return
        plain = self._model.run_seconds(best.settings)
        is_unexplained = best.projected_seconds > _REMEDY_MARGIN * plain
        for name, remedy in REMEDIES.items():
            cured = best.settings.adding(name)
            is_new = not any(name in other.settings.remedies for other in self._log.trials)
            is_shown = remedy.is_shown_by(trial, self._trial_of(Settings()))
            if is_new and is_shown and self._candidates.can_add(name, best.settings):
                is_promised = _REMEDY_MUST_PROMISE * self._model.run_seconds(cured) < plain
                if is_promised or is_unexplained or not remedy.has_common_symptom:
                    yield cured

    def _without_remedies(self, best: Estimate) -> Iterator[Settings]:
        """A remedy is printed only if the same settings are slower without it."""
        for plain in map(best.settings.without, changing_loading(best.settings)):
            could_tie = self._model.run_seconds(plain) < _REMEDY_MARGIN * best.projected_seconds
            if could_tie and not self._forecast.has_measured_between(plain, 1 / NEAR, NEAR):
                yield plain

    def _neighbours(self, best: Estimate) -> Iterator[Settings]:
        settings, workers, forecast = best.settings, best.settings.num_workers, self._forecast
        above = min(self._space.max_workers, max(workers + 1, round(_MORE * workers)))
        more = forecast.predict(settings.but(num_workers=above), hopeful=True)
        could_pay = more.projected_seconds * WORTH_A_TRIAL < best.projected_seconds
        if could_pay and not forecast.has_measured_between(settings, NEAR, 2):
            yield more.settings

        below = max(1, min(workers - 1, round(FEWER * workers)))
        fewer = forecast.predict(settings.but(num_workers=below))
        could_tie = fewer.projected_seconds < _NEIGHBOUR_MARGIN * best.projected_seconds
        # Behind a step, a trial shows only that its workers are enough.
        pace = self._model.pace(fewer.settings)
        may_be_too_many = is_hidden(best, self._workload) and pace.warm_up + pace.first_wave < _QUICK_WAVE
        if (could_tie or may_be_too_many) and not forecast.has_measured_between(settings, 1 / 2, 1 / NEAR):
            yield fewer.settings

    def _variants(self, best: Estimate) -> Iterator[Settings]:
        """Each kind is tried once, at whichever count is the best by then."""
        settings = best.settings
        variants = [self._deeper(best)]
        if self._space.can_pin:
            other = settings.but(pin_memory=not settings.pin_memory)
            kept = tuple(name for name in other.remedies if self._candidates.can_add(name, other))
            variants.append(other.but(remedies=kept))
        if self._space.out_of_order and settings.num_workers > 1:
            variants.append(settings.but(in_order=False))
        tried = {family_of(trial.settings) for trial in self._log.trials if self._is_ours(trial.settings)}
        yield from (variant for variant in variants if variant and family_of(variant) not in tried)

    def _deeper(self, best: Estimate) -> Settings | None:
        """A deeper queue hides slow batches, where the cores have time to fill it."""
        settings, workload, workers = best.settings, self._workload, best.settings.num_workers
        is_full = any(p.cores_full and p.workers <= workers for p in self._forecast.points_for(settings))
        is_queued_whole = workload.batches <= workers * settings.prefetch_factor
        is_usual = settings.prefetch_factor == DEFAULT_PREFETCH
        if is_hidden(best, workload) or is_full or is_queued_whole or not is_usual:
            return None
        alone = self._trial_of(Settings())
        is_uneven = self._model.costs.pause > 0 or bool(alone and trial_figures.straggler_share(alone))
        if not is_uneven and ties(best, self._model.predict(settings, 1.0)):
            return None
        depth = 8 if is_uneven else 4
        deepest = _DEEPEST_QUEUE if workload.stream else depth
        while depth < deepest and self._model.pace(settings.but(prefetch_factor=depth)).pauses:
            depth *= 2
        deeper = (
            settings.but(prefetch_factor=n) for n in (depth, depth // 2, depth // 4) if n > DEFAULT_PREFETCH
        )
        return next(filter(self._allows, deeper), None)
