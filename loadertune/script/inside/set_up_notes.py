"""Watches a script's set-up from its first line on, before it has imported torch."""

import atexit
from argparse import ArgumentParser
from typing import Any

from loadertune.script.files.cache_watcher import CacheWatcher
from loadertune.script.inside.host import ScriptHost
from loadertune.script.inside.spawning import TopLevel
from loadertune.trial import patches


class SetUpNotes:
    """Records the script's argument parsers, the caches that it writes, and its work outside a main guard."""

    def __init__(self, host: ScriptHost) -> None:
        self.top_level = TopLevel(host.folder)
        self.caches = CacheWatcher()
        self.parsers: list[ArgumentParser] = []
        self._host = host

    def install(self) -> None:
        """Start to record the script's exit handlers, its argparse parsers, and the files that it writes.

        They later show whether workers can be spawned, which flags set DataLoader keywords, and which files
        are caches that another run may reuse.
        """
        patches.call_before(
            atexit, "register", self.top_level.registering, "to see the script's exit handlers"
        )
        patches.call_before(
            ArgumentParser, "parse_known_args", self._note_parser, "to find the script's flags"
        )
        self.caches.install()
        self._host.listeners += [self.top_level, self.caches]

    def _note_parser(self, parser: ArgumentParser, /, *_: Any, **__: Any) -> None:
        """Remember a parser that the script is using. The arguments are those of `parse_known_args`."""
        self.parsers.append(parser)
