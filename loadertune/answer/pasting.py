"""Runs a snippet as a module in a folder, because workers must import the functions that it defines."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Paste = Callable[[], Mapping[str, Any]]  # runs a snippet, and returns the names that it defines


def module_name(snippet: str) -> str:
    return f"pasted_{hashlib.sha256(snippet.encode()).hexdigest()[:12]}"


def pasting(snippet: str, folder: Path) -> Paste:
    """`folder` must be on sys.path."""
    name = module_name(snippet)
    (folder / f"{name}.py").write_text(snippet, encoding="utf-8")
    importlib.invalidate_caches()

    def paste() -> Mapping[str, Any]:
        sys.modules.pop(name, None)
        return vars(importlib.import_module(name))

    return paste
