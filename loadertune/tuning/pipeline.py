"""The order of a tuning's stages."""

import contextlib
import time
from dataclasses import replace

from loadertune.diagnose import bottleneck
from loadertune.diagnose.data import DATA_CODES
from loadertune.errors import LoadertuneError
from loadertune.model.finding import RANK_LOST, Finding
from loadertune.model.messages import Build
from loadertune.model.options import Options
from loadertune.model.reading import Hotspot
from loadertune.model.result import Result
from loadertune.model.settings import PICKLING, Context, Settings
from loadertune.runner.crew import Crew, RankLost
from loadertune.runner.pool import HostPool
from loadertune.search import race
from loadertune.search.bench import Space
from loadertune.search.choice import choose
from loadertune.search.planner import Planner
from loadertune.search.storage import check_is_study, identity, open_study
from loadertune.search.study import Search, quiet_optuna
from loadertune.system.rules import rules_for
from loadertune.tuning.bench import Listener, LiveBench
from loadertune.tuning.checks import Checks
from loadertune.tuning.summary import Summary

_MOST_VERIFICATIONS = 6
_PROFILE_SECONDS = 0.4


def run(options: Options, listener: Listener, crew: Crew) -> Result:
    """Ctrl-C or a lost rank, once the dataset is built, gives the best so far, marked `interrupted`."""
    if options.study:
        check_is_study(options.study)
    pool, bench = open_bench(options, listener, crew)
    with quiet_optuna():
        return _Tuning(
            options, pool, bench, Checks(bench, pool, options.budget_seconds, listener.doing)
        ).run()


def open_bench(
    options: Options, listener: Listener, crew: Crew, spare_host: bool = True
) -> tuple[HostPool, LiveBench]:
    rules = rules_for(options.like, options.contexts)
    nodes = crew.nodes(rules.default, options.like)
    # Each rank gets an equal share of its node, and all take the same settings.
    cpus = min(node.machine.cpus / len(node.ranks) for node in nodes)
    free_memory = min(node.machine.memory_free // len(node.ranks) for node in nodes)
    listener.doing(f"Building {options.target.name}")
    pool = HostPool(Build(options, rules.can_pin), rules.file_system_sharing, crew)
    built = pool.open(free_memory, spare_host and cpus >= 2)
    listener.budget_began(options.budget_seconds)
    if options.out_of_order and not built.has_in_order:
        raise LoadertuneError(f"--out-of-order needs torch 2.6 or newer, and this is {built.torch}.")
    nodes = tuple(
        replace(node, machine=replace(node.machine, torch=built.torch, accelerator=built.accelerator))
        for node in nodes
    )
    space = Space(
        contexts=rules.searched,
        max_workers=max(128, int(4 * cpus)) if options.max_workers is None else options.max_workers,
        cpus=cpus,
        platform=nodes[0].machine.rules_of,
        can_pin=built.accelerator is not None,
        remedies=options.remedies,
        out_of_order=options.out_of_order,
    )
    return pool, LiveBench(pool, options, nodes, space, built, listener)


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
                self._stages(Search(self._bench, self._options.sampler, study))
        except KeyboardInterrupt:
            interrupted = True
        except RankLost as lost:
            interrupted = True
            self._bench.findings.append(Finding(RANK_LOST, str(lost), "problem"))
        result = self._summary.result(interrupted)
        return replace(result, tuning_seconds=time.monotonic() - began, check_seconds=self._checks.seconds)

    def _stages(self, search: Search) -> None:
        bench = self._bench
        self._checks.survey()
        self._probe("fork")
        winner = self._search_in_one_host(search) if self._pool.frugal else self._search(search)
        self._time_a_ruled_out_baseline()
        baseline = bench.workload.baseline
        if winner and winner != baseline and bench.allows(baseline) and self._can_take_turns(winner):
            race.race(bench, winner)
        self._time_as_if_fixed()
        self._summary.hotspots = self._profile()

    def _search(self, search: Search) -> Settings | None:
        self._finish_the_survey()
        return self._find_winner(search)

    def _search_in_one_host(self, search: Search) -> Settings | None:
        """In the order in which a host wears: forked workers, those that unpickle, then no workers."""
        bench = self._bench
        bench.in_process_must_wait = not self._checks.evidence.references
        provisional = self._find_winner(search)
        bench.in_process_must_wait = False
        self._finish_the_survey()
        bench.no_more_builds = provisional is not None
        return self._find_winner(search)

    def _finish_the_survey(self) -> None:
        self._checks.survey_pickling()
        self._probe(*PICKLING)
        if not self._checks.evidence.references:
            self._checks.take_reference()

    def _can_take_turns(self, winner: Settings) -> bool:
        contenders = winner, self._bench.workload.baseline
        in_one_host = all(s.num_workers and not self._pool.seconds_to_ready(s) for s in contenders)
        return in_one_host or not self._pool.frugal

    def _probe(self, *contexts: Context) -> None:
        """One worker for a moment in each start method, so that any two results have rows in common."""
        bench = self._bench
        for settings in (Settings(1, context) for context in contexts):
            allowed = bench.allows(settings) or bench.allows(settings.but(persistent_workers=True))
            if allowed and bench.affords(settings, "probe"):
                bench.measure(settings, "probe")

    def _find_winner(self, search: Search) -> Settings | None:
        """Searches again for as long as a close look at the winner's data rules it out."""
        bench, baseline = self._bench, self._bench.workload.baseline
        for _ in range(_MOST_VERIFICATIONS):
            search.run()
            race.confirm(bench)
            chosen = choose(race.eligible(bench), bench.space)
            if chosen is None:
                return None
            for settings in (chosen.settings, baseline):  # a tie would recommend the baseline
                if bench.allows(settings):
                    self._checks.verify(settings)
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
