"""The first of loadertune's modules that a training process imports, under `exec` or `watch`.

startup/sitecustomize.py calls it. At its top level it imports only what torch has imported already, because
the project's own modules have not yet been kept apart from the libraries that we use.
"""

import contextlib
import logging
import os
import sys

from loadertune import libraries

_PACKAGES_THAT_WE_USE = {"psutil", "cloudpickle", "msgspec", "threadpoolctl"}


def keep_project_modules_apart() -> None:
    """Keeps a project's `statistics.py`, or the like, from being mistaken for the library of that name.

    That takes import hooks, which a project without such a file is spared.
    """
    library_names = sys.stdlib_module_names | _PACKAGES_THAT_WE_USE
    if library_names.isdisjoint(_names_in_project_folders()):
        return
    from loadertune.script.inside import own_modules

    # The script keeps every module that it has imported so far.
    already_imported = set(sys.modules)
    own_modules.separate(libraries.libraries_first(sys.path), sys.path, already_imported)


def _names_in_project_folders() -> set[str]:
    """Returns the names that could be imported from the folders on `sys.path` that hold no libraries."""
    names = set()
    for folder in sys.path:
        if not isinstance(folder, str) or libraries.holds_libraries(folder):
            continue
        with contextlib.suppress(OSError):
            for filename in os.listdir(folder or os.curdir):
                names.add(filename.removesuffix(".py"))
    return names


def set_up_logging(is_debugging: bool) -> None:
    """Keeps loadertune's log records out of the script's logs, and shows them only under `--debug`.

    They then go to the real standard error, even if the script has replaced `sys.stderr` with a file.
    """
    from loadertune import debug
    from loadertune.trial import private_log

    handler = None
    if is_debugging and sys.__stderr__:
        handler = debug.handler_for(sys.__stderr__)
    private_log.separate(handler)
    # sitecustomize.py made this patch before loadertune was imported, and so could not log it.
    logger = logging.getLogger(__name__)
    logger.debug("Replaced torch.utils.data.dataloader.DataLoader.__setattr__ to see each constructor end.")
