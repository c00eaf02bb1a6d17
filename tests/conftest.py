import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def scratch():
    """For TMPDIR: pytest's own folders are too deep to hold a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
