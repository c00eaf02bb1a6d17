import contextlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from loadertune.remedies.caching.printed_changes import warn_library_changed
from loadertune.remedies.caching.printed_versions import settled_version_of, version_of

# A cached value goes stale when a file that it came from changes. So the code
# below records which files are used while the value is computed.

# Python reports `open` with an audit event. These functions also take a path
# first, but have no such event, so they are patched.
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
# These are detected only through a name above that is private to their
# library, so each is tested once.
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
        # A key is a path, and whether it is a folder that was listed.
        self.versions = versions
        self.opaque_event = ""  # This names a call that may hide reads.
        self.notes = 0  # This counts the calls of `add`.

    def add(self, path: Any, is_listed: bool, waits: bool) -> None:
        """Records a file's present version, if this is its first use."""
        self.notes += 1
        key = os.fspath(path), is_listed
        if key not in self.versions:
            self.versions[key] = settled_version_of(*key, waits)

    def are_unchanged(self) -> bool:
        """Returns True if every file is known to be as it was when used."""
        for key, version in list(self.versions.items()):
            if version is None or version != version_of(*key):
                return False
        return not self.opaque_event


def owner_and_name_of(dotted_name: str) -> tuple[Any, str]:
    """Splits a function's dotted name into its module or class, and a name.

    It raises KeyError if the package has not been imported.
    """
    package, *steps, name = dotted_name.split(".")
    owner = sys.modules[package]
    for step in steps:
        owner = getattr(owner, step)
    return owner, name


class FileWatcher:
    """Records which files are used inside a `watching` block.

    Its patches are in place only while some thread is inside such a block.
    """

    def __init__(self) -> None:
        # Each thread has a record for each of its calls that is under way.
        self.records: dict[int, list[FilesRead]] = {}
        self.patches: list[tuple[Any, str, Any, Any]] = []
        self.lock = threading.Lock()
        self.has_hook = False
        self.is_detected: dict[str, bool] = {}  # See PUBLIC_READERS.
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._reset_after_fork)

    def _reset_after_fork(self) -> None:
        """Stops all watching in a process that has just been forked."""
        self.records.clear()
        self._unpatch()
        self.lock = threading.Lock()  # Another thread may have held it.

    @contextlib.contextmanager
    def watching(self) -> Iterator[FilesRead]:
        """Yields a record that collects the files used inside the block."""
        files = FilesRead({})
        thread = threading.get_ident()
        with self.lock:
            if not self.records:
                self._patch()
                self._try_public_readers()
            self.records.setdefault(thread, []).append(files)
            for reader, is_detected in self.is_detected.items():
                if not is_detected:
                    files.opaque_event = reader
        try:
            yield files
        finally:
            with self.lock:
                own = self.records.get(thread, [])
                if files in own:  # A fork empties the records.
                    own.remove(files)
                if not own:
                    self.records.pop(thread, None)
                if not self.records:
                    self._unpatch()

    def _patch(self) -> None:
        """Starts to intercept audit events and calls of PATH_FUNCTIONS."""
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
        """Restores the originals, except where other code patched since."""
        while self.patches:
            owner, name, original, patch = self.patches.pop()
            if getattr(owner, name, None) is patch:
                setattr(owner, name, original)

    def _try_public_readers(self) -> None:
        """Tests once that each imported library's reads are detected."""
        for dotted_name in PUBLIC_READERS:
            if dotted_name in self.is_detected:
                continue
            try:
                owner, name = owner_and_name_of(dotted_name)
                reader = getattr(owner, name)
            except (KeyError, AttributeError):
                continue  # Nothing can be calling it yet.
            self.is_detected[dotted_name] = self._detects(reader)
            if not self.is_detected[dotted_name]:
                warn_library_changed(dotted_name)

    def _detects(self, reader: Any) -> bool:
        """Returns True if this watcher sees the reader try a missing file."""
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
        """Wraps a function, so that the path it is given is recorded."""

        def noting_path(*arguments: Any, **keywords: Any) -> Any:
            # A path that is not the first argument may be any keyword.
            for path in arguments[:1] or keywords.values():
                self.note(path)
            return function(*arguments, **keywords)

        return noting_path

    def _on_event(self, event: str, arguments: Any) -> None:
        """Records the file or folder that a Python audit event names."""
        if not self.records:
            return
        if event == "open":
            path, _, flags = arguments
            if not flags & os.O_WRONLY:
                self.note(path)
        elif event in ("os.listdir", "os.scandir"):
            self.note(arguments[0] or ".", is_listed=True)
        elif event in OPAQUE_EVENTS:
            for files in self._current_records():
                files.opaque_event = event

    def note(self, path: Any, is_listed: bool = False) -> None:
        """Records that the watched calls use this file, if it is a path."""
        if isinstance(path, str | bytes | os.PathLike):
            # Another thread may serve another loader, so it is not held up.
            waits = threading.get_ident() in self.records
            for files in self._current_records():
                files.add(path, is_listed, waits)

    def _current_records(self) -> list[FilesRead]:
        """Returns the records to which this thread's reads belong.

        A thread with no record of its own may be working for any other thread.
        """
        own = self.records.get(threading.get_ident())
        if own is not None:
            return list(own)
        if threading.current_thread().name == "QueueFeederThread":
            return []  # This one only sends a worker's earlier batches.
        return list(itertools.chain(*self.records.values()))


FILE_WATCHER = FileWatcher()
