"""Gives each forked worker its own position in the files that the training process has opened.

A dataset that opens its file on first use is right until the script looks at `dataset[0]`. Forked workers
then share that file's position, and spawned ones cannot be started, since an open file does not pickle.
"""

from loadertune.findings.data import FORK_AFTER_READ
from loadertune.remedies.base import Remedy
from loadertune.results import Settings


class OwnFiles(Remedy):
    """Reopens the files that a forked worker inherits, so that workers do not share a read position."""

    name = "own-files"
    does = "gives each forked worker its own position in the files that it inherits"
    changes = "loading"
    cures = FORK_AFTER_READ.code

    def is_safe(self, settings: Settings, platform: str) -> bool:
        return platform == "linux" and settings.multiprocessing_context == "fork"
