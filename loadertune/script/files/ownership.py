"""Tells the user's older files from the script's new ones, from caches, and from what Linux isolates."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadertune.script.files.journal import Journal
from loadertune.script.files.plan import Plan, innermost, is_inside

_CACHE_VARIABLES = {  # with the folders in each that are caches; none means all of it
    "XDG_CACHE_HOME": (),
    "HF_HOME": ("hub", "datasets", "modules", "metrics", "evaluate", "xet"),
    "HF_HUB_CACHE": (),
    "HF_DATASETS_CACHE": (),
    "TORCH_HOME": ("hub",),
    "TORCHINDUCTOR_CACHE_DIR": (),
    "TRITON_CACHE_DIR": (),
}
_USUAL_CACHES = ("~/.cache", "~/.triton", "~/Library/Caches")


def real_path(file: Any, follow: bool = True) -> str | None:
    """None for a descriptor or a buffer."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    folder, name = os.path.split(os.fsdecode(file))
    if follow or name in ("", ".", ".."):
        return os.path.realpath(os.path.join(folder, name))
    return os.path.join(os.path.realpath(folder), name)


def is_cache(path: str) -> bool:
    """The variables are read each time, since a script may set them."""
    named = ((os.environ.get(name), parts or ("",)) for name, parts in _CACHE_VARIABLES.items())
    folders = [*_USUAL_CACHES, *(os.path.join(top, part) for top, parts in named if top for part in parts)]
    cache = innermost(path, (os.path.realpath(os.path.expanduser(folder)) for folder in folders))
    return "__pycache__" in Path(path).parts or bool(cache and not is_inside(os.getcwd(), cache))


def everything_in(path: str) -> Iterator[str]:
    yield path
    if os.path.isdir(path) and not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            yield from (os.path.join(folder, name) for name in (*folders, *files))


class Ownership:
    def __init__(self, plan: Plan) -> None:
        self.journal = Journal(plan.shared_folder, os.path.basename(plan.folder))
        self._plan = plan
        self._ours = os.path.dirname(plan.folder), plan.shared_folder, "/dev", "/proc"
        self._created: set[str] = set()

    def is_users(self, path: str) -> bool:
        return not innermost(path, self._ours)

    def needs_guarding(self, path: str, even_in_a_cache: bool = False) -> bool:
        is_exposed = self.is_users(path) and not self._plan.isolates(path)
        return is_exposed and (even_in_a_cache or not is_cache(path))

    def is_older(self, path: str) -> bool:
        """A file or a link that we did not see the script create. Times prove nothing."""
        try:
            status = os.lstat(path)
        except OSError:
            return False
        is_lock = path.endswith(".lock") and not status.st_size
        if is_lock or not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return False
        return status.st_nlink > 1 or not self._was_created(path)

    def _was_created(self, path: str) -> bool:
        self._created.update(entry.path for entry in self.journal.unread() if entry.kind == "created")
        return not self._created.isdisjoint((path, *map(str, Path(path).parents)))

    def note_if_new(self, path: str) -> None:
        if not os.path.lexists(path):
            self.journal.add("created", path)

    def note_older_folders(self, path: str) -> None:
        with contextlib.suppress(OSError):
            for folder in filter(os.path.isdir, everything_in(path)):
                if not self._was_created(folder):
                    self.journal.add("removed-folder", folder)
