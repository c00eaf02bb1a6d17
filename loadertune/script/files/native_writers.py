"""Diverts the common libraries that open files in native code, out of reach of our patches of `open`.

Some of them open even a dataset for writing by default. An overlay or a stand-in would then copy all of it,
so a large preexisting file is opened read-only instead.
"""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from loadertune.script.files import stand_ins
from loadertune.script.files.diverting import Diverter
from loadertune.script.files.paths import real_path
from loadertune.trial import import_hooks, patches

# Each of these writes a whole file. The position and the keyword are those of the argument that names it.
_SAVERS = (
    ("torch", "save", 1, "f"),
    ("torch.jit", "ScriptModule.save", 1, "f"),
    ("torch.jit", "RecursiveScriptModule.save", 1, "f"),
    ("numpy", "savetxt", 0, "fname"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("cv2", "imwrite", 0, "filename"),
    ("pyarrow.feather", "write_feather", 1, "dest"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
)
# Each of these reads a file in native code. Its first argument, of this name, names the file.
_READERS = (
    ("torch", "load", "f"),
    ("torch.jit", "load", "f"),
    ("safetensors.torch", "load_file", "filename"),
    ("safetensors.numpy", "load_file", "filename"),
    ("cv2", "imread", "filename"),
    ("pyarrow.feather", "read_table", "source"),
    ("pyarrow.parquet", "read_table", "source"),
)
_LARGEST_SHARED_MAP = 256 << 20  # A preexisting file of more bytes than this is mapped copy-on-write.
_PURPOSE = "to divert writes to older files"


class NativeWriters:
    """Wraps functions such as `torch.save` and `sqlite3.connect`, so that they write to scratch copies.

    They open files in native code, which our patch of `open` does not reach.
    """

    def __init__(self, diverter: Diverter) -> None:
        self._diverter = diverter
        self._files = diverter.files
        self._began = time.time()

    def install(self) -> None:
        """Arrange to wrap each library's functions as soon as the script imports that library."""
        for library, name, position, keyword in _SAVERS:
            _redirect(library, name, functools.partial(self._save, position, keyword))
        for library, name, keyword in _READERS:
            _redirect(library, name, functools.partial(self._read, keyword))
        _redirect("sqlite3", "connect", self._open_sqlite)
        _redirect("h5py", "File.__init__", self._open_hdf5)
        _redirect("soundfile", "SoundFile.__init__", self._open_sound)
        _redirect("lmdb", "open", self._open_lmdb)
        _redirect("numpy", "memmap.__new__", self._open_memmap)

    def _for_writing(self, file: Any, anew: bool) -> Any:
        """Return the path that a library should write: `file`, or a scratch copy that spares the user's file.

        A URL is returned as it is. `anew` says that the write discards the old contents.
        """
        is_a_url = isinstance(file, str) and "://" in file
        if is_a_url:
            return file
        return self._diverter.for_writing(file, anew)

    def _is_large_and_preexisting(self, file: Any, limit: int | None = None) -> bool:
        """Return True for one of the user's preexisting files that has more than `limit` bytes.

        The default limit is the size of the largest file that we copy for the script to write to.
        """
        path = real_path(file)
        if path is None or not os.path.isfile(path) or not self._files.plan.is_users(path):
            return False
        status = os.lstat(path)
        if status.st_size <= (limit or stand_ins.LARGEST_COPY):
            return False
        if self._files.needs_guarding(path):
            return self._files.is_preexisting(path)
        return status.st_mtime < self._began  # The journal does not list what is created in an overlay.

    def _stays_read_only(self, file: Any) -> bool:
        """Return True if a preexisting file must be opened read-only, being too large for a scratch copy.

        That is recorded, so that the user can be told if the script then fails.
        """
        if not self._is_large_and_preexisting(file):
            return False
        self._files.journal.add("refused", os.path.realpath(os.fsdecode(file)))
        return True

    def _save(
        self, position: int, keyword: str, save: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> Any:
        """Call a library's function that saves a file, with a scratch path if a user's file is at risk.

        The path is the argument at `position`, or else the one named `keyword`.
        """
        positional = list(arguments)
        target = None
        if len(positional) > position:
            target = self._for_writing(positional[position], anew=True)
            positional[position] = target
        elif keyword in keywords:
            target = self._for_writing(keywords[keyword], anew=True)
            keywords[keyword] = target
        result = save(*positional, **keywords)
        path = real_path(target)
        leaves_the_file_open = save.__name__ == "__init__"  # A writer's constructor only begins the file.
        if path and not leaves_the_file_open:
            self._files.note_finished(path)
        return result

    def _read(self, keyword: str, read: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call a library's function that reads a file, on its scratch copy if the script has written one.

        The path is the first argument, or else the one named `keyword`.
        """
        positional = list(arguments)
        if positional:
            positional[0] = self._diverter.for_reading(positional[0])
        elif keyword in keywords:
            keywords[keyword] = self._diverter.for_reading(keywords[keyword])
        return read(*positional, **keywords)

    def _open_sqlite(self, connect: Callable[..., Any], /, database: Any, *rest: Any, **keywords: Any) -> Any:
        """Run in place of `sqlite3.connect`, so that a preexisting database is not changed.

        A large one is opened read-only. For a small one, a scratch copy is opened, unless an overlay protects
        it.
        """
        path = _writable_database(os.fsdecode(database), is_a_uri=bool(keywords.get("uri")))
        if path and self._stays_read_only(path):
            keywords["uri"] = True
            database = f"{Path(path).as_uri()}?mode=ro"
        elif path and self._files.needs_guarding(path):
            target = self._diverter.for_writing(path)
            if target != path:
                database = target
        return connect(database, *rest, **keywords)

    def _open_hdf5(
        self,
        start: Callable[..., None],
        file: Any,
        /,
        name: Any,
        mode: Any = "r",
        *rest: Any,
        **keywords: Any,
    ) -> None:
        """Run in place of `h5py.File.__init__`, which is `start`, so that no preexisting file is changed.

        Writes go to a scratch copy where needed. A large preexisting file that would be opened for updates is
        opened read-only instead.
        """
        if mode in ("a", "r+") and self._stays_read_only(name):
            mode = "r"
        # The modes "x" and "w-" must fail on a file that exists, so such a file gets no stand-in.
        must_fail = mode in ("x", "w-") and real_path(name) is not None and os.path.exists(name)
        if mode in ("r", None) or must_fail:
            name = self._diverter.for_reading(name)
        else:
            name = self._for_writing(name, anew=mode == "w")
        start(file, name, mode, *rest, **keywords)

    def _open_sound(
        self,
        start: Callable[..., None],
        sound: Any,
        /,
        file: Any,
        mode: Any = "r",
        *rest: Any,
        **keywords: Any,
    ) -> None:
        """Run in place of `soundfile.SoundFile.__init__`, which is `start`, to spare preexisting files.

        Writes to such a file go to a scratch copy, and so do later reads.
        """
        if isinstance(mode, str) and ("w" in mode or "+" in mode):
            file = self._for_writing(file, anew="w" in mode)
        else:
            file = self._diverter.for_reading(file)
        start(sound, file, mode, *rest, **keywords)

    def _open_lmdb(self, open_: Callable[..., Any], /, path: Any, *rest: Any, **keywords: Any) -> Any:
        """Run in place of `lmdb.open`, so that a preexisting database is not changed.

        A large one is opened read-only. Unless an overlay or the interception of system calls protects it,
        locking is switched off, and writes go to a scratch copy of its data file.
        """
        if len(rest) > 1:  # Its options are then given by position, which hardly anyone does.
            return open_(path, *rest, **keywords)
        is_a_folder = keywords.get("subdir", True)
        name = os.fsdecode(path)
        data = os.path.join(name, "data.mdb") if is_a_folder else name
        if not keywords.get("readonly") and self._stays_read_only(data):
            keywords["readonly"] = True
        if not self._files.has_only_the_guard(os.path.realpath(data)):
            return open_(path, *rest, **keywords)

        keywords["lock"] = False  # Even a reader would write to the file of locks.
        if keywords.get("readonly"):
            data = self._diverter.for_reading(data)
        else:
            if is_a_folder and keywords.get("create", True) and not os.path.isdir(name):
                os.mkdir(name)
            data = self._diverter.for_writing(data)
        database = os.path.dirname(data) if is_a_folder else data
        return open_(database, *rest, **keywords)

    def _open_memmap(
        self, new: Callable[..., Any], kind: Any, /, filename: Any, *rest: Any, **keywords: Any
    ) -> Any:
        """Run in place of `numpy.memmap.__new__`, and map a large preexisting file copy-on-write.

        The script's writes then stay in memory, and the file need not be copied.
        """
        # The arguments after the file's name are turned into keywords, so that the mode is easy to find.
        keywords.update(zip(("dtype", "mode", "offset", "shape", "order"), rest, strict=False))
        updates_it = keywords.get("mode", "r+") in ("r+", "readwrite")
        if updates_it and self._is_large_and_preexisting(filename, _LARGEST_SHARED_MAP):
            keywords["mode"] = "c"
        return new(kind, filename, **keywords)


def _redirect(library: str, name: str, redirect: patches.Redirect) -> None:
    """Once the script imports a library, make calls of its function `name` go through `redirect`.

    `redirect` gets the original function, followed by the call's arguments. We do not import the library
    ourselves, since it may read environment variables that the script has yet to set.
    """

    def patch(module: ModuleType) -> None:
        """Wrap the function, method or class in the library's module, which has just been imported."""
        class_name, _, attribute = name.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        original = getattr(owner, attribute, None)
        if original is None:
            return  # A project's own module may have the library's name.
        if owner is module and not isinstance(original, type):
            patches.redirect_everywhere(module, name, redirect, _PURPOSE)
            return

        @functools.wraps(original, updated=())
        def redirected(*arguments: Any, **keywords: Any) -> Any:
            return redirect(original, *arguments, **keywords)

        patches.replace(owner, attribute, redirected, _PURPOSE)

    import_hooks.when_imported(library, patch)


def _writable_database(name: str, is_a_uri: bool) -> str | None:
    """Return the file that `sqlite3.connect` could write to, if there is one."""
    if is_a_uri and name.startswith("file:"):
        name, _, query = name.removeprefix("file:").partition("?")
        if "mode=ro" in query or "mode=memory" in query or "immutable" in query:
            return None
    if name in ("", ":memory:"):
        return None
    return real_path(name)
