"""How one trial process is protected. It is a file in that process's folder, so that children can read it."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

NAME = "protection.json"


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def innermost(path: str, folders: Iterable[str]) -> str | None:
    return max((folder for folder in folders if is_inside(path, folder)), key=len, default=None)


@dataclass
class Plan:
    folder: str  # the trial process's own
    shared_folder: str  # of the run, on this node
    isolated: list[str] = field(default_factory=list)  # each gets an overlay
    passed_through: list[str] = field(default_factory=list)  # inside those, but real
    caches: str | None = None  # holds a layer for each of `isolated`
    joins: str | None = None  # the folder of another rank's trial process, whose view this one shares

    def isolates(self, path: str) -> bool:
        return innermost(path, [*self.isolated, *self.passed_through]) in self.isolated

    def save(self) -> None:
        Path(self.folder, NAME).write_text(json.dumps(vars(self)))

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        return cls(**json.loads((folder / NAME).read_text()))
