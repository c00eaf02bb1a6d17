"""Describes how the user's files are protected from one trial process.

The plan is saved as a file in that process's folder, so that its children can read it too.
"""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

NAME = "protection.json"
# The user may list paths in this variable, which the script then writes for real.
WRITABLE_VARIABLE = "LOADERTUNE_WRITABLE"
# These stay writable. Workers share memory through /dev, and CUDA's driver writes to both.
DEVICES = ("/dev", "/proc")
SHARED_MEMORY = "/dev/shm"

Fence = Literal["mounts", "landlock", "seatbelt", "none"]


def is_inside(path: str, folder: str) -> bool:
    """Return True if a path is this folder, or lies below it."""
    return path == folder or path.startswith(os.path.join(folder, ""))


def innermost(path: str, folders: Iterable[str]) -> str | None:
    """Return the deepest of these folders that contains the path, or None if none does."""
    containing = [folder for folder in folders if is_inside(path, folder)]
    return max(containing, key=len, default=None)


@dataclass
class Plan:
    """Says how the system restricts a trial process's writes, and which folders are overlaid or writable."""

    folder: str  # This is the trial process's own folder.
    shared_folder: str  # This belongs to the run, and holds the journal of all ranks on this node.
    fence: Fence = "none"
    writable: list[str] = field(default_factory=list)  # These are written for real.
    isolated: list[str] = field(default_factory=list)  # Each of these gets an overlay.
    not_isolated: list[str] = field(default_factory=list)  # These mounts stay read-only, even in an overlay.
    # These preexisting folders and files in /dev/shm are protected, although the rest of /dev is writable.
    data_in_memory: list[str] = field(default_factory=list)
    is_brokered: bool = False  # The supervisor makes the new files that the fence would refuse.
    open_folders: list[str] = field(default_factory=list)  # On a Mac, new names may be made in these.
    joins: str | None = None  # This is the folder of another rank's process, whose overlays this one shares.

    def is_users(self, path: str) -> bool:
        """Return True if a path needs protection, being neither a device nor listed as writable."""
        if innermost(path, self.writable):
            return False
        return is_inside(path, SHARED_MEMORY) or not innermost(path, DEVICES)

    def leaves_open(self, path: str) -> bool:
        """Return True if a path is in /dev or /proc, which stay writable for workers and GPU drivers.

        The user's data in /dev/shm, such as a copy of a dataset, does not count.
        """
        return bool(innermost(path, DEVICES)) and not innermost(path, self.data_in_memory)

    def isolates(self, path: str) -> bool:
        """Return True if writes to this path land in an overlay, which is thrown away."""
        places = [*self.isolated, *self.not_isolated, *self.writable, *DEVICES]
        return innermost(path, places) in self.isolated

    def brokers(self, path: str) -> bool:
        """Return True if loadertune intercepts the system calls that change this path, and handles them.

        The broker, a thread of its main process, does that for the user's paths that have no overlay.
        """
        if not self.is_brokered or self.leaves_open(path):
            return False
        return self.is_users(path) and not self.isolates(path)

    def save(self) -> None:
        Path(self.folder, NAME).write_text(json.dumps(vars(self)))

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        return cls(**json.loads((folder / NAME).read_text()))
