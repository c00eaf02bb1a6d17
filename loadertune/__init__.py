"""Find the fastest PyTorch DataLoader settings that still deliver your data."""

from typing import TYPE_CHECKING, Any

from loadertune.errors import LoadertuneError
from loadertune.version import VERSION as __version__

if TYPE_CHECKING:
    from loadertune.api import DataCheckError, Result, check, tune

__all__ = ["DataCheckError", "LoadertuneError", "Result", "__version__", "check", "tune"]


def __getattr__(name: str) -> Any:
    # Lazy, because trial processes and their workers import this package too, and their start is being timed.
    if name in ("DataCheckError", "Result", "check", "tune"):
        from loadertune import api

        return getattr(api, name)
    raise AttributeError(f"module 'loadertune' has no attribute {name!r}")
