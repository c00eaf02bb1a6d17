"""Compares the data checks' verdict on each generated dataset with the truth from plain DataLoader runs.

A verdict is wrong if it allows a setting that the truth rejects. It is timid if it allows no setting with
several workers, although the truth accepts one, either as it is or with the `reseed` remedy.
"""

import collections
import concurrent.futures
import contextlib
import hashlib
import importlib.metadata
import json
import multiprocessing
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dataset_generator import fork_server
from dataset_generator.cases import Case, case_for
from dataset_generator.setting import Ruling, Setting
from dataset_generator.verdict import TRIAL_MODULES, Verdict, verdict_on
from loadertune.errors import LoadertuneError

MOST_TIMID_SHARE = 0.05

_RUN_THE_TRUTH = "from dataset_generator import truth; truth.main()"


def settings_for(seed: int) -> list[Setting]:
    """Returns the settings to judge for a seed: 4 workers, 2 or 3, and 1, each persistent and not.

    The most workers come first, as they would in a tuning.
    """
    settings = []
    for workers in (4, 2 + seed % 2, 1):
        settings += [Setting(workers, persistent=True), Setting(workers)]
    return settings


@dataclass(frozen=True)
class Truth:
    """Learns from plain DataLoader runs which settings keep a module's data, and caches the answers on disk.

    The runs take place in processes that have never imported loadertune.
    """

    server: str  # This is the address of a fork server.
    cache: Path

    def about(self, text: str, settings: list[Setting]) -> dict[Setting, Ruling]:
        """Returns the ruling on each setting for the module with this source, from the cache if it can."""
        paths = {setting: self._path(text, setting) for setting in settings}
        rulings = {}
        for setting, path in paths.items():
            # A file may be missing, or another job may be writing it.
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                rulings[setting] = Ruling(**json.loads(path.read_text()))
        unknown = [setting for setting in settings if setting not in rulings]
        if unknown:
            self.cache.mkdir(parents=True, exist_ok=True)
            for setting, fields in zip(unknown, self._run(text, unknown), strict=True):
                paths[setting].write_text(json.dumps(fields))
                rulings[setting] = Ruling(**fields)
        return {setting: rulings[setting] for setting in settings}

    def _path(self, text: str, setting: Setting) -> Path:
        """Returns the cache file for one ruling.

        Its name changes with the module, truth.py and torch's version.
        """
        rules = Path(__file__).with_name("truth.py").read_text(encoding="utf-8")
        key = repr((text, setting, rules, importlib.metadata.version("torch")))
        digest = hashlib.sha256(key.encode()).hexdigest()
        return self.cache / f"{digest[:32]}.json"

    def _run(self, text: str, settings: list[Setting]) -> list[dict[str, str]]:
        """Runs truth.py on the module in a new process, and returns the fields of each setting's Ruling."""
        request = {"text": text, "settings": [vars(setting) for setting in settings]}
        process = fork_server.ForkedProcess(self.server, [sys.executable, "-c", _RUN_THE_TRUTH])
        output, errors = process.communicate(json.dumps(request).encode())
        if not output:
            raise RuntimeError(f"The truth could not be taken of this module:\n{text}\n{errors.decode()}")
        return json.loads(output)


@contextlib.contextmanager
def truth_with(cache: Path) -> Iterator[Truth]:
    """Yields a Truth that caches in this folder, and keeps its fork server running meanwhile."""
    with fork_server.running("dataset_generator.truth") as server:
        yield Truth(server, cache)


