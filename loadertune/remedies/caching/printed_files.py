import contextlib
import functools
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from loadertune.remedies.caching.printed_changes import warn_of_a_change_to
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
# These are heard of only through a name above that is private to their
# library, so each is tried once.
PUBLIC_READERS = ["h5py.File", "torchvision.io.read_file"]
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

    def add(self, path: Any, is_listed: bool, waits: bool) -> None:
        self.notes += 1
        key = os.fspath(path), is_listed
        if key not in self.versions:
            self.versions[key] = settled_version_of(*key, waits)

    def are_unchanged(self) -> bool:
        for key, version in list(self.versions.items()):
            if version is None or version != version_of(*key):
                return False
        return not self.opaque_event


def owner_and_name_of(dotted_name: str) -> tuple[Any, str]:
    """Raises KeyError if the package has not been imported."""
    package, *steps, name = dotted_name.split(".")
    return functools.reduce(getattr, steps, sys.modules[package]), name


class FileWatcher:
    """Notes which files are used. It patches functions only meanwhile."""

    def __init__(self) -> None:
        # Each thread has a record for each of its calls that is under way.
        self.records: dict[int, list[FilesRead]] = {}
        self.patches: list[tuple[Any, str, Any, Any]] = []
        self.lock = threading.Lock()
        self.has_hook = False
        self.is_heard: dict[str, bool] = {}  # The keys are public readers.
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        """A process that is forked during a call watches nothing."""
        self.records.clear()
        self._unpatch()
        self.lock = threading.Lock()  # Another thread may have held it.

    @contextlib.contextmanager
    def watching(self) -> Iterator[FilesRead]:
        files = FilesRead({})
        thread = threading.get_ident()
        with self.lock:
            if not self.records:
                self._patch()
                self._try_public_readers()
            self.records.setdefault(thread, []).append(files)
            for reader, is_heard in self.is_heard.items():
                if not is_heard:
                    files.opaque_event = reader
        try:
            yield files
        finally:
            with self.lock:
                own = self.records.get(thread, [])
                if files in own:  # After a fork it is not.
                    own.remove(files)
                if not own:
                    self.records.pop(thread, None)
                if not self.records:
                    self._unpatch()

    def _patch(self) -> None:
        if not self.has_hook:
            sys.addaudithook(self._on_event)
            self.has_hook = True
        for dotted_name in PATH_FUNCTIONS:
            with contextlib.suppress(KeyError, AttributeError):
                owner, name = owner_and_name_of(dotted_name)
                original = getattr(owner, name)
                patch = self._noting_its_path(original)
                setattr(owner, name, patch)
                self.patches.append((owner, name, original, patch))

    def _unpatch(self) -> None:
        while self.patches:
            owner, name, original, patch = self.patches.pop()
            if getattr(owner, name, None) is patch:
                setattr(owner, name, original)

    def _try_public_readers(self) -> None:
        for dotted_name in PUBLIC_READERS:
            if dotted_name in self.is_heard:
                continue
            try:
                reader = getattr(*owner_and_name_of(dotted_name))
            except (KeyError, AttributeError):
                continue  # Nothing can be calling it yet.
            self.is_heard[dotted_name] = self._hears(reader)
            if not self.is_heard[dotted_name]:
                warn_of_a_change_to(dotted_name)

    def _hears(self, reader: Any) -> bool:
        """Returns False if it looks for a missing file, and is not heard."""
        path = os.path.join(os.devnull, "no-such-file")
        files = FilesRead({})
        self.records[threading.get_ident()] = [files]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                reader(path)
        except Exception as error:
            has_looked = isinstance(error, OSError) or path in str(error)
            if not has_looked:
                return True  # It cannot read any file.
        finally:
            self.records.clear()
        return any(os.fsdecode(noted) == path for noted, _ in files.versions)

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
            # Another thread may serve another loader, so it is not held up.
            waits = threading.get_ident() in self.records
            for files in self._listeners():
                files.add(path, is_listed, waits)

    def _listeners(self) -> list[FilesRead]:
        """A thread with no record of its own may be helping any other."""
        own = self.records.get(threading.get_ident())
        if own is not None:
            return list(own)
        if threading.current_thread().name == "QueueFeederThread":
            return []  # This one only sends a worker's earlier batches.
        return list(itertools.chain(*self.records.values()))


FILE_WATCHER = FileWatcher()
