"""The host's first steps, taken before torch is imported."""

import contextlib
import os
import sys
import time
from pathlib import Path

from loadertune.model.messages import GREETING


def main(folder: str, run_folder: str, file_system_sharing: bool) -> None:
    # The pipes move to private descriptors, so that nothing the user's code prints or reads can touch them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(GREETING)
    replies.flush()

    began = time.perf_counter()
    import torch.multiprocessing

    import_seconds = time.perf_counter() - began
    if file_system_sharing:
        torch.multiprocessing.set_sharing_strategy("file_system")  # type: ignore[no-untyped-call]
    from loadertune.host.server import Server

    with contextlib.suppress(EOFError, BrokenPipeError):
        Server(requests, replies, Path(folder), Path(run_folder)).serve(import_seconds)
    sys.stdout.flush()
    os._exit(0)  # the user's exit handlers are not ours to run
