"""Finds the training script among the arguments that `exec` passes on to Python."""

from collections.abc import Sequence
from dataclasses import dataclass

# These options of Python's are followed by a value.
_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")
# Each of these modules runs a script that is named among its own arguments.
_RANK_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
_OTHER_LAUNCHERS = ("pdb", "cProfile")


@dataclass(frozen=True)
class NamedScript:
    """The script or module that Python will run in the end, with its own arguments."""

    name: str
    is_module: bool
    arguments: tuple[str, ...]
    starts_ranks: bool = False  # This is True if a launcher such as torchrun will run it.


def script_among(python_arguments: Sequence[str]) -> NamedScript | None:
    """Return the script that `python` would run with these arguments, or None if they name none."""
    words = list(python_arguments)
    while words:
        word = words.pop(0)
        if word in ("-c", "-"):
            return None
        if word == "-m":
            return _script_of_a_module(words)
        if not word.startswith("-"):
            return NamedScript(word, is_module=False, arguments=tuple(words))
        if word in _OPTIONS_WITH_A_VALUE:
            words = words[1:]
    return None


def _script_of_a_module(words: list[str]) -> NamedScript | None:
    """Return the module that follows `python -m`. If that module is a launcher, return what it launches."""
    if not words:
        return None
    module, *arguments = words
    if module not in (*_RANK_LAUNCHERS, *_OTHER_LAUNCHERS):
        return NamedScript(module, is_module=True, arguments=tuple(arguments))

    previous = ""
    while arguments:
        word = arguments.pop(0)
        is_module = previous in ("-m", "--module")
        if is_module or word.endswith(".py"):
            return NamedScript(word, is_module, tuple(arguments), starts_ranks=module in _RANK_LAUNCHERS)
        previous = word
    return None
