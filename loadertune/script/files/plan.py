"""How one trial process is protected. It is a file in that process's folder, so that children can read it."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

NAME = "protection.json"
# The user may list paths in this variable, which the script then writes for real.
WRITABLE_VARIABLE = "LOADERTUNE_WRITABLE"
# Workers share memory through the first, and CUDA's driver writes to both.
DEVICES = ("/dev", "/proc")

Fence = Literal["mounts", "landlock", "seatbelt", "none"]


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def innermost(path: str, folders: Iterable[str]) -> str | None:
    return max((folder for folder in folders if is_inside(path, folder)), key=len, default=None)


@dataclass
class Plan:
    folder: str  # This is the trial process's own.
    shared_folder: str  # This belongs to the run, and holds the journal of all ranks on this node.
    fence: Fence = "none"
    writable: list[str] = field(default_factory=list)  # These are written for real.
    isolated: list[str] = field(default_factory=list)  # Each of these gets an overlay.
    not_isolated: list[str] = field(default_factory=list)  # These mounts stay read-only, even in an overlay.
    is_brokered: bool = False  # The supervisor makes the new files that the fence would refuse.
    open_folders: list[str] = field(default_factory=list)  # On a Mac, new names may be made in these.
    joins: str | None = None  # The folder of another rank's trial process, whose overlays this one shares.

    def is_users(self, path: str) -> bool:
        """Returns False for devices and for what may be written for real, which need no protection."""
        if innermost(path, self.writable):
            return False
        return is_inside(path, "/dev/shm") or not innermost(path, DEVICES)

    def isolates(self, path: str) -> bool:
        places = [*self.isolated, *self.not_isolated, *self.writable, *DEVICES]
        return innermost(path, places) in self.isolated

    def brokers(self, path: str) -> bool:
        if not self.is_brokered or innermost(path, DEVICES):
            return False
        return self.is_users(path) and not self.isolates(path)

    def save(self) -> None:
        Path(self.folder, NAME).write_text(json.dumps(vars(self)))

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        return cls(**json.loads((folder / NAME).read_text()))
