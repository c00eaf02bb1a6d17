"""Formats errors for the user, without the frames of loadertune, importlib and torch's loader."""

import re
import traceback

from loadertune.errors import LoadertuneError, Unsupported
from loadertune.protocol.messages import UserError

_NOT_THE_USERS_FILE = re.compile(
    r'File "(<frozen |<TARGET>|.*[/\\]('
    r"loadertune[/\\](trial|frameworks|script|answer)[/\\]|importlib|"
    r"runpy\.py|multiprocessing|torch[/\\](utils[/\\]data|_utils\.py)))"
)
_TRACEBACK_HEADING = "Traceback (most recent call last):"
# Torch raises a worker's error again in the main process, with the worker's traceback after this line.
_FROM_A_WORKER = f"Original {_TRACEBACK_HEADING}"


class Exited(LoadertuneError):
    """The user's code called exit()."""


def users_traceback(error: BaseException) -> str:
    """Returns an error's traceback with only the user's frames. For a worker's error, it is the worker's."""
    text = "".join(traceback.format_exception(error))
    if _FROM_A_WORKER in text:
        _, _, workers_part = text.rpartition(_FROM_A_WORKER)
        text = _TRACEBACK_HEADING + workers_part

    lines = []
    is_in_a_hidden_frame = False
    for line in text.splitlines():
        # A frame is a line that names its file, followed by lines of source code that are indented further.
        is_source_code = line.startswith("    ")
        if not is_source_code:
            is_in_a_hidden_frame = line.startswith("  File") and bool(_NOT_THE_USERS_FILE.search(line))
        if not is_in_a_hidden_frame:
            lines.append(line)

    has_frames = any(line.startswith("  File") for line in lines)
    if not has_frames:
        lines = [line for line in lines if not line.startswith("Traceback")]
    return "\n".join(lines).strip()


def place_of(error: BaseException) -> str:
    """Returns an error's kind and the user's lines that led to it, but not its message, which may vary.

    Two runs of a script that fail in the same way then give equal text.
    """
    lines = [line for line in users_traceback(error).splitlines() if line.startswith("  File")]
    return "\n".join([type(error).__name__, *lines])


def user_error(error: Exception) -> UserError:
    """Returns the answer that reports an error from building the user's dataset to the supervisor."""
    if isinstance(error, LoadertuneError):
        return UserError(
            str(error), see_output=isinstance(error, Exited), is_unsupported=isinstance(error, Unsupported)
        )
    return UserError(f"Building failed:\n{users_traceback(error)}")


def headline(error: BaseException) -> str:
    """Returns an error as one line, such as `KeyError: 3`, even if its message holds a worker's traceback."""
    text = str(error)
    kind = type(error).__name__
    if _FROM_A_WORKER in text:
        _, _, last_traceback = text.rpartition(_TRACEBACK_HEADING)
        for line in last_traceback.splitlines():
            if line and not line.startswith(" "):
                return line  # The frames are indented, and the error's own line is not.
        return kind
    first_line, _, _ = text.strip().partition("\n")
    return f"{kind}: {first_line}".removesuffix(": ")
