"""A trial process's end of its pipes."""

import threading
import time
from pathlib import Path
from typing import IO

from loadertune.protocol.messages import Heartbeat, receive, send

_HEARTBEAT_SECONDS = 0.25


class Channel:
    """Receives the supervisor's requests, and sends it answers and heartbeats. Any thread may send."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes], folder: Path) -> None:
        self.folder = folder  # This folder is this trial process's own.
        self.run_folder = folder.parent  # This one is shared with the trial processes before and after it.
        self._requests = requests
        self._replies = replies
        self._sending = threading.RLock()  # A finalizer may log while its thread is sending.
        self._last_heartbeat = Heartbeat()
        self._last_heartbeat_at = 0.0

    def receive(self) -> object:
        """Waits for the next request from the supervisor, which is loadertune's main process."""
        return receive(self._requests)

    def send(self, message: object) -> None:
        """Sends one message to the supervisor. A lock keeps the messages of two threads apart."""
        with self._sending:
            send(self._replies, message)

    def heartbeat(self, heartbeat: Heartbeat) -> None:
        """Tells the supervising process that loading makes progress, so that it does not suspect a hang.

        Call it for every batch. The message is sent only if it differs from the last, or if one is due.
        """
        now = time.monotonic()
        is_due = now - self._last_heartbeat_at > _HEARTBEAT_SECONDS
        has_news = heartbeat is not self._last_heartbeat and heartbeat != self._last_heartbeat
        if is_due or has_news:
            self._last_heartbeat = heartbeat
            self._last_heartbeat_at = now
            self.send(heartbeat)
