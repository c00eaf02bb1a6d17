"""The user's part of a traceback."""

import re
import traceback

from loadertune.errors import LoadertuneError, Unsupported
from loadertune.protocol.messages import UserError

_NOT_THEIRS = re.compile(
    r'File "(<frozen |<TARGET>|.*[/\\]('
    r"loadertune[/\\](trial|frameworks|script|answer)[/\\]|importlib|"
    r"runpy\.py|multiprocessing|torch[/\\](utils[/\\]data|_utils\.py)))"
)
_FROM_A_WORKER = "Original Traceback (most recent call last):"


class Exited(LoadertuneError):
    """The user's code called exit()."""


def users_traceback(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    if _FROM_A_WORKER in text:
        text = "Traceback (most recent call last):" + text.rpartition(_FROM_A_WORKER)[2]
    lines, skipping = [], False
    for line in text.splitlines():
        if not line.startswith("    "):
            skipping = line.startswith("  File") and bool(_NOT_THEIRS.search(line))
        if not skipping:
            lines.append(line)
    if not any(line.startswith("  File") for line in lines):
        lines = [line for line in lines if not line.startswith("Traceback")]
    return "\n".join(lines).strip()


def place_of(error: BaseException) -> str:
    """Returns an error's kind and the user's lines that led to it, but not its message, which may vary."""
    lines = [line for line in users_traceback(error).splitlines() if line.startswith("  File")]
    return "\n".join([type(error).__name__, *lines])


def user_error(error: Exception) -> UserError:
    if isinstance(error, LoadertuneError):
        return UserError(str(error), isinstance(error, Exited), isinstance(error, Unsupported))
    return UserError(f"Building failed:\n{users_traceback(error)}")


def headline(error: BaseException) -> str:
    """`KeyError: 3`, even where torch has wrapped a worker's whole traceback in the message."""
    text = str(error)
    if _FROM_A_WORKER in text:
        lines = text.rpartition("Traceback (most recent call last):")[2].splitlines()
        return next((line for line in lines if line and not line.startswith(" ")), type(error).__name__)
    return f"{type(error).__name__}: {text.strip().partition(chr(10))[0]}".removesuffix(": ")
