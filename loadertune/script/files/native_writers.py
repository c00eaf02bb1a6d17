"""Diverts the common libraries that open their files in native code, where Python's patches do not reach.

Some of them open even a dataset for writing by default. An overlay or a stand-in would then copy all of it,
so a large older file is opened read-only instead.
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

# Each of these writes a whole file. The place and the name are those of the argument that names the file.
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
_LARGEST_SHARED_MAP = 256 << 20
_PURPOSE = "to divert writes to older files"


class NativeWriters:
    def __init__(self, diverter: Diverter) -> None:
        self._diverter = diverter
        self._files = diverter.files
        self._began = time.time()

    def install(self) -> None:
        for library, name, place, keyword in _SAVERS:
            _redirect(library, name, functools.partial(self._save, place, keyword))
        for library, name, keyword in _READERS:
            _redirect(library, name, functools.partial(self._read, keyword))
        _redirect("sqlite3", "connect", self._open_sqlite)
        _redirect("h5py", "File.__init__", self._open_hdf5)
        _redirect("soundfile", "SoundFile.__init__", self._open_sound)
        _redirect("lmdb", "open", self._open_lmdb)
        _redirect("numpy", "memmap.__new__", self._map)

    def _for_writing(self, file: Any, anew: bool) -> Any:
        is_a_url = isinstance(file, str) and "://" in file
        return file if is_a_url else self._diverter.for_writing(file, anew)

    def _is_large_and_older(self, file: Any, limit: int | None = None) -> bool:
        path = real_path(file)
        if path is None or not os.path.isfile(path) or not self._files.plan.is_users(path):
            return False
        status = os.lstat(path)
        if status.st_size <= (limit or stand_ins.LARGEST_COPY):
            return False
        if self._files.needs_guarding(path):
            return self._files.is_older(path)
        return status.st_mtime < self._began

    def _stays_read_only(self, file: Any) -> bool:
        if not self._is_large_and_older(file):
            return False
        self._files.journal.add("refused", os.path.realpath(os.fsdecode(file)))
        return True

    def _save(
        self, place: int, keyword: str, save: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> Any:
        positional = list(arguments)
        target = None
        if len(positional) > place:
            target = positional[place] = self._for_writing(positional[place], anew=True)
        elif keyword in keywords:
            target = keywords[keyword] = self._for_writing(keywords[keyword], anew=True)
        result = save(*positional, **keywords)
        path = real_path(target)
        leaves_the_file_open = save.__name__ == "__init__"  # A writer's constructor only begins the file.
        if path and not leaves_the_file_open:
            self._files.note_finished(path)
        return result

    def _read(self, keyword: str, read: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        positional = list(arguments)
        if positional:
            positional[0] = self._diverter.for_reading(positional[0])
        elif keyword in keywords:
            keywords[keyword] = self._diverter.for_reading(keywords[keyword])
        return read(*positional, **keywords)

    def _open_sqlite(self, connect: Callable[..., Any], /, database: Any, *rest: Any, **keywords: Any) -> Any:
        path = _writable_database(os.fsdecode(database), is_a_uri=bool(keywords.get("uri")))
        if path and self._stays_read_only(path):
            keywords["uri"] = True
            database = f"{Path(path).as_uri()}?mode=ro"
        elif path and self._files.needs_guarding(path):
            target = self._diverter.for_writing(path)
            database = database if target == path else target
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
        if isinstance(mode, str) and ("w" in mode or "+" in mode):
            file = self._for_writing(file, anew="w" in mode)
        else:
            file = self._diverter.for_reading(file)
        start(sound, file, mode, *rest, **keywords)

    def _open_lmdb(self, open_: Callable[..., Any], /, path: Any, *rest: Any, **keywords: Any) -> Any:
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
        return open_(os.path.dirname(data) if is_a_folder else data, *rest, **keywords)

    def _map(self, new: Callable[..., Any], kind: Any, /, filename: Any, *rest: Any, **keywords: Any) -> Any:
        """Keeps the writes to a large array in memory. Its type and its mode may follow its name."""
        keywords.update(zip(("dtype", "mode", "offset", "shape", "order"), rest, strict=False))
        updates_it = keywords.get("mode", "r+") in ("r+", "readwrite")
        if updates_it and self._is_large_and_older(filename, _LARGEST_SHARED_MAP):
            keywords["mode"] = "c"
        return new(kind, filename, **keywords)


def _redirect(library: str, name: str, redirect: patches.Redirect) -> None:
    """Waits for the script's own import, since a library may read variables that the script sets."""

    def patch(module: ModuleType) -> None:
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
    """Returns the file that `sqlite3.connect` could write to, if there is one."""
    if is_a_uri and name.startswith("file:"):
        name, _, query = name.removeprefix("file:").partition("?")
        if "mode=ro" in query or "mode=memory" in query or "immutable" in query:
            return None
    if name in ("", ":memory:"):
        return None
    return real_path(name)
