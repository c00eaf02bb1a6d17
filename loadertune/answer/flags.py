"""Writes an answer as arguments for the script's own command line, as far as it has flags for it."""

from collections.abc import Sequence

from loadertune.answer.keywords import Answer
from loadertune.protocol.found import Flag
from loadertune.results import Settings


def arguments_for(answer: Answer, start: Settings, flags: Sequence[Flag]) -> tuple[str, ...]:
    """Returns the script's arguments that change a loader with the settings `start` towards the answer.

    `flags` is sorted with the likeliest first. Each changed keyword uses the first flag that can express it,
    and is left out if none can.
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
