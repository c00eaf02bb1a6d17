"""Runs every check of the self-check, and writes the report, which holds only versions, codes and figures."""

import importlib.metadata
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

from loadertune.report import markdown, wording
from loadertune.report.blocks import Block, Paragraph, Row, Table, Title
from loadertune.results import Result
from loadertune.selfcheck.folder import Folder
from loadertune.selfcheck.limits import limit_checks
from loadertune.selfcheck.outcomes import Check, Failed, Outcome
from loadertune.selfcheck.remedies import remedy_checks
from loadertune.selfcheck.scripts import ScriptChecks
from loadertune.selfcheck.tunings import TuningChecks
from loadertune.version import VERSION

_LIBRARIES = ("torch", "torchvision", "numpy", "pillow", "psutil", "optuna")


def self_check(announce: Callable[[str], None], echo: Callable[[str], None]) -> tuple[str, bool]:
    """Runs every check in a temporary folder. Returns the report in Markdown, and True if no check failed.

    `announce` is told of each check as it starts. `echo` is given the errors of any command that fails.
    """
    with tempfile.TemporaryDirectory(prefix="loadertune-", ignore_cleanup_errors=True) as path:
        folder = Folder(Path(path), echo)
        tunings = TuningChecks(folder)
        checks = [
            *tunings.checks(),
            *limit_checks(folder),
            *remedy_checks(folder, tunings.with_wrappers),
            *ScriptChecks(folder).checks(),
        ]
        outcomes = run_checks(checks, announce)
    has_passed = all(outcome.status != "FAILED" for outcome in outcomes.values())
    return report_of(outcomes, tunings.five_integers), has_passed


def run_checks(checks: list[Check], announce: Callable[[str], None]) -> dict[str, Outcome]:
    """Runs the checks in order, and returns each one's outcome by its name.

    A failure does not stop the later checks. Ctrl-C does, but the outcomes so far are still returned.
    """
    outcomes = {}
    for number, check in enumerate(checks, start=1):
        announce(f"{number} of {len(checks)}: {check.name}")
        try:
            outcomes[check.name] = check.run()
        except Failed as failure:
            outcomes[check.name] = Outcome("FAILED", str(failure))
        except KeyboardInterrupt:
            outcomes[check.name] = Outcome("FAILED", "it was interrupted, so no later check ran")
            break
    return outcomes


def report_of(outcomes: dict[str, Outcome], five_integers: Result | None) -> str:
    """Returns the Markdown report, with the machine, the libraries' versions and a row for each outcome.

    `five_integers` is the result of the self-check's first tuning, whose dataset is just five integers, or
    None if that failed. It supplies the machine's details, and a table of what workers cost here when loading
    is free.
    """
    blocks: list[Block] = [
        Title(f"loadertune {VERSION} self-check"),
        Paragraph(_machine(five_integers)),
        Paragraph(_versions()),
    ]
    rows = [Row(name, [outcome.status, outcome.seen]) for name, outcome in outcomes.items()]
    blocks.append(Table(["Check", "Outcome", "Seen"], rows))

    if five_integers is not None:
        timings = []
        for estimate in five_integers.estimates:
            label = wording.label(estimate, five_integers)
            timings.append(Row(label, wording.figures(estimate)))
        blocks.append(Table(["Five integers", *wording.COLUMNS], timings))
    return markdown.render(blocks)


def _machine(result: Result | None) -> str:
    """Returns one line that describes this machine, with more detail if there is a tuning's result."""
    # A kernel's suffix may name its owner, so it is left out.
    release, _, _suffix = platform.release().partition("-")
    system = f"{platform.system()} {release}, {platform.machine()}"
    if result is None:
        return f"{system}, Python {platform.python_version()}"
    machine = result.machine
    facts = [wording.machine_line(machine), system, machine.device or "no device"]
    if machine.descriptor_limit is not None:
        facts.append(f"at most {machine.descriptor_limit} open files")
    return ", ".join(facts)


def _versions() -> str:
    """Returns one line with the installed version of each library that matters to loadertune."""
    versions = []
    for name in _LIBRARIES:
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"no {name}")
    return ", ".join(versions)
