"""Turns whatever has been measured so far into a result."""

from collections.abc import Iterator
from dataclasses import replace

from loadertune.diagnose import bottleneck, data, faults, notes, ranks
from loadertune.diagnose.data import DATA_CODES, Evidence
from loadertune.errors import LoadertuneError
from loadertune.model.finding import Finding
from loadertune.model.options import Options
from loadertune.model.privacy import scrub
from loadertune.model.reading import Hotspot
from loadertune.model.result import SCHEMA, Choice, Estimate, Result
from loadertune.model.settings import Settings
from loadertune.model.snippet import keywords_for, snippet_for
from loadertune.model.units import format_seconds
from loadertune.search import race
from loadertune.search.choice import choose
from loadertune.search.projection import estimates_of, project
from loadertune.tuning.bench import LiveBench
from loadertune.version import VERSION


class Summary:
    def __init__(self, bench: LiveBench, evidence: Evidence, options: Options) -> None:
        self.hotspots: list[Hotspot] = []
        self._bench, self._evidence, self._options = bench, evidence, options

    def _estimates(self) -> list[Estimate]:
        estimates = estimates_of(self._bench.trials, self._bench.workload).values()
        return [replace(estimate, eligible=self._bench.allows(estimate.settings)) for estimate in estimates]

    def _was_checked(self, settings: Settings) -> bool:
        """Exactly, or at least in the same start method with nothing added."""
        evidence, workload = self._evidence, self._bench.workload
        if not settings.num_workers or settings == workload.baseline:
            return True
        if not any(reference.passes for reference in evidence.references):
            return False
        nearest = settings.but(num_workers=2)
        return any(evidence.reading_of(option, workload) for option in (settings, nearest))

    def recommend(self) -> Settings:
        bench, baseline = self._bench, self._bench.workload.baseline
        estimates = {e.settings: e for e in self._estimates() if e.eligible and self._was_checked(e.settings)}
        raced = [t.settings for t in bench.trials if t.purpose == "race" and t.settings != baseline]
        chosen = estimates.get(raced[-1]) if raced else None
        chosen = chosen or choose(list(estimates.values()), bench.space)
        if not bench.allows(baseline):
            return chosen.settings if chosen else Settings()
        if chosen is None or baseline not in estimates:
            return baseline
        gain = race.gain_of(bench.trials, bench.workload, chosen.settings)
        return chosen.settings if gain and race.wins(gain, estimates[baseline]) else baseline

    def bottleneck(self) -> Finding | None:
        bench, estimates, settings = self._bench, self._estimates(), self.recommend()
        chosen = next((estimate for estimate in estimates if estimate.settings == settings), None)
        if chosen is None:
            return None
        return bottleneck.explain(chosen, estimates, bench.trials, bench.workload, bench.space.cpus)

    def result(self, interrupted: bool) -> Result:
        bench, workload, settings = self._bench, self._bench.workload, self.recommend()
        if not bench.allows(settings):
            raise self._nothing_loads()
        estimates = self._estimates()
        seconds = {estimate.settings: estimate.projected_seconds for estimate in estimates}
        doubt = data.doubt_about(settings, self._evidence, workload)
        findings = [
            *self._faults(settings, seconds.get(settings)),
            *self._limits(settings),
            *notes.side_effects(settings, workload),
            *([Finding("unverified", f"Data unverified: {doubt}.")] if doubt else []),
            *([] if interrupted else self._budget(settings, estimates)),
        ]
        if lag := ranks.laggard(bench.trials, settings, bench.nodes, workload):
            findings.append(lag)
        if limit := self.bottleneck():
            findings.append(bottleneck.with_hotspots(limit, self.hotspots))

        def choice(of: Settings) -> Choice:
            return Choice(of, keywords_for(of, workload), snippet_for(of, workload), seconds.get(of))

        return Result(
            schema=SCHEMA,
            version=VERSION,
            machine=bench.machine,
            workload=workload,
            baseline=choice(workload.baseline),
            recommendation=choice(settings),
            gain=race.gain_of(bench.trials, workload, settings) if settings != workload.baseline else None,
            findings=tuple(
                replace(f, message=scrub(f.message, bench.secrets), fix=scrub(f.fix, bench.secrets))
                for f in findings
            ),
            estimates=tuple(estimates),
            trials=tuple(bench.trials),
            sizing=() if workload.step_seconds else bottleneck.sizing(estimates),
            data_check="unverified" if doubt else "passed",
            interrupted=interrupted,
            nodes=bench.nodes if workload.ranks > 1 else (),
        )

    def _nothing_loads(self) -> LoadertuneError:
        reasons = ["\n".join(filter(None, (f.message, f.fix))) for f in self._bench.findings if f.bans]
        if any("collate" in reason or "stack expects" in reason for reason in reasons):
            reasons.append(
                "If samples cannot be stacked, give --collate-fn module:name, or --batch-size none."
            )
        return LoadertuneError("\n".join(["No setting could load the data.", *reasons]), 1)

    def _faults(self, chosen: Settings, seconds: float | None) -> Iterator[Finding]:
        bench = self._bench
        fixed = next((trial for trial in bench.trials if trial.purpose == "if-fixed" and trial.ok), None)
        for finding in bench.findings:
            if fixed and seconds and finding.code in DATA_CODES and finding.rules_out(fixed.settings):
                finding = replace(
                    finding, speedup_if_fixed=seconds / project(fixed, bench.workload).projected_seconds
                )
            yield finding
        if slow := faults.slow_shutdown(bench.trials, bench.machine.rules_of == "darwin"):
            yield slow
        if slow := faults.slow_start(bench.trials, chosen.multiprocessing_context or bench.space.contexts[0]):
            yield slow

    def _limits(self, chosen: Settings) -> Iterator[Finding]:
        """Only a limit that rules out the baseline, or the very next worker, is worth a line."""
        bench = self._bench
        if limit := bench.limit_on(bench.workload.baseline):
            yield replace(limit, level="problem")
            return
        context = chosen.multiprocessing_context or bench.space.contexts[0]
        more = chosen.but(num_workers=max(2 * chosen.num_workers, 2), multiprocessing_context=context)
        for candidate in (more, more.but(remedies=())):
            limit = bench.limit_on(candidate) if bench.is_within_options(candidate) else None
            if limit and all(finding.code != limit.code for finding in bench.findings):
                yield replace(limit, bans=())
                return

    def _budget(self, chosen: Settings, estimates: list[Estimate]) -> Iterator[Finding]:
        bench, workload = self._bench, self._bench.workload
        searched = {trial.settings for trial in bench.trials if trial.purpose == "search"}
        compared = any(
            e.settings.num_workers and e.settings in searched and self._was_checked(e.settings)
            for e in estimates
        )
        timed = any(estimate.settings == chosen for estimate in estimates)
        if not bench.ran_out_of_time and timed:
            return
        batch = bench.sample_seconds * (workload.batch_size or 1)
        more = f"--budget {max(2 * self._options.budget_seconds, 30, 30 * batch):.0f}s"
        if timed and compared:
            yield Finding("budget-ended", f"The budget ended before the search did. {more} may find better.")
        else:
            slow = f" A batch takes about {format_seconds(batch)}." if batch > 0.5 else ""
            yield Finding(
                "budget-too-small",
                f"The budget was too small to verify anything better.{slow} Try {more}.",
                "problem",
            )
