"""Keeps Python code from changing older files wherever Linux does not isolate them.

It has two parts. Patched functions such as `open` divert a write to a scratch copy, so that the script can go
on. As a listener, the guard stops what cannot be diverted, such as a deletion, just before it happens. Both
parts put each new file in the journal, so that it can be removed afterwards.
"""

import builtins
import errno
import functools
import hashlib
import io
import logging
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from loadertune.script.files.command_changes import changed_by
from loadertune.script.files.commands import UNKNOWN, Command
from loadertune.script.files.ownership import Ownership, everything_in, real_path
from loadertune.script.files.plan import Plan
from loadertune.script.inside import audit
from loadertune.script.inside.listener import Listener
from loadertune.trial import import_hooks, patches, private_log

logger = logging.getLogger(__name__)

_LARGEST_COPY = 256 << 20
_WRITING = os.O_WRONLY | os.O_RDWR


def deny(harm: str) -> None:
    raise PermissionError(f"loadertune stopped this before it could {harm}")


def guard_a_child(folder: Path) -> None:
    """Runs in each spawned child, before it imports the script."""
    private_log.separate()
    guard = FileGuard(Plan.load(folder), stop=deny, report_write=lambda path, anew: None)
    guard.install()
    audit.install(lambda: [guard])


class FileGuard(Listener):
    def __init__(
        self, plan: Plan, stop: Callable[[str], None], report_write: Callable[[str, bool], None]
    ) -> None:
        """`stop` is given the harm that is about to be done, and must not return.

        `report_write` is told of each write to a file of the user's, whether or not it needs guarding.
        """
        self.stop = stop
        self.files = Ownership(plan)
        self._report_write = report_write
        self._scratch = Path(plan.folder, "diverted")
        self._diverted_names: set[str] = set()  # Comparing only names keeps other reads nearly free.

    def install(self) -> None:
        """Makes the patches. The guard must also be among the listeners of the audit hook."""
        redirect = patches.redirect_everywhere
        diverts = "to divert writes to older files"
        redirect(builtins, "open", self._open, diverts)
        redirect(os, "open", self._open_descriptor, diverts)
        _redirect_once_imported("torch", "save", functools.partial(self._save, 1, "f"))
        _redirect_once_imported("numpy", "savetxt", functools.partial(self._save, 0, "fname"))
        _redirect_once_imported("sqlite3", "connect", self._connect)
        _redirect_once_imported("safetensors", "serialize_file", functools.partial(self._save, 1, "filename"))
        for name in ("utime", "chmod"):
            redirect(os, name, self._set_metadata, "to keep the times and modes of older files")
        for name in ("rename", "replace"):
            redirect(os, name, _rename, "to copy what an overlay cannot rename")

        accessor = getattr(Path, "_accessor", None)  # Python 3.10's pathlib keeps the real `open` there.
        if accessor:
            patches.replace(accessor, "open", io.open, diverts)
        windows = sys.modules.get("_winapi")
        if windows:
            patches.remove(windows, "CopyFile2", "to make shutil.copy2 use `open`")
        import_hooks.when_imported("numpy", functools.partial(_map_large_files_privately, time.time()))

    def _open(
        self, open_: Callable[..., Any], file: Any, mode: str = "r", *rest: Any, **keywords: Any
    ) -> Any:
        writes = not {"w", "a", "+"}.isdisjoint(mode)
        if writes and "opener" not in keywords:
            file = self._for_writing(file, anew="w" in mode, appends="a" in mode)
        elif self._diverted_names:
            file = self._for_reading(file)
        return open_(file, mode, *rest, **keywords)

    def _open_descriptor(
        self, open_: Callable[..., int], path: Any, flags: int, *rest: Any, **keywords: Any
    ) -> int:
        if flags & _WRITING and not flags & os.O_EXCL and keywords.get("dir_fd") is None:
            path = self._for_writing(path, anew=bool(flags & os.O_TRUNC), appends=bool(flags & os.O_APPEND))
        return open_(path, flags, *rest, **keywords)

    def _save(self, place: int, name: str, save: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Diverts a function that opens its file in native code. That argument has this place and name."""
        positional = list(arguments)
        if len(positional) > place:
            positional[place] = self._for_writing(positional[place], anew=True, even_in_a_cache=True)
        elif name in keywords:
            keywords[name] = self._for_writing(keywords[name], anew=True, even_in_a_cache=True)
        return save(*positional, **keywords)

    def _connect(self, connect: Callable[..., Any], database: Any, *rest: Any, **keywords: Any) -> Any:
        path = _writable_database(os.fsdecode(database), is_a_uri=bool(keywords.get("uri")))
        if path is None or not self._is_guarded_and_older(path):
            return connect(database, *rest, **keywords)
        if os.path.getsize(path) > _LARGEST_COPY:  # It is most likely the dataset, which is only read.
            keywords["uri"] = True
            return connect(f"{Path(path).as_uri()}?mode=ro", *rest, **keywords)
        return connect(self._for_writing(path), *rest, **keywords)

    def _set_metadata(self, change: Callable[..., None], path: Any, *rest: Any, **keywords: Any) -> None:
        real = real_path(path)
        if real is None or not self._is_guarded_and_older(real):
            change(path, *rest, **keywords)

    def _is_guarded_and_older(self, path: str) -> bool:
        return self.files.needs_guarding(path) and self.files.is_older(path)

    def _stand_in(self, path: str) -> Path:
        folder = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        return self._scratch / folder / os.path.basename(path)

    def _for_reading(self, file: Any) -> Any:
        """Returns the scratch copy if writes to the file have been diverted, and otherwise the file."""
        if isinstance(file, str | os.PathLike) and os.path.basename(file) in self._diverted_names:
            stand_in = self._stand_in(os.path.realpath(file))
            if stand_in.exists():
                return stand_in
        return file

    def _for_writing(
        self, file: Any, anew: bool = False, appends: bool = False, even_in_a_cache: bool = False
    ) -> Any:
        """Returns a scratch copy if the file is an older one that needs guarding, and otherwise the file."""
        path = real_path(file)
        if path is None or not self.files.is_users(path):
            return file
        self._report_write(path, anew)
        if not self.files.needs_guarding(path, even_in_a_cache):
            return file
        if not self.files.is_older(path):
            if self.files.needs_guarding(path):
                self.files.note_if_new(path)
            return file

        stand_in = self._stand_in(path)
        if not stand_in.exists():
            self._make_stand_in(path, stand_in, anew, appends)
        self._diverted_names.add(os.path.basename(path))
        self._diverted_names.add(os.path.basename(os.fsdecode(file)))  # A link has a name of its own.
        return str(stand_in)

    def _make_stand_in(self, path: str, stand_in: Path, anew: bool, appends: bool) -> None:
        is_small = os.path.getsize(path) <= _LARGEST_COPY
        if not (anew or appends or is_small):
            self.stop(f"open {path} for writing, which is too large to copy")
        content = b""
        if is_small and not anew:
            content = Path(path).read_bytes()
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.write_bytes(content)
        self.files.journal.add("diverted", path)
        logger.debug("Diverted the writes to %s, because it is an older file.", path)

    def opening(self, file: Any, flags: int) -> None:
        """A write that reaches an older file here has got past the patches."""
        if not flags & _WRITING:
            return
        path = self._guarded_path(file, follow=True)
        # A folder is named here by `tempfile`, as it is about to make a new file in it.
        if path and not os.path.isdir(path):
            if not flags & os.O_EXCL:
                self._stop_for_older("overwrite", path)
            self.files.note_if_new(path)

    def creating(self, file: Any) -> None:
        path = self._guarded_path(file, follow=False)
        if path:
            self.files.note_if_new(path)

    def destroying(self, file: Any, verb: str) -> None:
        path = self._guarded_path(file, follow=verb == "truncate")  # Deleting a link spares its target.
        if path:
            self._stop_for_older(verb, path)
            self.files.note_older_folders(path)

    def renaming(self, old: Any, new: Any) -> None:
        source = real_path(old, follow=False) or ""
        target = real_path(new, follow=False) or ""
        if self.files.needs_guarding(source):
            self._stop_for_older("move", source)
            self.files.note_older_folders(source)
        if self.files.needs_guarding(target):
            self._stop_for_older("replace", target)
            for path in everything_in(source):
                self.files.note_if_new(target + path.removeprefix(source))

    def command_starting(self, command: Command) -> None:
        for name in changed_by(command):
            if name == UNKNOWN:
                # It is cut between words, since part of a secret could not be scrubbed from a log.
                line = textwrap.shorten(command.words[-1], 60, placeholder=" ...", break_on_hyphens=False)
                self.stop(f"run `{line}`, which may change any file")
            for follow in (False, True):
                path = self._guarded_path(name, follow)
                if path:
                    self._stop_for_older(f"run `{os.path.basename(command.words[0])}` on", path)

    def _guarded_path(self, file: Any, follow: bool) -> str | None:
        path = real_path(file, follow)
        if path and self.files.needs_guarding(path):
            return path
        return None

    def _stop_for_older(self, verb: str, top: str) -> None:
        for path in everything_in(top):
            if self._is_guarded_and_older(path):
                self.stop(f"{verb} {path}")


def _redirect_once_imported(library: str, name: str, redirect: patches.Redirect) -> None:
    """The script must be the first to import a library, which may read variables that the script sets."""

    def patch(module: ModuleType) -> None:
        if hasattr(module, name):  # A project's own module may have the library's name.
            patches.redirect_everywhere(module, name, redirect, "to divert writes to older files")

    import_hooks.when_imported(library, patch)


def _writable_database(name: str, is_a_uri: bool) -> str | None:
    """Returns the file that `sqlite3.connect` could write to, if there is one."""
    if is_a_uri and name.startswith("file:"):
        name, _, query = name.removeprefix("file:").partition("?")
        if "mode=ro" in query or "immutable" in query:
            return None
    if name in ("", ":memory:"):
        return None
    return real_path(name)


def _rename(rename: Callable[..., None], src: Any, dst: Any, **keywords: Any) -> None:
    """An overlay cannot rename an older folder, and nothing can be renamed into or out of one."""
    try:
        rename(src, dst, **keywords)
    except OSError as error:
        if error.errno != errno.EXDEV or keywords:
            raise
        if os.path.isdir(src):
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(src)
        else:
            shutil.copy2(src, dst, follow_symlinks=False)
            os.remove(src)


def _map_large_files_privately(began: float, np: Any) -> None:
    """numpy.memmap opens for writing by default, and either protection would then copy a whole dataset."""
    original: Any = np.memmap.__new__

    def is_large_and_older(file: Any) -> bool:
        path = real_path(file)
        if path is None or not os.path.isfile(path):
            return False
        return os.path.getsize(path) > _LARGEST_COPY and os.path.getmtime(path) < began

    def __new__(
        kind: Any, filename: Any, dtype: Any = np.uint8, mode: str = "r+", *rest: Any, **keywords: Any
    ) -> Any:
        if mode in ("r+", "readwrite") and is_large_and_older(filename):
            mode = "c"
        return original(kind, filename, dtype, mode, *rest, **keywords)

    patches.replace(np.memmap, "__new__", __new__, "to keep writes to large older files in memory")
