"""Runs the self-check's commands in a temporary project, as a user would run them."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from loadertune.report import files
from loadertune.results import Result
from loadertune.selfcheck.outcomes import Failed

_LONGEST_COMMAND_SECONDS = 600
_MOST_WORKERS = "4"
_EXCEPTION = re.compile(r"^(?:\w+\.)*(\w+(?:Error|Exception))\b", re.MULTILINE)
_OUR_FRAME = re.compile(r'File ".*[/\\]loadertune[/\\]([\w/\\]+)\.py", line (\d+)')


class Folder:
    """A temporary folder with a copy of the self-check's cases, in which commands can be run."""

    def __init__(self, path: Path, echo: Callable[[str], None]) -> None:
        """Copies the cases into `path`.

        `echo` shows the user the errors of a failed command, which may be too private for the report.
        """
        self.path = path
        self._echo = echo
        cases = Path(__file__).with_name("cases")
        shutil.copytree(cases, path / "cases", ignore=shutil.ignore_patterns("__pycache__"))

    def python(self, *arguments: str, expected_status: int = 0) -> subprocess.CompletedProcess[str]:
        """Runs Python with these arguments in the folder, and returns the finished process.

        Raises Failed if the process takes too long, or ends with a status other than `expected_status`.
        """
        # These tunings are not the user's, and must not push theirs out of the state folder.
        environment = {**os.environ, "LOADERTUNE_STATE": str(self.path / "state")}
        try:
            done = subprocess.run(
                [sys.executable, *arguments],
                cwd=self.path,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_LONGEST_COMMAND_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Failed(f"it had not ended after {_LONGEST_COMMAND_SECONDS} s") from None
        if done.returncode != expected_status:
            self._echo(done.stderr)
            raise Failed(public_account_of(done.returncode, done.stderr))
        return done

    def loadertune(self, *arguments: str, expected_status: int = 0) -> subprocess.CompletedProcess[str]:
        """Runs the loadertune command in the folder. Raises Failed if it ends with an unexpected status."""
        return self.python("-m", "loadertune", *arguments, expected_status=expected_status)

    def tune(self, command: str, *arguments: str, saved_as: str = "result.json") -> Result:
        """Runs `loadertune tune` or `loadertune run`, as `command` says, and returns its saved result."""
        self.loadertune(command, "--output", saved_as, "--max-workers", _MOST_WORKERS, *arguments)
        return files.load(self.path / saved_as)


def public_account_of(status: int, stderr: str) -> str:
    """Describes a failed command without any of the user's paths or text, so that it is safe to publish.

    The description has the exit status, the type of the last exception in `stderr`, and the last line of
    loadertune's own code in the traceback.
    """
    account = f"exit status {status}"
    exceptions = _EXCEPTION.findall(stderr)
    if exceptions:
        account += f", {exceptions[-1]}"
    frames = _OUR_FRAME.findall(stderr)
    if frames:
        path, line = frames[-1]
        module = re.sub(r"[/\\]", ".", path)
        account += f", at {module}:{line}"
    return account
