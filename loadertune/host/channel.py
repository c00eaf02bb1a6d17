"""A host's end of its pipes."""

import threading
import time
from pathlib import Path
from typing import IO

from loadertune.model.messages import Beat, receive, send

_BEAT_INTERVAL = 0.25


class Channel:
    def __init__(self, requests: IO[bytes], replies: IO[bytes], folder: Path) -> None:
        self.folder = folder  # this host's own
        self.run_folder = folder.parent  # shared with the hosts before and after it
        self._requests, self._replies = requests, replies
        self._sending = threading.Lock()
        self._last_beat = (Beat(), 0.0)

    def receive(self) -> object:
        return receive(self._requests)

    def send(self, message: object) -> None:
        with self._sending:
            send(self._replies, message)

    def beat(self, beat: Beat) -> None:
        last, when = self._last_beat
        now = time.monotonic()
        if now - when > _BEAT_INTERVAL or (beat is not last and beat != last):
            self._last_beat = beat, now
            self.send(beat)
