import multiprocessing
import sys

from loadertune.remedies.printed_fallback import warn_of_fallback


def preload_torch() -> None:
    """Adds torch to what the forkserver imports, so that workers need not."""
    try:
        from multiprocessing import forkserver

        # Python has no public way to read the list, which others may have set.
        modules = list(vars(forkserver)["_forkserver"]._preload_modules)
        if "torch" not in modules:
            multiprocessing.set_forkserver_preload([*modules, "torch"])
    except (AttributeError, ImportError, KeyError, TypeError):
        warn_of_fallback("This Python's forkserver works in a new way")


# Windows has no forkserver, and macOS may refuse to fork after the import.
if sys.platform == "linux":
    preload_torch()
