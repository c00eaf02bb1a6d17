"""Reads what a trial process prints, so that its pipe never fills and its errors can explain a failure."""

import codecs
import contextlib
import io
import re
import threading
from collections.abc import Callable
from dataclasses import replace

from loadertune.results import Failure
from loadertune.results.trial import FailureCode

Echo = Callable[[str], None]
# This many characters from the end of the output are kept.
_KEPT_CHARACTERS = 16_000
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")  # These set colours and move the cursor.
# Each pattern finds the message that torch or Python prints for one kind of failure.
_SIGNS: dict[FailureCode, re.Pattern[str]] = {
    "shared-memory-limit": re.compile(
        r"(/torch_|shared memory).*No space left on device.*|.*insufficient shared memory.*|.*out of shared"
        r" memory.*"
    ),
    "worker-died": re.compile(r"Unexpected (segmentation fault|floating-point \w+) encountered in worker"),
    "error": re.compile(r"AF_UNIX path too long"),
    "descriptor-limit": re.compile(r".*(Too many open files|received 0 items of ancdata).*"),
    "not-picklable": re.compile(r"(?s:_feed.*)\n(.*(?:[Cc]an't|cannot) (?:pickle|get local).*)"),
}


class Output:
    """Reads a process's output in a background thread, and keeps the end of it in `tail`."""

    def __init__(self, pipe: io.BufferedReader, echo: Echo | None) -> None:
        self.tail = ""
        self._thread = threading.Thread(target=self._drain, args=(pipe, echo), daemon=True)
        self._thread.start()

    def _drain(self, pipe: io.BufferedReader, echo: Echo | None) -> None:
        """Reads the pipe until it ends. The text, without escape sequences, goes to `tail` and to `echo`."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # On Linux, a terminal that everyone has closed raises an error where a pipe would end.
        with pipe, contextlib.suppress(OSError):
            for chunk in iter(pipe.read1, b""):
                text = decoder.decode(chunk)
                text = _ESCAPE_SEQUENCE.sub("", text)
                self.tail = (self.tail + text)[-_KEPT_CHARACTERS:]
                if echo:
                    echo(text)

    def last_lines(self, count: int = 8) -> str:
        """Returns the last lines of the output, after a short wait for any that are still in the pipe."""
        self._thread.join(0.2)
        lines = self.tail.strip().splitlines()
        return "\n".join(lines[-count:])

    def cause(self, said: str = "") -> Failure | None:
        """Returns the failure that a known error message shows, or None if there is no such message.

        It searches the process's output, and `said`, the text of an error that it raised. Often the output is
        the only evidence: a worker that cannot send its batch prints why and carries on, so the DataLoader
        just waits.
        """
        text = f"{said}\n{self.tail}"
        for code, pattern in _SIGNS.items():
            match = pattern.search(text)
            if match is None:
                continue
            last_line = match[0].strip().splitlines()[-1]
            failure = Failure(code, last_line[:200])
            if code == "not-picklable":
                return replace(failure, attribute="batch")
            return failure
        return None
