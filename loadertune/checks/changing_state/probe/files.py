"""Finds a scratch file, which is a file with a fixed name that the read of every sample writes anew.

An audit hook reports the files that Python opens, but not those that native code or other programs open. So
while some samples are read, every string that could be a path is noted. Reading the samples again then shows
which of those files are written for several samples.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

from loadertune.analysis.source import is_library, place_of

_LONGEST_PATH = 1000
_NOTING_SECONDS = 0.3  # Noting names slows Python down, so it ends with the first sample after this long.
_MOST_NAMES = 2000
_MOST_JOINED = 30  # At most this many folders are combined with this many file names.
_CLOCK_TICK_SECONDS = 0.02  # A file's time of change does not move within one tick of the kernel's clock.
_ENDS_OF_READS = ("__getitem__", "__iter__", "__next__")
_SPECIAL_FOLDERS = ("/dev/null", "/dev/std", "/dev/tty", "/proc/", "/sys/")

T = TypeVar("T")
Stamp = tuple[int, int, int] | None  # A file's inode, modification time and size.


class FileWatcher:
    """Finds the files that are rewritten for each sample. Use `noting_names`, `watching`, then `rewritten`.

    It installs an audit hook, which cannot be removed, so use it only in a process that is about to end.
    """

    def __init__(self) -> None:
        # This maps each string that may be a path to the line of the user's code at which it was seen.
        self._places: dict[str, str] = {}
        self._literals: set[str] = set()  # These are the string constants of the user's functions that ran.
        self._written: set[str] = set()
        self._appended: set[str] = set()
        self._rewrites: Counter[str] = Counter()
        self._takes_a_lock = False
        self._stops_noting_at = 0.0
        self._began = time.time()
        sys.addaudithook(self._note_event)

    @property
    def has_seen_a_write(self) -> bool:
        """True if the dataset seems to have written a file since this watcher was made.

        Either Python reported a write, or a path that was seen in the user's code has a new modification
        time.
        """
        for name in self._places:
            if _stamp_of(name) and os.stat(name).st_mtime >= self._began - _CLOCK_TICK_SECONDS:
                return True
        return bool(self._written)

    @contextlib.contextmanager
    def noting_names(self, held: Iterable[Any] = ()) -> Iterator[None]:
        """Records every string in the user's code that could be a path, while the `with` block reads samples.

        Native code writes files without Python reporting it, so these paths are checked for changes later.
        `held` has the values of the dataset's attributes that loading uses, which may be paths too.
        """
        for value in held:
            self._note_name(value, "")
        self._stops_noting_at = time.monotonic() + _NOTING_SECONDS
        sys.setprofile(self._note_call)
        try:
            yield
        finally:
            sys.setprofile(None)
        self._add_joined_names()

    def watching(self, reads: Iterable[T]) -> Iterator[T]:
        """Yields each item of `reads`, and counts for each file how many of those reads wrote it.

        The samples must have been read before, so that filling a cache is not counted as a write.
        """
        if not self.has_seen_a_write:
            yield from reads
            return
        before = self._stamps_after_a_tick()
        for read in reads:
            written = set(self._written)
            after = self._stamps_after_a_tick()
            for path, stamp in after.items():
                if before.get(path, stamp) != stamp:
                    written.add(path)
            self._rewrites.update(written)
            before = after
            yield read

    def rewritten(self) -> dict[str, str]:
        """Returns the files that were written for several samples, each with the user's line that names it.

        Code that takes a file lock is assumed to coordinate its writes, so nothing is returned for it.
        """
        if self._takes_a_lock:
            return {}
        places: dict[str, str] = {}
        for name, place in self._places.items():
            path = os.path.abspath(name)
            is_data = not self._is_appended_to(path) and not path.startswith(_SPECIAL_FOLDERS)
            if is_data and self._rewrites[path] > 1 and not os.path.isdir(path):
                places[path] = places.get(path) or place
        return places

    def _is_appended_to(self, path: str) -> bool:
        """Returns True if this file was opened for appending, as a log is.

        The file may have been opened under another name, such as that of a script's scratch copy. So inodes,
        modification times and sizes are compared as well as paths.
        """
        stamp = _stamp_of(path)
        for appended in self._appended:
            if appended == path:
                return True
            if stamp and _stamp_of(appended) == stamp:
                return True
        return False

    def _stamps_after_a_tick(self) -> dict[str, Stamp]:
        """Returns the inode, modification time and size of each path that was seen in the user's code.

        It also forgets the writes that Python has reported so far, and sleeps for one tick of the kernel's
        clock, so that the next write gives a file a new modification time.
        """
        stamps = {os.path.abspath(name): _stamp_of(name) for name in self._places}
        time.sleep(_CLOCK_TICK_SECONDS)
        self._written.clear()
        return stamps

    def _add_joined_names(self) -> None:
        """Adds paths to watch, by joining each folder that was seen with string literals of the user's code.

        A path such as `f"{self.folder}/converted.wav"` may go straight to native code, and never be seen
        whole.
        """
        beginnings = [name for name in self._places if os.path.isdir(os.path.dirname(name) or name)]
        beginnings = [tempfile.gettempdir(), *beginnings[:_MOST_JOINED]]
        endings = sorted(text for text in self._literals if "." in text and " " not in text)
        for beginning, ending in itertools.product(beginnings, endings[:_MOST_JOINED]):
            self._note_name(beginning + ending, "")
            self._note_name(os.path.join(beginning, ending), "")

    def _note_name(self, value: Any, place: str) -> None:
        """Records `value` as a file to watch, if it could be a path. `place` is the user's line, or ""."""
        if not isinstance(value, str | os.PathLike) or len(self._places) >= _MOST_NAMES:
            return
        name = os.fsdecode(value)
        if 0 < len(name) <= _LONGEST_PATH and name.isprintable():
            self._places[name] = self._places.get(name) or place

    def _note_call(self, frame: FrameType, event: str, _: Any) -> None:
        """Records as possible paths the strings that the user's functions hold or pass to libraries.

        This is the callback for `sys.setprofile`. It turns itself off when a read ends after the time limit.
        """
        code = frame.f_code
        if not is_library(code.co_filename):
            if event == "return":
                self._note_users_function(frame)
                if time.monotonic() > self._stops_noting_at and code.co_name in _ENDS_OF_READS:
                    sys.setprofile(None)
        elif event == "call" and frame.f_back and not is_library(frame.f_back.f_code.co_filename):
            for argument in list(frame.f_locals.values()):
                self._note_name(argument, _users_place(frame))

    def _note_users_function(self, frame: FrameType) -> None:
        """Records as possible paths the locals and string literals of a user's function that is returning."""
        code = frame.f_code
        literals = [constant for constant in code.co_consts if isinstance(constant, str)]
        self._literals.update(literals)
        for value in (*frame.f_locals.values(), *literals):
            self._note_name(value, place_of(code.co_filename, code.co_firstlineno))

    def _note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Records file writes, renames, removals, commands and locks. This is the `sys.addaudithook` hook."""
        if event == "open":
            path, _, flags = arguments
            if flags & os.O_APPEND:
                self._note_write(path, self._appended)
            elif flags & (os.O_WRONLY | os.O_RDWR) and flags & os.O_TRUNC:
                self._note_write(path, self._written)
        elif event == "os.rename":
            _, destination, _, folder_descriptor = arguments
            self._note_replacement(destination, folder_descriptor)
        elif event == "os.remove":
            self._note_replacement(*arguments)
        elif event == "subprocess.Popen":
            self._note_command(arguments[1])
        elif event == "os.system":
            self._note_command([os.fsdecode(arguments[0])])
        elif event in ("fcntl.flock", "fcntl.lockf", "msvcrt.locking"):
            self._takes_a_lock = True

    def _note_replacement(self, path: Any, folder_descriptor: int) -> None:
        """Counts a file that is removed, or replaced by a rename, as written.

        A name that is relative to an open folder is ignored. `shutil.rmtree` gives such names, and those of
        different folders would look like the same file.
        """
        if folder_descriptor < 0:
            self._note_write(path, self._written)

    def _note_write(self, path: Any, written: set[str]) -> None:
        """Adds `path` to the set `written`, if the user's code is what writes the file."""
        if isinstance(path, str | os.PathLike):
            place = _users_place(sys._getframe())
            if place:  # If no line of the user's is running, the write is loadertune's own.
                self._note_name(path, place)
                written.add(os.path.abspath(path))

    def _note_command(self, command: Any) -> None:
        """Records each word of a subprocess's command as a path, since any may be a file that it writes."""
        place = _users_place(sys._getframe())
        arguments = command
        if isinstance(command, str | os.PathLike):
            arguments = [command]
        for argument in arguments:
            self._note_name(argument, place)
            for word in str(argument).split():
                self._note_name(word.strip("'\">"), place)


def _users_place(frame: FrameType | None) -> str:
    """Returns the file and line of the innermost frame of the user's code on this stack, or "".

    The search stops at multiprocessing's frames, since those further out were inherited by a fork.
    """
    while frame is not None and frame.f_globals.get("__package__") != "multiprocessing":
        if not is_library(frame.f_code.co_filename):
            return place_of(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return ""


def _stamp_of(path: str) -> Stamp:
    """Returns a file's inode, modification time and size, which together show whether it was written.

    Returns None if there is no such file, or if the file is empty, as a lock file is.
    """
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    if status.st_size == 0:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
