"""The order of a tuning's stages."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from loadertune.diagnose import bottleneck
from loadertune.diagnose.data import DATA_CODES
from loadertune.errors import LoadertuneError
from loadertune.model.messages import Build
from loadertune.model.options import Options
from loadertune.model.reading import Hotspot
from loadertune.model.result import Result
from loadertune.model.settings import CONTEXTS, Settings
from loadertune.runner.pool import HostPool
from loadertune.search import race
from loadertune.search.bench import Space
from loadertune.search.choice import choose
from loadertune.search.planner import Planner
from loadertune.search.storage import check_is_study, identity, open_study
from loadertune.search.study import Search, quiet_optuna
from loadertune.system.allowance import Allowance
from loadertune.system.rules import rules_for
from loadertune.tuning.bench import Listener, LiveBench
from loadertune.tuning.checks import Checks
from loadertune.tuning.summary import Summary

_MOST_VERIFICATIONS = 6
_PROFILE_SECONDS = 0.4


def run(options: Options, listener: Listener, echo: Callable[[str], None] | None) -> Result:
    """A KeyboardInterrupt after the dataset is built gives the best so far, marked `interrupted`."""
    if options.study:
        check_is_study(options.study)
    with open_bench(options, listener, echo) as (pool, bench), quiet_optuna():
        checks = Checks(bench, pool, options.budget_seconds, listener.doing)
        return _Tuning(options, pool, bench, checks).run()


@contextlib.contextmanager
def open_bench(
    options: Options, listener: Listener, echo: Callable[[str], None] | None, spare_host: bool = True
) -> Iterator[tuple[HostPool, LiveBench]]:
    rules = rules_for(options.like, options.contexts)
    machine = Allowance().machine(rules.default, options.like)
    listener.doing(f"Building {options.target.name}")
    with contextlib.closing(HostPool(Build(options, rules.can_pin), rules.file_system_sharing, echo)) as pool:
        built = pool.open(machine.memory_free, spare_host and machine.cpus >= 2)
        listener.budget_began(options.budget_seconds)
        if options.out_of_order and not built.has_in_order:
            raise LoadertuneError(f"--out-of-order needs torch 2.6 or newer, and this is {built.torch}.")
        machine = replace(machine, torch=built.torch, accelerator=built.accelerator)
        space = Space(
            contexts=rules.searched,
            max_workers=max(128, int(4 * machine.cpus))
            if options.max_workers is None
            else options.max_workers,
            cpus=machine.cpus,
            platform=machine.rules_of,
            can_pin=built.accelerator is not None,
            remedies=options.remedies,
            out_of_order=options.out_of_order,
        )
        yield pool, LiveBench(pool, options, machine, space, built.workload, listener)


class _Tuning:
    def __init__(self, options: Options, pool: HostPool, bench: LiveBench, checks: Checks) -> None:
        self._options, self._pool, self._bench, self._checks = options, pool, bench, checks
        self._summary = Summary(bench, checks.evidence, options)

    def run(self) -> Result:
        began, interrupted = time.monotonic(), False
        try:
            with contextlib.ExitStack() as stack:
                study = None
                if path := self._options.study:
                    study, saved = stack.enter_context(
                        open_study(path, identity(self._options, self._bench.workload, self._bench.machine))
                    )
                    for trial in saved:
                        self._bench.add(trial)
                self._stages(lambda: Search(self._bench, self._options.sampler, study))
        except KeyboardInterrupt:
            interrupted = True
        result = self._summary.result(interrupted)
        return replace(result, tuning_seconds=time.monotonic() - began, check_seconds=self._checks.seconds)

    def _stages(self, new_search: Callable[[], Search]) -> None:
        bench, checks, frugal = self._bench, self._checks, self._pool.frugal
        checks.survey()
        if frugal:
            # One host serves all: forked workers, then those that unpickle, then no workers.
            bench.in_process_must_wait = not checks.evidence.references
        else:
            self._probe("fork")
            checks.survey_pickling()
            self._probe("forkserver", "spawn")
            if not checks.evidence.references:
                checks.take_reference()
        search = new_search()
        winner = self._find_winner(search)
        if bench.in_process_must_wait:
            bench.in_process_must_wait = False
            if not checks.evidence.references:
                checks.take_reference()
            bench.no_more_builds = winner is not None
            winner = self._find_winner(search)
        baseline = bench.workload.baseline
        self._time_a_ruled_out_baseline()
        needs_a_dear_host = (
            frugal and winner and (self._pool.seconds_to_ready(winner) or not baseline.num_workers)
        )
        if winner and winner != baseline and bench.allows(baseline) and not needs_a_dear_host:
            race.race(bench, winner)
        if baseline.num_workers and bench.allows(baseline) and self._summary.recommend() == baseline:
            checks.verify(baseline)
        self._time_as_if_fixed()
        self._summary.hotspots = self._profile()

    def _probe(self, *contexts: str) -> None:
        """One worker for a moment in each start method, so that any two results have rows in common."""
        for context in (c for c in CONTEXTS if c in contexts):
            settings = Settings(1, context)
            allowed = self._bench.allows(settings) or self._bench.allows(
                settings.but(persistent_workers=True)
            )
            if allowed and self._bench.affords(settings, "probe"):
                self._bench.measure(settings, "probe")

    def _find_winner(self, search: Search) -> Settings | None:
        """Searches again for as long as a close look at the winner's data rules it out."""
        bench = self._bench
        for _ in range(_MOST_VERIFICATIONS):
            search.run()
            race.confirm(bench)
            chosen = choose(race.eligible(bench), bench.space)
            if chosen is None:
                return None
            self._checks.verify(chosen.settings)
            if bench.allows(chosen.settings):
                return chosen.settings
        return None

    def _time_a_ruled_out_baseline(self) -> None:
        """So that the output can say what the safe answer costs."""
        bench, baseline = self._bench, self._bench.workload.baseline
        codes = {finding.code for finding in bench.findings if finding.rules_out(baseline)}
        if codes and codes <= DATA_CODES and not bench.limit_on(baseline) and bench.affords(baseline, "race"):
            bench.measure(baseline, "race")

    def _time_as_if_fixed(self) -> None:
        bench, chosen = self._bench, self._summary.recommend()
        freed = Settings(1, bench.space.contexts[0], persistent_workers=bench.workload.epochs > 1)
        workers = min(Planner(bench).first_guess(freed), bench.space.max_workers, bench.workload.batches)
        freed = freed.but(num_workers=max(workers, chosen.num_workers))
        codes = {finding.code for finding in bench.findings if finding.rules_out(freed)}
        if codes and codes <= DATA_CODES and not bench.limit_on(freed) and bench.affords(freed, "if-fixed"):
            bench.measure(freed, "if-fixed")

    def _profile(self) -> list[Hotspot]:
        limit = self._summary.bottleneck()
        bench = self._bench
        needed = _PROFILE_SECONDS + 2 * bench.sample_seconds * (bench.workload.batch_size or 1)
        if (
            limit
            and limit.code in bottleneck.OWN_CODE
            and needed + self._pool.seconds_to_ready(Settings()) < min(bench.seconds_left, 6)
        ):
            return self._pool.profile(_PROFILE_SECONDS)
        return []
