"""Writes an answer as arguments for the script's own command line, as far as it has flags for it."""

from collections.abc import Sequence

from loadertune.answer.keywords import Answer
from loadertune.protocol.found import Flag
from loadertune.results import Settings


def arguments_for(answer: Answer, start: Settings, flags: Sequence[Flag]) -> tuple[str, ...]:
    """Returns the arguments that take a loader from `start` towards the answer.

    `flags` has the likeliest first, and each change uses the first flag that can say it.
    """
    arguments: list[str] = []
    for keyword, value in answer.changes_from(start).items():
        if value is None:
            continue  # A command line has no common way to say None.
        for flag in flags:
            words = flag.words_for(value)
            if flag.keyword == keyword and words:
                arguments += words
                break
    return tuple(arguments)