@dataclass(frozen=True)
class Outcome:
    """One generated dataset, with the settings that the checks allow and what plain runs showed."""

    case: Case
    verdict: Verdict
    rulings: dict[Setting, Ruling]  # It has every plain setting, and those with a remedy that matter.
    refusal: str = ""  # This is the error with which the checks refused the module, if they did.

    def settings_that_are(self, outcome: str) -> list[Setting]:
        """Returns the settings that plain runs showed to be "accepted", "borderline" or "rejected"."""
        return [setting for setting, ruling in self.rulings.items() if ruling.outcome == outcome]

    @property
    def wrongly_allowed(self) -> list[Setting]:
        """Returns the settings that the checks allow although they change the data."""
        return [setting for setting in self.settings_that_are("rejected") if setting in self.verdict.allowed]

    @property
    def is_wrong(self) -> bool:
        return bool(self.wrongly_allowed)

    @property
    def is_timid(self) -> bool:
        """Returns True if some setting with several workers is correct, but the checks allow none."""
        several_are_correct = _any_has_several_workers(self.settings_that_are("accepted"))
        several_are_allowed = _any_has_several_workers(self.verdict.allowed)
        return several_are_correct and not several_are_allowed

    @property
    def is_look_alike(self) -> bool:
        """Returns True if the dataset is harmless: the truth accepts every setting without any remedy."""
        plain = [ruling for setting, ruling in self.rulings.items() if not setting.snippet]
        return all(ruling.outcome == "accepted" for ruling in plain)

    def __str__(self) -> str:
        """Returns one line that says whether the verdict was right, wrong or timid, with the evidence."""
        word = "right"
        if self.is_wrong:
            word = "WRONG"
        elif self.is_timid:
            word = "timid"
        accepted = self.settings_that_are("accepted")
        parts = [
            f"{word} {self.case.seed}: {self.case.description}",
            f"we allow {_names(self.verdict.allowed)}",
            f"the truth accepts {_names(accepted)}",
        ]
        if self.is_wrong:
            setting = self.wrongly_allowed[0]
            parts.append(f"with {setting}, {self.rulings[setting].reason}")
        codes = ", ".join(finding.code for finding in self.verdict.findings)
        parts.append("findings: " + (codes or "none"))
        if self.refusal:
            parts.append(f"refused: {self.refusal!r}")
        return " | ".join(parts)


def _any_has_several_workers(settings: list[Setting]) -> bool:
    return any(setting.workers > 1 for setting in settings)


def _names(settings: list[Setting]) -> str:
    """Returns the short names of the settings, such as "4p 4 1", or "no workers" if there are none."""
    return " ".join(map(str, settings)) or "no workers"


@dataclass(frozen=True)
class Comparer:
    """Judges seeds one at a time. It can be pickled, so that a pool of processes can share the seeds."""

    truth: Truth
    trial_server: str
    budget: float | None

    def outcome_of(self, seed: int) -> Outcome:
        """Generates the seed's dataset, runs the data checks on it, and gets the truth for comparison."""
        case = case_for(seed)
        settings = settings_for(seed)
        refusal = ""
        try:
            verdict = verdict_on(case.text, settings, self.trial_server, self.budget)
        except LoadertuneError as error:
            verdict = Verdict([], [], [])
            refusal = str(error)
        except Exception as error:
            raise RuntimeError(f"The checks crashed on seed {seed}.") from error

        with_remedy = [setting for setting in verdict.allowed if setting.snippet]
        rulings = self.truth.about(case.text, settings + with_remedy)
        if not _any_has_several_workers(verdict.allowed):
            # The verdict also counts as timid if several workers would have been correct with `reseed`.
            rulings |= self.truth.about(case.text, _worth_reseeding(verdict, rulings))
        return Outcome(case, verdict, rulings, refusal)


def _worth_reseeding(verdict: Verdict, rulings: dict[Setting, Ruling]) -> list[Setting]:
    """Returns the settings with several workers whose fault `reseed` might cure, with that remedy."""
    worth = []
    for setting in verdict.reseeded:
        plain = Setting(setting.workers, setting.persistent)
        if setting.workers > 1 and rulings[plain].fault in ("draws", "order"):
            worth.append(setting)
    return worth


def compare(seeds: Iterable[int], jobs: int, cache: Path, budget: float | None = None) -> Iterator[Outcome]:
    """Yields the checks' verdict and the truth for each seed, in order, using `jobs` processes.

    `cache` is the folder that keeps the truth between runs.
    """
    with truth_with(cache) as truth, fork_server.running(*TRIAL_MODULES) as trial_server:
        comparer = Comparer(truth, trial_server, budget)
        if jobs == 1:
            yield from map(comparer.outcome_of, seeds)
            return
        pool = concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
        try:
            yield from pool.map(comparer.outcome_of, seeds)
        finally:
            pool.shutdown(cancel_futures=True)


def counts_of(outcomes: list[Outcome]) -> dict[str, int]:
    """Returns the totals for a summary, such as how many verdicts were wrong or timid, by their labels."""
    counts: dict[str, int] = collections.Counter()
    counts["cases"] = len(outcomes)
    counts["distinct modules"] = len({outcome.case.text for outcome in outcomes})
    for outcome in outcomes:
        counts["correct with every setting"] += outcome.is_look_alike
        accepted = outcome.settings_that_are("accepted")
        counts["correct with some setting of several workers"] += _any_has_several_workers(accepted)
        counts["with a borderline setting"] += bool(outcome.settings_that_are("borderline"))
        counts["wrong"] += outcome.is_wrong
        counts["timid"] += outcome.is_timid
    return dict(counts)
