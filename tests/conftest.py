import contextlib
import signal
import tempfile
from pathlib import Path

import pytest

from loadertune.script.launcher import ScriptLauncher
from loadertune.target import Script

# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def scratch():
    """For TMPDIR: pytest's own folders are too deep to hold a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def isolation(tmp_path):
    """Skips where the system has none to give, as on macOS and in Docker."""
    with contextlib.closing(ScriptLauncher(Script(str(tmp_path / "train.py")), None)) as launcher:
        if not launcher.folders.isolated:
            pytest.skip(str(launcher.folders.why_not))
