import functools
import sys

import pytest
from dataset_generator import fork_server
from dataset_generator.verdict import TRIAL_MODULES


@pytest.fixture(scope="session")
def server_of_trial_processes():
    with fork_server.running(*TRIAL_MODULES) as address:
        yield address


@pytest.fixture
def quick_starts(request, monkeypatch):
    """Forks trial processes from one that has imported torch, which saves seconds for each."""
    if sys.platform == "linux":
        server = request.getfixturevalue("server_of_trial_processes")
        monkeypatch.setattr("subprocess.Popen", functools.partial(fork_server.ForkedProcess, server))
