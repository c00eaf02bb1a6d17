"""Runs a snippet as a module in a folder, because workers must import the functions that it defines."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# Such a function runs a snippet, and returns the names that the snippet defines.
Paste = Callable[[], Mapping[str, Any]]


def module_name(snippet: str) -> str:
    """Returns a name for the snippet's module. Every process finds the same name for the same snippet."""
    digest = hashlib.sha256(snippet.encode()).hexdigest()
    return f"pasted_{digest[:12]}"


def pasting(snippet: str, folder: Path) -> Paste:
    """Saves the snippet in a folder on `sys.path`, and returns a function that runs it anew at each call."""
    name = module_name(snippet)
    (folder / f"{name}.py").write_text(snippet, encoding="utf-8")
    importlib.invalidate_caches()

    def paste() -> Mapping[str, Any]:
        sys.modules.pop(name, None)
        module = importlib.import_module(name)
        return vars(module)

    return paste
