"""A trial process's end of its pipes."""

import threading
import time
from pathlib import Path
from typing import IO

from loadertune.model.messages import Heartbeat, receive, send

_HEARTBEAT_SECONDS = 0.25


class Channel:
    def __init__(self, requests: IO[bytes], replies: IO[bytes], folder: Path) -> None:
        self.folder = folder  # this trial process's own
        self.run_folder = folder.parent  # shared with the trial processes before and after it
        self._requests, self._replies = requests, replies
        self._sending = threading.Lock()
        self._last_heartbeat = (Heartbeat(), 0.0)

    def receive(self) -> object:
        return receive(self._requests)

    def send(self, message: object) -> None:
        with self._sending:
            send(self._replies, message)

    def heartbeat(self, heartbeat: Heartbeat) -> None:
        last, when = self._last_heartbeat
        now = time.monotonic()
        if now - when > _HEARTBEAT_SECONDS or (heartbeat is not last and heartbeat != last):
            self._last_heartbeat = heartbeat, now
            self.send(heartbeat)
