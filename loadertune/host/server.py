"""The host's loop: builds the dataset once, then answers requests until its pipe closes."""

import contextlib
import functools
import hashlib
import importlib
import os
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch

from loadertune.errors import LoadertuneError
from loadertune.host import attributes, internals
from loadertune.host.failures import failure_of
from loadertune.host.profile import hotspots
from loadertune.host.reading import ReadRun
from loadertune.host.subject import Subject, build_subject
from loadertune.host.timing import TrialRun
from loadertune.host.tracebacks import users_traceback
from loadertune.model.messages import (
    Beat,
    Build,
    Built,
    Measure,
    Profile,
    Read,
    Ready,
    Refused,
    receive,
    send,
)
from loadertune.model.reading import Reading
from loadertune.model.trial import Trial
from loadertune.system import processes

_BEAT_INTERVAL = 0.25


class Server:
    def __init__(self, requests: IO[bytes], replies: IO[bytes], folder: Path, run_folder: Path) -> None:
        self._requests, self._replies = requests, replies
        self._folder, self._run_folder = folder, run_folder
        self._last_beat = (Beat(), 0.0)

    def serve(self, import_seconds: float) -> None:
        processes.first_to_go_when_memory_ends()
        internals.keep_temporary_files_in(str(self._folder))
        warnings.filterwarnings("ignore", "This DataLoader will create")
        send(self._replies, Ready())
        build = receive(self._requests)
        assert isinstance(build, Build)
        sys.path[:] = [os.getcwd(), *sys.path, str(self._folder)]
        try:
            subject = build_subject(build, import_seconds)
        except Exception as error:
            known = isinstance(error, LoadertuneError)
            send(
                self._replies, Refused(str(error) if known else f"Building failed:\n{users_traceback(error)}")
            )
            return
        accelerator = subject.accelerator.kind if subject.accelerator else None
        in_order = hasattr(subject.loader, "in_order")
        send(self._replies, Built(subject.workload, str(torch.__version__), accelerator, in_order))
        while True:
            send(self._replies, self._answer(subject, receive(self._requests)))

    def _answer(self, subject: Subject, request: object) -> object:
        if isinstance(request, Profile):
            with contextlib.suppress(Exception):  # the user's own profiler may be in the way
                return hotspots(subject, request.seconds)
            return []
        assert isinstance(request, Measure | Read)
        paste = functools.partial(self._paste, self._save(request.snippet))
        answer: Trial | Reading
        with _offsets_restored(subject, bool(request.settings.num_workers)) as moved:
            try:
                if isinstance(request, Measure):
                    answer = TrialRun(subject, request, self._beat).run(paste)
                else:
                    answer = ReadRun(subject, request, self._run_folder, self._beat).run(paste)
            except (Exception, SystemExit) as error:
                kind = Trial if isinstance(request, Measure) else Reading
                answer = kind(request.settings, failure=failure_of(error, subject.loader))
            finally:
                internals.stop_forkserver()
        return replace(answer, moved_handles=moved) if isinstance(answer, Reading) else answer

    def _save(self, snippet: str) -> str:
        """As a module, because spawned workers must import the functions that it defines."""
        name = f"pasted_{hashlib.sha256(snippet.encode()).hexdigest()[:12]}"
        (self._folder / f"{name}.py").write_text(snippet, encoding="utf-8")
        importlib.invalidate_caches()
        return name

    @staticmethod
    def _paste(module: str) -> dict[str, Any]:
        sys.modules.pop(module, None)
        return dict(importlib.import_module(module).loader_kwargs)

    def _beat(self, beat: Beat) -> None:
        last, when = self._last_beat
        now = time.monotonic()
        if now - when > _BEAT_INTERVAL or (beat is not last and beat != last):
            self._last_beat = beat, now
            send(self._replies, beat)


@contextlib.contextmanager
def _offsets_restored(subject: Subject, has_workers: bool) -> Iterator[list[str]]:
    """Yields a list that ends up naming the host's files whose offsets the workers moved."""
    before = processes.read_offsets() if has_workers else {}
    moved: list[str] = []
    yield moved
    for descriptor, (path, offset) in processes.read_offsets().items() if before else ():
        was_path, was_offset = before.get(descriptor, (None, 0))
        if path == was_path and offset != was_offset:
            os.lseek(descriptor, was_offset, os.SEEK_SET)
            dataset = subject.loader.dataset
            if not attributes.holds_process_lock(dataset):
                moved.append(
                    attributes.holder_of_descriptor(dataset, descriptor) or f"open({Path(path).name!r})"
                )
