"""Runs the cases through the command line. The report holds only versions, codes and figures."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from loadertune.findings.data import DUPLICATED_SAMPLES, REPEATED_RANDOMNESS
from loadertune.report import files, markdown, wording
from loadertune.report.blocks import Block, Paragraph, Row, Table, Title
from loadertune.results import FindingKind, Result
from loadertune.script.files import protection
from loadertune.target import Script
from loadertune.units import format_seconds
from loadertune.version import VERSION

_SCRIPT, _RESULT = "train.py", "result.json"
_LIMITS = "--max-workers", "4"


class Failed(Exception):
    """Its message is fit to publish."""


class SelfCheck:
    def __init__(self, folder: Path, echo: Callable[[str], None]) -> None:
        self._folder, self._echo = folder, echo
        self.five: Result | None = None
        self._script: Result | None = None
        shutil.copyfile(Path(__file__).with_name("cases.py"), folder / _SCRIPT)

    def _python(self, *arguments: str) -> str:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            self._echo(done.stderr)  # it may hold paths, so it stays out of the report
            raise Failed(f"exit status {done.returncode}")
        return done.stdout

    def _tuned(self, command: str, *arguments: str) -> Result:
        self._python("-m", "loadertune", command, "--output", _RESULT, *_LIMITS, *arguments)
        return files.load(self._folder / _RESULT)

    def five_integers(self) -> str:
        self.five = self._tuned("tune", f"{_SCRIPT}:five_integers", "--epochs", "1")
        return _outcome(self.five, self.five.recommendation.settings.num_workers == 0)

    def finds(self, name: str, kind: FindingKind) -> str:
        result = self._tuned("tune", f"{_SCRIPT}:{name}", "--epochs", "50")
        found = kind.first_in(result.findings)
        is_avoided = found is not None and not found.rules_out(result.recommendation.settings)
        return _outcome(result, is_avoided)

    def script(self) -> str:
        options = ["--epochs", "100"]  # These are enough to repay a slow spawn.
        if not protection.has_a_fence(Script(str(self._folder / _SCRIPT))):
            options.append("--no-isolation")  # The script is our own, and writes nothing.
        self._script = self._tuned("run", *options, _SCRIPT)
        return _outcome(self._script, self._script.recommendation.settings.num_workers > 0)

    def trains(self, edits: bool) -> str:
        if self._script is None:
            raise Failed("there is no result to use")
        if edits:
            self._python("-m", "loadertune", "apply", _RESULT, "--write")
        printed = self._python(*[] if edits else ["-m", "loadertune", "exec", _RESULT], _SCRIPT)
        if printed.split() != [str(self._script.recommendation.settings.num_workers), "True"]:
            raise Failed("it trained with other settings or other data")
        return "the promised workers, and the same data"

    def rows(self, announce: Callable[[str], None]) -> Iterator[tuple[str, bool, str]]:
        checks: dict[str, Callable[[], str]] = {
            "Five integers need no workers": self.five_integers,
            "An unsplit stream is caught": lambda: self.finds("Unsplit", DUPLICATED_SAMPLES),
            "A copied generator is caught": lambda: self.finds("OwnGenerator", REPEATED_RANDOMNESS),
            "A slow script gets workers": self.script,
            "exec trains with them": lambda: self.trains(edits=False),
            "apply trains with them": lambda: self.trains(edits=True),
        }
        for number, (name, check) in enumerate(checks.items(), 1):
            announce(f"{number} of {len(checks)}: {name}")
            try:
                yield name, True, check()
            except Failed as failure:
                yield name, False, str(failure)


def _outcome(result: Result, is_right: bool) -> str:
    codes = ", ".join(sorted({finding.code for finding in result.findings}))
    text = f"{result.recommendation.settings}; tuned in {format_seconds(result.tuning_seconds)}; {codes}"
    if not is_right:
        raise Failed(text)
    return text


def self_check(announce: Callable[[str], None], echo: Callable[[str], None]) -> tuple[str, bool]:
    """The report in Markdown, and whether everything passed."""
    with tempfile.TemporaryDirectory(prefix="loadertune-", ignore_cleanup_errors=True) as folder:
        check = SelfCheck(Path(folder), echo)
        rows = list(check.rows(announce))
    return report_of(rows, check.five), all(passed for _, passed, _ in rows)


def report_of(rows: list[tuple[str, bool, str]], five: Result | None) -> str:
    """`five` is the result for five integers, which also describes the machine."""
    blocks: list[Block] = [Title(f"loadertune {VERSION} self-check")]
    if five:
        machine = five.machine
        # A kernel's suffix may name its owner, so it is left out.
        release = machine.system.partition("-")[0]
        about = [wording.machine_line(machine), release, machine.processor, machine.device or "no device"]
        blocks.append(Paragraph(", ".join(about)))

    outcomes = [Row(name, ["passed" if passed else "FAILED", seen]) for name, passed, seen in rows]
    blocks.append(Table(["Check", "Outcome", "Seen"], outcomes))
    if five:
        times = [Row(wording.label(estimate, five), wording.figures(estimate)) for estimate in five.estimates]
        blocks.append(Table(["Five integers", *wording.COLUMNS], times))
    return markdown.render(blocks)
