"""The fixtures and rules that hold for every test."""

import contextlib
import os
import signal
import tempfile
import uuid
from pathlib import Path

import pytest
from process_starts import recording_starts
from saved_tunings import write_project

from loadertune.script.launcher import ScriptLauncher
from loadertune.target import Script

# A shell's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

END_TO_END = Path(__file__).parent / "end_to_end"


def is_end_to_end(item):
    """Return True if the test is under tests/end_to_end/, where it may start processes."""
    return item.path.is_relative_to(END_TO_END)


def pytest_collection_modifyitems(items):
    """Put the slow tests first, so that the quick ones fill the time until the last of them ends."""
    items.sort(key=lambda item: not is_end_to_end(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a test outside end_to_end/ that starts a process."""
    if is_end_to_end(item):
        return (yield)
    with recording_starts() as starts:
        outcome = yield
    if starts:
        pytest.fail(f"This test started a process, so it belongs in tests/end_to_end/: {starts[0]}")
    return outcome


# A test's fixtures may not start a process either, whatever their scope.
pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(scope="session", autouse=True)
def state_folder_of_shared_fixtures(tmp_path_factory):
    """Keep the tunings of fixtures that outlive a test out of the developer's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOADERTUNE_STATE", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def state_folder(state_folder_of_shared_fixtures):
    """Give each test a state folder of its own, which does not exist until a tuning is saved."""
    parent = Path(os.environ["LOADERTUNE_STATE"])
    folder = parent / uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOADERTUNE_STATE", str(folder))
        yield folder


@pytest.fixture
def scratch():
    """Return a folder to use as TMPDIR. The paths of pytest's own folders are too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def isolation(tmp_path):
    """Skip the test where a script cannot be given an overlay on its files, as on macOS and in Docker."""
    script = Script(str(tmp_path / "train.py"))
    with contextlib.closing(ScriptLauncher(script, None)) as launcher:
        protection = launcher.files.protection
        if not protection.plan.isolated:
            pytest.skip(protection.why_no_overlay)


@pytest.fixture
def project_folder(tmp_path, monkeypatch):
    """Make the current folder a project that has train.py, evaluate.py and data.py."""
    folder = write_project(tmp_path / "project")
    monkeypatch.chdir(folder)
    return folder
