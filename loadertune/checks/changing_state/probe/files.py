"""Finds a scratch file: one with a fixed name that the read of every sample writes anew.

Python announces the files that it opens, but native code and other programs do not. So while some samples
are read, every text that could be a path is noted. Reading them again then shows which of those files are
written for several samples.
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
_MOST_JOINED = 30
_CLOCK_TICK_SECONDS = 0.02  # A file's time of change does not move within one tick of the kernel's clock.
_ENDS_OF_READS = ("__getitem__", "__iter__", "__next__")
_SPECIAL_FOLDERS = ("/dev/null", "/dev/std", "/dev/tty", "/proc/", "/sys/")

T = TypeVar("T")
Stamp = tuple[int, int, int] | None


class FileWatcher:
    """It installs an audit hook, which cannot be removed, so it is only for a process that will end."""

    def __init__(self) -> None:
        self._places: dict[str, str] = {}  # For each text that was seen, the user's line that had it.
        self._literals: set[str] = set()  # The texts in the user's functions that ran.
        self._written: set[str] = set()
        self._appended: set[str] = set()
        self._rewrites: Counter[str] = Counter()
        self._takes_a_lock = False
        self._stops_noting_at = 0.0
        self._began = time.time()
        sys.addaudithook(self._note_event)

    @property
    def has_seen_a_write(self) -> bool:
        """True if Python has written a file, or if a file that was named has changed since we began."""
        for name in self._places:
            if _stamp_of(name) and os.stat(name).st_mtime >= self._began - _CLOCK_TICK_SECONDS:
                return True
        return bool(self._written)

    @contextlib.contextmanager
    def noting_names(self, held: Iterable[Any] = ()) -> Iterator[None]:
        """Wrap reads in this. `held` has the values of the attributes that the code uses."""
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
        """Passes on each read of other samples, and notes which files it wrote. Caches must be full."""
        if not self.has_seen_a_write:
            yield from reads
            return
        before = self._stamps_after_a_tick()
        for read in reads:
            written = set(self._written)
            after = self._stamps_after_a_tick()
            written.update(path for path, stamp in after.items() if before.get(path, stamp) != stamp)
            self._rewrites.update(written)
            before = after
            yield read

    def rewritten(self) -> dict[str, str]:
        """Returns the files that several of those reads wrote, each with the user's line that names it."""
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
        """A log may have been opened under another name, such as that of a script's scratch copy."""
        stamp = _stamp_of(path)
        return any(other == path or (stamp and _stamp_of(other) == stamp) for other in self._appended)

    def _stamps_after_a_tick(self) -> dict[str, Stamp]:
        stamps = {os.path.abspath(name): _stamp_of(name) for name in self._places}
        time.sleep(_CLOCK_TICK_SECONDS)
        self._written.clear()
        return stamps

    def _add_joined_names(self) -> None:
        """A path such as `f"{self.folder}/converted.wav"` may go straight to native code, unseen."""
        beginnings = [name for name in self._places if os.path.isdir(os.path.dirname(name) or name)]
        beginnings = [tempfile.gettempdir(), *beginnings[:_MOST_JOINED]]
        endings = sorted(text for text in self._literals if "." in text and " " not in text)
        for beginning, ending in itertools.product(beginnings, endings[:_MOST_JOINED]):
            self._note_name(beginning + ending, "")
            self._note_name(os.path.join(beginning, ending), "")

    def _note_name(self, value: Any, place: str) -> None:
        if not isinstance(value, str | os.PathLike) or len(self._places) >= _MOST_NAMES:
            return
        name = os.fsdecode(value)
        if 0 < len(name) <= _LONGEST_PATH and name.isprintable():
            self._places[name] = self._places.get(name) or place

    def _note_call(self, frame: FrameType, event: str, _: Any) -> None:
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
        code = frame.f_code
        literals = [constant for constant in code.co_consts if isinstance(constant, str)]
        self._literals.update(literals)
        for value in (*frame.f_locals.values(), *literals):
            self._note_name(value, place_of(code.co_filename, code.co_firstlineno))

    def _note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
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
        """`shutil.rmtree` gives bare names within an open folder, which would all look like the same file."""
        if folder_descriptor < 0:
            self._note_write(path, self._written)

    def _note_write(self, path: Any, written: set[str]) -> None:
        if isinstance(path, str | os.PathLike):
            place = _users_place(sys._getframe())
            if place:  # Without one, the write is loadertune's own.
                self._note_name(path, place)
                written.add(os.path.abspath(path))

    def _note_command(self, command: Any) -> None:
        place = _users_place(sys._getframe())
        arguments = command
        if isinstance(command, str | os.PathLike):
            arguments = [command]
        for argument in arguments:
            self._note_name(argument, place)
            for word in str(argument).split():
                self._note_name(word.strip("'\">"), place)


def _users_place(frame: FrameType | None) -> str:
    """Returns the innermost line of the user's that is running inside the present read."""
    while frame is not None and frame.f_globals.get("__package__") != "multiprocessing":
        if not is_library(frame.f_code.co_filename):
            return place_of(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return ""


def _stamp_of(path: str) -> Stamp:
    """Returns None unless the path is that of a file with something in it. A lock file is empty."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    if status.st_size == 0:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
