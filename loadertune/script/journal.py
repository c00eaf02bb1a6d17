"""What a script did to files. Each entry is appended at once, so that a kill loses none."""

import json
import os
from pathlib import Path
from typing import Literal

Kind = Literal["written", "kept", "folder"]
_NAME = "files.jsonl"


class Writer:
    def __init__(self, run_folder: Path) -> None:
        self._descriptor = os.open(run_folder / _NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def add(self, kind: Kind, path: str) -> None:
        os.write(self._descriptor, json.dumps([kind, path]).encode() + b"\n")


def read(run_folder: Path) -> list[tuple[Kind, str]]:
    path = run_folder / _NAME
    return [tuple(json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
