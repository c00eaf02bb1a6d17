"""Asks the real data checks which settings they leave eligible for a module.

The checks run as in a tuning, but nothing is timed. The only difference is that their processes come from a
fork server.
"""

import contextlib
import functools
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from dataset_generator.cases import MODULE_NAME
from dataset_generator.draft import EPOCHS
from dataset_generator.fork_server import ForkedProcess
from dataset_generator.setting import Setting
from loadertune.answer.snippet import snippet_as_module
from loadertune.options import Options
from loadertune.remedies import cure_for
from loadertune.report.progress import Progress
from loadertune.results import Finding, Settings
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.processes.launcher import LocalLauncher
from loadertune.supervisor.setup import set_up
from loadertune.target import parse_target

# The fork server for trial processes imports these in advance.
TRIAL_MODULES = (
    "loadertune.trial.main",
    "loadertune.trial.server",
    "loadertune.supervisor.processes.cleanup",
)

_AMPLE_SECONDS = 600


@dataclass(frozen=True)
class Verdict:
    """The settings that loadertune's data checks allow for one module, and what the checks found."""

    allowed: list[Setting]
    reseeded: list[Setting]  # These are all the settings that were asked about, with the `reseed` remedy.
    findings: list[Finding]


def verdict_on(text: str, settings: list[Setting], server: str, budget: float | None = None) -> Verdict:
    """Runs loadertune's data checks on the module whose source is `text`, and returns the settings they
    allow.

    `server` is a fork server's address. `budget` sets how long the checks read, as `--budget` does.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        path = Path(folder, f"{MODULE_NAME}.py")
        path.write_text(text, encoding="utf-8")
        options = Options(parse_target(f"{path}:make"), epochs=EPOCHS, contexts=("fork",), budget=budget)

        stack.enter_context(mock.patch("subprocess.Popen", functools.partial(ForkedProcess, server)))
        launcher = stack.enter_context(contextlib.closing(LocalLauncher(None)))
        tuning = set_up(options, Progress(None), Environment(launcher), spare_process=False)
        # A busy machine must not change a verdict.
        tuning.runner.budget.grant(_AMPLE_SECONDS)
        tuning.pool.weigh_builds_against(math.inf)
        return _judge_settings(tuning, settings)


def _judge_settings(tuning: LoaderTuning, settings: list[Setting]) -> Verdict:
    """Runs the checks on each setting.

    One that is ruled out is tried with `reseed`, and then with other remedies.
    """
    tuning.checks.check_first_start_method()
    tuning.checks.ensure_a_reference()
    allowed = []
    reseeded = []
    for setting in settings:
        plain = Settings(setting.workers, "fork", setting.persistent)
        is_allowed = _passes_checks(tuning, plain)
        with_remedy = plain.adding("reseed")
        snippet = snippet_as_module(with_remedy, tuning.workload)
        reseeded.append(Setting(setting.workers, setting.persistent, snippet))
        if is_allowed:
            allowed.append(setting)
        elif _passes_checks(tuning, with_remedy):
            allowed.append(reseeded[-1])
        else:
            allowed += _with_the_cures(tuning, setting, plain)
    return Verdict(allowed, reseeded, tuning.runner.constraints.findings)


def _with_the_cures(tuning: LoaderTuning, setting: Setting, plain: Settings) -> list[Setting]:
    """Adds to a setting the remedies that the search would add for the dataset's findings.

    Returns a list of that one setting if the checks allow it, and otherwise an empty list.
    """
    cured = plain
    for code in tuning.workload.curable:
        cured = cured.adding(cure_for(code).name)
    if cured == plain or not _passes_checks(tuning, cured):
        return []
    return [Setting(setting.workers, setting.persistent, snippet_as_module(cured, tuning.workload))]


def _passes_checks(tuning: LoaderTuning, settings: Settings) -> bool:
    """Runs the data checks on these settings, unless they are already ruled out. Returns True if they pass.

    The answer is taken at once, since a real tuning might never check the settings that are asked about next.
    """
    if tuning.allows(settings):
        tuning.checks.verify(settings)
    return tuning.allows(settings)
