"""The search's bench, backed by real hosts and a real budget."""

import os
import time
from dataclasses import replace
from typing import Protocol

from loadertune.diagnose import data, faults, limits, ranks, symptoms
from loadertune.model.finding import Finding
from loadertune.model.machine import Node
from loadertune.model.messages import Built, Effort, Measure
from loadertune.model.options import Options
from loadertune.model.privacy import scrub, secrets_of
from loadertune.model.result import Estimate
from loadertune.model.settings import Settings
from loadertune.model.snippet import snippet_for_hosts
from loadertune.model.trial import Purpose, Trial
from loadertune.runner.pool import HostPool
from loadertune.search.bench import Space
from loadertune.search.projection import project

# The share of the budget that each kind of trial must leave for what follows it.
_RESERVES: dict[Purpose, float] = {
    "probe": 0.6,
    "search": 0.3,
    "confirm": 0.25,
    "race": 0.02,
    "if-fixed": 0.02,
}
_WINDOW_SHARE = 0.008  # of the budget, for one epoch's sample
_LONG_RUN = 20.0


class Listener(Protocol):
    def doing(self, what: str) -> None: ...
    def budget_began(self, seconds: float) -> None: ...
    def measured(self, trial: Trial, estimate: Estimate | None) -> None: ...


class LiveBench:
    def __init__(
        self,
        pool: HostPool,
        options: Options,
        nodes: tuple[Node, ...],
        space: Space,
        built: Built,
        listener: Listener,
    ) -> None:
        self.space, self.workload, self.nodes, self.machine = space, built.workload, nodes, nodes[0].machine
        self.trials: list[Trial] = []
        self.findings = list(built.findings)
        self._known_beforehand = built.findings
        self.sample_seconds = 0.0
        self.in_process_must_wait = False
        self.no_more_builds = False
        self.ran_out_of_time = False
        self.secrets = secrets_of([options.target, *filter(None, [options.collate_fn])], os.environ)
        self._data_findings: list[Finding] = []
        self._pool, self._options, self._listener = pool, options, listener
        self._offset = 0

    @property
    def seconds_left(self) -> float:
        return self._pool.deadline - time.monotonic()

    def learn(self, data_findings: list[Finding] | None = None) -> None:
        self._data_findings = self._data_findings if data_findings is None else data_findings
        # A ruled-out setting is timed only to say what it would gain, and misbehaves as expected.
        trials = [t for t in self.trials if not any(f.rules_out(t.settings) for f in self._data_findings)]
        known = [*self._known_beforehand, *self._data_findings]
        self.findings = data.merged(
            [*known, *faults.findings_of(trials, self.workload), *ranks.of_trials(trials, known)]
        )

    def limit_on(self, settings: Settings) -> Finding | None:
        most = self._options.max_memory
        found = (limits.exceeded(settings, self.workload, node, most, self.trials) for node in self.nodes)
        return next(filter(None, found), None)

    def is_within_options(self, settings: Settings) -> bool:
        context, space = settings.multiprocessing_context, self.space
        asked_for = (
            context is None
            or context in space.contexts
            or (settings == self.workload.baseline and not self._options.contexts)
        )
        most = self._options.max_workers
        expressible = self.workload.can_express(settings)
        return asked_for and expressible and (most is None or settings.num_workers <= most)

    def allows(self, settings: Settings) -> bool:
        return (
            self.is_within_options(settings)
            and not any(finding.rules_out(settings) for finding in self.findings)
            and self.limit_on(settings) is None
        )

    def affords(self, settings: Settings, purpose: Purpose) -> bool:
        if self.in_process_must_wait and not settings.num_workers:
            return False
        if self.no_more_builds and settings.num_workers and self._pool.seconds_to_ready(settings):
            return False
        reserve = _RESERVES[purpose] * self._options.budget_seconds
        if purpose == "probe" and self._pool.frugal and any(t.purpose == "search" for t in self.trials):
            reserve /= 3  # in one host, probes follow the search
        if purpose == "search" and (not settings.num_workers or settings == self.workload.baseline):
            reserve = 0.0  # nothing can be judged without these
        fits = (
            self._cost(settings, purpose) + self._pool.seconds_to_ready(settings) + reserve
            < self.seconds_left
        )
        self.ran_out_of_time |= purpose == "search" and not fits
        return fits

    def _alone(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.ok and not trial.settings.num_workers), None)

    def _wave_seconds(self, settings: Settings, busy: float | None = None) -> float:
        """How long one batch takes a worker that shares the cores with all the others."""
        alone, seconds = self._alone(), self.sample_seconds * (self.workload.batch_size or 1)
        if alone:
            seconds = symptoms.loading_seconds(alone, self.workload) / alone.epochs[0].batches
        if busy is None:
            busy = min(1.0, symptoms.cores_busy(alone, self.workload)) if alone else 0.5
        return seconds * max(1.0, settings.num_workers * busy / self.space.cpus)

    def _cost(self, settings: Settings, purpose: Purpose) -> float:
        earlier = [
            t.wall_seconds for t in self.trials if t.settings == settings and t.ok and t.purpose != "probe"
        ]
        if earlier:
            return min(earlier) * 1.2
        workers, workload, effort = settings.num_workers, self.workload, self._effort(settings, purpose)
        wave = max(self._wave_seconds(settings), workers * workload.step_seconds or workload.step_seconds)
        waves = min(workload.batches / max(1, workers) + 1, 1 + settings.prefetch_factor if workers else 1)
        start = 0.02 * workers
        if workers and settings.multiprocessing_context != "fork":
            crowding = 1.0 if "preload" in settings.remedies else max(1.0, workers / self.space.cpus)
            start += (
                1.3
                * workload.import_seconds
                * crowding
                * (1 if settings.persistent_workers or effort.epochs == 1 else 2)
            )
        return start + min(2, effort.epochs) * (waves * wave + effort.least)

    def _effort(self, settings: Settings, purpose: Purpose, hopeless: float | None = None) -> Effort:
        budget = self._options.budget_seconds
        if purpose == "probe":
            return Effort(0.2, 0.2, 1)
        if self._wave_seconds(settings) > budget / 30:
            return Effort(0.0, 0.0, 1)  # one wave is already a long look
        least = min(max(_WINDOW_SHARE * budget, 0.15), 10.0)
        earlier = next((t for t in self.trials if t.settings == settings and t.ok), None)
        if purpose == "race" and earlier and project(earlier, self.workload).projected_seconds > _LONG_RUN:
            least *= 1.5  # this is the figure that gets printed
        return Effort(least, (2 if settings.num_workers else 3) * least, self.workload.epochs, hopeless)

    def measure(
        self, settings: Settings, purpose: Purpose, hopeless_batch_seconds: float | None = None
    ) -> Trial:
        self._listener.doing(f"{_VERBS[purpose]} {settings}")
        workload = self.workload
        cut = workload.batches_from == "given" or purpose == "if-fixed"
        request = Measure(
            settings=settings,
            snippet=snippet_for_hosts(settings, workload),
            effort=self._effort(settings, purpose, hopeless_batch_seconds),
            limit=workload.batches if cut else None,
            expected_batches=workload.batches,
            offset=0 if cut else self._offset,
            replay=bool(workload.cache),
            stall_known=any(
                t.stalled_workers
                and t.settings.multiprocessing_context == settings.multiprocessing_context
                and t.settings.remedies == settings.remedies
                for t in self.trials
            ),
        )
        trial = self._pool.measure(request, self._wave_seconds(settings, busy=1.0) + workload.step_seconds)
        if trial.failure:
            message, traceback = (
                scrub(text, self.secrets) for text in (trial.failure.message, trial.failure.traceback)
            )
            trial = replace(trial, failure=replace(trial.failure, message=message, traceback=traceback))
        trial = replace(trial, purpose=purpose)
        self.ran_out_of_time |= purpose == "search" and bool(
            trial.failure and trial.failure.code == "out-of-time"
        )
        self.add(trial)
        if trial.ok and not settings.num_workers and (workload.cache or _warmed_up(trial)):
            self._pool.retire_in_process_hosts()
        self._listener.measured(trial, project(trial, self.workload) if trial.ok else None)
        return trial

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        workload = replace(self.workload, batch=self.workload.batch.widened(trial.batch))
        self._offset += sum(epoch.batches for epoch in trial.epochs if not epoch.complete)
        first = trial.epochs[0] if trial.epochs and trial.purpose != "if-fixed" else None
        if first and first.complete and workload.batches_from == "assumed":
            workload = replace(workload, batches=first.batches, batches_from="counted")
        self.workload = workload
        self.learn()


_VERBS: dict[Purpose, str] = {
    "probe": "Probing",
    "search": "Timing",
    "confirm": "Repeating",
    "race": "Racing",
    "if-fixed": "Timing, as if fixed,",
}


def _warmed_up(trial: Trial) -> bool:
    """A second epoch much faster than the first: the dataset caches in some way that we did not see."""
    first, *later = trial.epochs
    return (
        bool(later)
        and first.seconds > 0.1
        and later[0].seconds / later[0].batches < 0.4 * (first.seconds - first.first_batch) / first.batches
    )
