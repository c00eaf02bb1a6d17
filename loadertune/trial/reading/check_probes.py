"""The trial process's side of the checks' probes. `Probe` describes when each of their methods is called."""

import functools
from collections.abc import Iterable
from typing import Any

from loadertune.checks import CHECKS
from loadertune.checks.base import Check
from loadertune.protocol.probing import Experiment, FinishedPasses, Probe, ProbedLoader
from loadertune.results import Finding
from loadertune.trial.instrument import Reports
from loadertune.trial.internals import Loader
from loadertune.trial.sampling import Indices


def _probed(loader: Loader, indices: Indices) -> ProbedLoader:
    """Returns what a data check may see: the loader, and its sampler's indices from the start."""
    return ProbedLoader(loader, functools.partial(indices.starting_at, 0))


def _new_probes(names: Iterable[str]) -> dict[str, Probe]:
    """Makes the probe of each named data check that has one. A probe takes the check's measurements."""
    probes = {}
    for check in CHECKS:
        if check.name not in names:
            continue
        probe = check.make_probe()
        if probe is not None:
            probes[check.name] = probe
    return probes


def find_hazards(loader: Loader, indices: Indices) -> list[Finding]:
    """Returns the problems that make it unsafe even to try some kinds of workers on the dataset as it is."""
    checks = [check for check in CHECKS if not check.stands_in_for_the_script]
    return _hazards_of(checks, loader, indices)


def guess_what_a_script_would_do(loader: Loader, indices: Indices) -> list[Finding]:
    """Returns the problems that a training script would likely meet, judging by the dataset's source.

    It serves when the user gave only a dataset or a loader, so that there is no script to watch. It starts no
    worker.
    """
    checks = [check for check in CHECKS if check.stands_in_for_the_script]
    return _hazards_of(checks, loader, indices)


def _hazards_of(checks: list[Check], loader: Loader, indices: Indices) -> list[Finding]:
    """Has each data check inspect the dataset without starting a worker, and returns the problems found."""
    findings: list[Finding] = []
    for check in checks:
        probe = check.make_probe()
        if probe is None:
            continue
        hazard = probe.find_hazard(_probed(loader, indices))
        if hazard is not None:
            findings += check.judge_hazard(hazard)
    return findings


class CheckProbes:
    """The probes of one reading, and the reports that their copies in the workers have sent."""

    def __init__(self, names: tuple[str, ...], loader: Loader, indices: Indices) -> None:
        self.for_workers = _new_probes(names)
        self._own = _new_probes(names)  # These stay in the trial process, and share no state with the others.
        self._probed = _probed(loader, indices)
        self._of_this_pass: dict[str, list[Any]] = {name: [] for name in self._own}
        self._reports: dict[str, list[Any]] = {name: [] for name in self._own}

    def before_reading(self) -> None:
        """Tells each data check's probe, which measures for it, that the workers are about to start."""
        for probe in self._own.values():
            probe.before_reading(self._probed)

    def receive(self, reports: Reports) -> None:
        """Keeps what a worker measured for each data check in one fetch, until the pass ends."""
        for name, report in reports.items():
            if name in self._own:
                self._of_this_pass[name].append(report)

    def after_pass(self) -> None:
        """Gives each data check's probe what the workers measured in this pass, and keeps what it returns."""
        for name, probe in self._own.items():
            self._reports[name] += probe.after_pass(self._of_this_pass[name])
            self._of_this_pass[name] = []

    def wanting_last_pass(self, passes: FinishedPasses) -> tuple[str, ...]:
        """Returns the names of the data checks that want one more pass, in a worker that is then killed."""
        return tuple(name for name, probe in self._own.items() if probe.wants_last_pass(passes))

    def after_reading(self) -> dict[str, Any]:
        """Returns what each data check has measured, by the check's name. Call it once the workers end."""
        self.after_pass()  # This ends the last pass, or one that failed.
        measurements = {}
        for name, probe in self._own.items():
            measurements[name] = probe.after_reading(self._probed, self._reports[name])
        return measurements

    def experiments(self, experiment: Experiment) -> dict[str, Any]:
        """Runs the data checks' measurements that need fresh copies of the dataset. Returns them by name."""
        measurements = {}
        for name, probe in self._own.items():
            measurement = probe.experiment(self._probed, experiment)
            if measurement is not None:
                measurements[name] = measurement
        return measurements
