"""A trial process's standard output and error: drained, kept for naming failures, and shown on request."""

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
_KEPT = 16_000
_FOR_A_TERMINAL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")  # These set colours and move the cursor.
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
    def __init__(self, pipe: io.BufferedReader, echo: Echo | None) -> None:
        self.tail = ""
        self._thread = threading.Thread(target=self._drain, args=(pipe, echo), daemon=True)
        self._thread.start()

    def _drain(self, pipe: io.BufferedReader, echo: Echo | None) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # On Linux, a terminal that everyone has closed raises an error where a pipe would end.
        with pipe, contextlib.suppress(OSError):
            while chunk := pipe.read1():
                text = _FOR_A_TERMINAL.sub("", decoder.decode(chunk))
                self.tail = (self.tail + text)[-_KEPT:]
                if echo:
                    echo(text)

    def last_lines(self, count: int = 8) -> str:
        self._thread.join(0.2)
        return "\n".join(self.tail.strip().splitlines()[-count:])

    def cause(self, said: str = "") -> Failure | None:
        """A worker that cannot send its batch prints why and carries on, so the loader just waits."""
        for code, sign in _SIGNS.items():
            if match := sign.search(f"{said}\n{self.tail}"):
                failure = Failure(code, match[0].strip().splitlines()[-1][:200])
                return replace(failure, attribute="batch") if code == "not-picklable" else failure
        return None
