"""Loads the classes that a package lists, so that adding one takes one line."""

import pkgutil
from typing import Any


def instances(package: str, *names: str) -> tuple[Any, ...]:
    """Each name is "module:Class", within the package."""
    return tuple(pkgutil.resolve_name(f"{package}.{name}")() for name in names)
