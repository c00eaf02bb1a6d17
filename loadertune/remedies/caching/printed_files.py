import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from loadertune.remedies.caching.printed_versions import settled_version_of, version_of

# These take a path first, and raise no audit event, as `open` does.
PATH_FUNCTIONS = [
    "os.stat",
    "os.lstat",
    "os.access",
    "os.path.exists",
    "os.path.isfile",
    "pathlib.Path.stat",
    "cv2.imread",
    "h5py.h5f.open",
    "torch.from_file",
    "torch.ops.image.read_file",
]
# After one of these audit events, nobody can tell what was read.
OPAQUE_EVENTS = {
    "os.system",
    "socket.connect",
    "sqlite3.connect",
    "subprocess.Popen",
}


class FilesRead:
    """The files that one call used, each with the version that it had."""

    def __init__(self, versions: dict[tuple[Any, bool], Any]) -> None:
        self.versions = versions
        self.opaque_event = ""
        self.notes = 0

    def add(self, path: Any, is_listed: bool) -> None:
        self.notes += 1
        key = os.fspath(path), is_listed
        if key not in self.versions:
            self.versions[key] = settled_version_of(*key)

    def are_unchanged(self) -> bool:
        for key, version in list(self.versions.items()):
            if version is None or version != version_of(*key):
                return False
        return not self.opaque_event


class FileWatcher:
    """Notes which files are used. It patches functions only meanwhile."""

    def __init__(self) -> None:
        # Each thread has a record for each of its calls that is under way.
        self.records: dict[int, list[FilesRead]] = {}
        self.originals: list[tuple[Any, str, Any]] = []
        self.lock = threading.Lock()
        self.has_hook = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[FilesRead]:
        files = FilesRead({})
        thread = threading.get_ident()
        with self.lock:
            if not self.records:
                self._patch()
            self.records.setdefault(thread, []).append(files)
        try:
            yield files
        finally:
            with self.lock:
                self.records[thread].pop()
                if not self.records[thread]:
                    del self.records[thread]
                while self.originals and not self.records:
                    setattr(*self.originals.pop())

    def _patch(self) -> None:
        if not self.has_hook:
            sys.addaudithook(self._on_event)
            self.has_hook = True
        for dotted_name in PATH_FUNCTIONS:
            package, *steps, name = dotted_name.split(".")
            with contextlib.suppress(KeyError, AttributeError):
                owner = functools.reduce(getattr, steps, sys.modules[package])
                original = getattr(owner, name)
                setattr(owner, name, self._noting_its_path(original))
                self.originals.append((owner, name, original))

    def _noting_its_path(self, function: Any) -> Any:
        def noting_path(*arguments: Any, **keywords: Any) -> Any:
            # A path that is not the first argument may be any keyword.
            for path in arguments[:1] or keywords.values():
                self.note(path)
            return function(*arguments, **keywords)

        return noting_path

    def _on_event(self, event: str, arguments: Any) -> None:
        if not self.records:
            return
        if event == "open":
            path, _, flags = arguments
            if not flags & os.O_WRONLY:
                self.note(path)
        elif event in ("os.listdir", "os.scandir"):
            self.note(arguments[0] or ".", is_listed=True)
        elif event in OPAQUE_EVENTS:
            for files in self._listeners():
                files.opaque_event = event

    def note(self, path: Any, is_listed: bool = False) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            for files in self._listeners():
                files.add(path, is_listed)

    def _listeners(self) -> list[FilesRead]:
        """A thread with no record of its own may be helping any other."""
        own = self.records.get(threading.get_ident())
        if own is not None:
            return list(own)
        if threading.current_thread().name == "QueueFeederThread":
            return []  # This one only sends a worker's earlier batches.
        return list(itertools.chain(*self.records.values()))


FILE_WATCHER = FileWatcher()
