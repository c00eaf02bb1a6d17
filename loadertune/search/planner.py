"""The structured search. It is a pure function of the trials so far, so it can be replayed and resumed.

Start method and persistence mostly set the fixed costs, and workers mostly set the rate. So it climbs
the worker count once, from a guess, and then changes one other thing at a time.
"""

import math
from collections.abc import Iterator

from loadertune.diagnose import symptoms
from loadertune.model.remedies import usable
from loadertune.model.result import Estimate
from loadertune.model.settings import CONTEXTS, Context, Remedy, Settings
from loadertune.search.bench import Bench
from loadertune.search.choice import NEGLIGIBLE_SECONDS, choose, fastest, ties
from loadertune.search.projection import estimates_of

_FORK_SECONDS = 0.01
_WORTH_A_TRIAL = 0.03
_FAR_BEHIND = 1.6
_CLIFF = 1.3
_MOST_NARROWINGS = 3
_RESTARTS_ARE_FREE = 0.003  # of the run; past this, a tie would only be noise hiding a real cost


class _Untried(Exception):
    """The walk reached settings that have no trial yet."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings


class Planner:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._space, self._workload = bench, bench.space, bench.workload
        searched = [trial for trial in bench.trials if trial.purpose == "search"]
        self._tried = {trial.settings: trial for trial in searched}
        self._known = estimates_of(searched, bench.workload)
        self._probes = {
            t.settings.multiprocessing_context: t for t in bench.trials if t.purpose == "probe" and t.ok
        }
        self._seen: dict[Settings, Estimate] = {}  # what the walk has passed so far
        self._alone = next((t for t in searched if t.ok and not t.settings.num_workers), None)

    def next_settings(self) -> Settings | None:
        """None once more trials could not change the answer."""
        try:
            self._walk()
        except _Untried as untried:
            return untried.settings
        return None

    def _score(self, settings: Settings) -> Estimate | None:
        if not self._bench.allows(settings):
            return None
        if settings not in self._tried and self._bench.affords(settings, "search"):
            raise _Untried(settings)
        if estimate := self._known.get(settings):
            self._seen[settings] = estimate
        return estimate

    @property
    def _best_seconds(self) -> float:
        best = fastest(self._seen.values())
        return best.projected_seconds if best else math.inf

    def _could_win(self, at_best_seconds: float) -> bool:
        floor = max(at_best_seconds, self._workload.training_seconds)
        return floor * (1 + _WORTH_A_TRIAL) + NEGLIGIBLE_SECONDS < self._best_seconds

    def _walk(self) -> None:
        self._score(Settings())
        self._score(self._workload.baseline)
        if self._space.can_pin:
            self._score(Settings(pin_memory=True))
        for context in self._space.contexts:
            template = self._template(context)
            if template and self._worth_exploring(template):
                self._explore(template)

    def _counts(self, template: Settings) -> list[int]:
        most = self._space.max_workers
        if not self._workload.stream:
            most = min(most, self._workload.batches)  # further workers would get no batch
        return [n for n in range(1, most + 1) if self._bench.allows(template.but(num_workers=n))]

    def _usable(self, remedy: Remedy, settings: Settings) -> bool:
        return self._space.remedies and usable(remedy, settings, self._workload, self._space.platform)

    def _template(self, context: Context) -> Settings | None:
        """The likely best of all but the worker count, with remedies whose symptoms show already."""
        plain = Settings(1, context, persistent_workers=self._workload.epochs > 1)
        cured = plain
        for remedy in symptoms.foreseen(self._workload, self._probes.get(context), self._space.platform):
            if self._usable(remedy, plain) and self._counts(cured.adding(remedy)):
                cured = cured.adding(remedy)
        options = [
            t.but(persistent_workers=p)
            for p in (plain.persistent_workers, not plain.persistent_workers)
            for t in (cured, plain)
        ]
        best = max(options, key=lambda option: min(2, max(self._counts(option), default=0)))
        lean = best.but(prefetch_factor=1)
        return next((option for option in (best, lean) if self._counts(option)), None)

    def _start_seconds(self, template: Settings, workers: int) -> float:
        """Roughly what starting and stopping this many workers costs the run."""
        context, imports = template.multiprocessing_context, self._workload.import_seconds
        starts = 1 if template.persistent_workers else self._workload.epochs
        if context == "fork":
            return starts * workers * _FORK_SECONDS
        if "preload" in template.remedies:
            return 0.7 * imports + starts * workers * 2 * _FORK_SECONDS
        return starts * 0.7 * imports * max(1.0, workers / self._space.cpus)

    def _worth_exploring(self, template: Settings) -> bool:
        least = self._start_seconds(template, 1)
        if not self._could_win(least):
            return False
        leader = fastest(
            e for e in self._seen.values() if e.settings.num_workers and e.settings != self._workload.baseline
        )
        if leader is None:
            return True
        theirs = leader.settings
        if max(self._counts(template)) > 1 == max(self._counts(theirs), default=1):
            return True  # only this start method may have several workers
        # The same workers load about as fast however they started, so only fixed costs are at stake,
        # and those also decide how many workers a run can pay for.
        workers = theirs.num_workers
        saved = self._start_seconds(theirs, workers) - self._start_seconds(template, workers)
        if CONTEXTS.index(template.multiprocessing_context or "fork") < CONTEXTS.index(
            theirs.multiprocessing_context or "fork"
        ):
            saved += leader.run_shutdown_seconds
        return self._could_win(leader.projected_seconds - saved)

    def first_guess(self, template: Settings) -> int:
        """As many workers as the cores can feed, the training step needs and the run can pay to start."""
        cpus, workload = self._space.cpus, self._workload
        limits = [max(16.0, cpus)]
        if self._alone is None:
            return math.ceil(min(2 * cpus, *limits))
        loading = max(self._known[self._alone.settings].batch_seconds - workload.step_seconds, 1e-6)
        limits.append(cpus / min(1.0, max(symptoms.cores_busy(self._alone, workload), 1e-3)))
        if workload.step_seconds:
            limits.append(1.5 * loading / workload.step_seconds + 0.5)
        each = (self._start_seconds(template, 256) - self._start_seconds(template, 1)) / 255
        if each:
            limits.append(math.sqrt(loading * workload.batches * workload.epochs / each))
        return max(1, round(min(limits)))

    def _explore(self, template: Settings) -> None:
        best = self._climb(template, self.first_guess(template))
        if best is None:
            return
        for remedy in symptoms.shown(self._tried[best.settings], self._alone):
            cured = best.settings.adding(remedy)
            if cured != best.settings and self._usable(remedy, cured):
                trial = self._score(cured)
                if trial and (not ties(best, trial) or (best.stalls and not trial.stalls)):
                    reshaped = best.projected_seconds > _CLIFF * trial.projected_seconds
                    best = trial
                    if reshaped and not self._is_far_behind(trial):
                        best = self._climb(cured, cured.num_workers) or trial
        if self._is_far_behind(best):
            return
        best = self._deepen(best)
        for variant in self._variants(best):
            self._score(variant)

    def _is_far_behind(self, estimate: Estimate) -> bool:
        return estimate.projected_seconds > _FAR_BEHIND * self._best_seconds

    def _climb(self, template: Settings, guess: int) -> Estimate | None:
        """Doubles while that pays, halves while that is free, then narrows in on the fewest that tie."""
        counts = self._counts(template)
        rungs: dict[int, Estimate] = {}

        def at(wanted: float) -> Estimate | None:
            count = max((n for n in counts if n <= wanted), default=counts[0])
            if estimate := self._score(template.but(num_workers=count)):
                rungs[count] = estimate
            return estimate

        if not counts:
            return None
        while (here := at(guess)) is None and guess > counts[0]:
            guess //= 2
        if here is None:
            return None
        top = here
        while top.settings.num_workers < counts[-1] and self._doubling_could_pay(top):
            above = at(2 * top.settings.num_workers)
            if above is None or ties(top, above):
                break
            top = above
        bottom = here
        while top is here and bottom.settings.num_workers > counts[0]:
            below = at(bottom.settings.num_workers // 2)
            if below is None or not ties(below, fastest(rungs.values()) or below):
                break
            bottom = below
        for _ in range(_MOST_NARROWINGS):
            if between := next(self._gaps(rungs, counts), None):
                at(between)
        return choose(list(rungs.values()), self._space)

    def _gaps(self, rungs: dict[int, Estimate], counts: list[int]) -> Iterator[int]:
        """Untried counts on either side of the choice that are far enough from it to matter."""
        chosen = choose(list(rungs.values()), self._space)
        if chosen is None or self._is_far_behind(chosen):
            return
        count = chosen.settings.num_workers
        below = max((n for n in rungs if n < count), default=count)
        above = min((n for n in rungs if n > count), default=count)
        # Past a smooth optimum there is little to find, but a cliff may hide a better count before it.
        cliff = rungs[above].projected_seconds > _CLIFF * chosen.projected_seconds
        for other in (below, above) if cliff else (below,):
            middle = (count + other + 1) // 2
            if (
                middle in counts
                and middle not in rungs
                and abs(count - other) > 0.3 * min(count, other) + 0.5
            ):
                yield middle

    def _doubling_could_pay(self, estimate: Estimate) -> bool:
        settings = estimate.settings
        workers = settings.num_workers
        if symptoms.saturates(self._tried[settings], self._space.cpus):
            return False
        extra = self._start_seconds(settings, 2 * workers) - self._start_seconds(settings, workers)
        waiting = (
            estimate.projected_seconds
            - self._workload.training_seconds
            - self._start_seconds(settings, workers)
        )
        saved = min(waiting, (waiting + self._workload.training_seconds) / 2)
        at_best = estimate.projected_seconds - saved + extra / 2
        if self._is_far_behind(estimate) and symptoms.handover_bound(self._tried[settings]):
            return False
        return at_best < estimate.projected_seconds * (1 - _WORTH_A_TRIAL)

    def _deepen(self, best: Estimate) -> Estimate:
        """A deeper queue hides slow samples, and may then need fewer workers."""
        if not self._could_win(0.0) or symptoms.saturates(self._tried[best.settings], self._space.cpus):
            return best
        uneven = symptoms.straggler_share(self._alone) > 0 if self._alone else True
        for depth in (4, 8) if uneven else (4,):
            if self._workload.batches <= best.settings.num_workers * best.settings.prefetch_factor:
                break  # the whole epoch is requested at once already
            deeper = self._score(best.settings.but(prefetch_factor=depth))
            if deeper and not ties(best, deeper):
                best = deeper
        if uneven and best.settings.prefetch_factor > 2 and best.settings.num_workers > 1:
            fewer = self._score(best.settings.but(num_workers=best.settings.num_workers // 2))
            return fewer if fewer and ties(fewer, best) else best
        return best

    def _variants(self, best: Estimate) -> Iterator[Settings]:
        settings, workers = best.settings, best.settings.num_workers
        for remedy in settings.remedies:  # each must earn its lines
            if self._is_cheap_to_drop(remedy, best):
                yield settings.without(remedy)
        if self._space.can_pin:
            yield settings.without("by-value").but(pin_memory=True)
        if self._space.out_of_order and workers > 1:
            yield settings.but(in_order=False)
        if not self._bench.allows(settings.but(num_workers=2 * workers)) and self._doubling_could_pay(best):
            yield settings.but(num_workers=2 * workers, prefetch_factor=1)  # the same queue, more workers
        restarting = settings.but(persistent_workers=False)
        extra = self._start_seconds(restarting, workers) - self._start_seconds(settings, workers)
        if extra < _RESTARTS_ARE_FREE * best.projected_seconds:
            yield restarting

    def _is_cheap_to_drop(self, remedy: Remedy, best: Estimate) -> bool:
        """False where a probe has measured what the remedy saves, and that is plainly more than noise."""
        settings = best.settings
        probe = self._probes.get(settings.multiprocessing_context)
        if remedy == "private-descriptors":
            return not (probe and probe.stalled_workers)
        if remedy == "preload" and probe:
            workers = settings.num_workers
            saved = self._start_seconds(settings.without(remedy), workers) - self._start_seconds(
                settings, workers
            )
            return saved < 0.2 * best.projected_seconds
        return True
