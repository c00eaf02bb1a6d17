"""The host's loop: builds the dataset once, then answers requests until its pipe closes."""

import contextlib
import functools
import hashlib
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from loadertune.host import attributes, internals, peers
from loadertune.host.calibration import CalibrationRun
from loadertune.host.channel import Channel
from loadertune.host.failures import failure_of
from loadertune.host.profile import hotspots
from loadertune.host.reading import ReadRun
from loadertune.host.script.runs import Returning, Scouting
from loadertune.host.subject import Builder, Subject, build_subject
from loadertune.host.timing import KeptWorkers, TrialRun
from loadertune.host.tracebacks import refusal
from loadertune.model.calibration import Calibration
from loadertune.model.messages import (
    Build,
    Built,
    Calibrate,
    Measure,
    Profile,
    Read,
    Scout,
)
from loadertune.model.reading import Reading
from loadertune.model.target import Script
from loadertune.model.trial import Trial
from loadertune.system import processes

_ANSWERS: dict[type, type[Trial | Calibration | Reading]] = {
    Measure: Trial,
    Calibrate: Calibration,
    Read: Reading,
}


def serve(channel: Channel, import_seconds: float) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    request = channel.receive()
    if isinstance(request, Scout):
        Scouting(request.script, channel).run()
    assert isinstance(request, Build)
    target, server = request.options.target, _Server(channel)
    if request.group:
        peers.join(request.group)
    if isinstance(target, Script):
        builder = Builder(request, import_seconds)
        Returning(target, channel, lambda found: server.answer_for(lambda: builder.subject_of(found))).run()
    sys.path.insert(0, os.getcwd())
    server.answer_for(lambda: build_subject(request, import_seconds))


class _Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._kept = KeptWorkers()

    def answer_for(self, build: Callable[[], Subject]) -> None:
        try:
            subject = build()
        except Exception as error:
            self._channel.send(refusal(error))
            self._channel.receive()  # an exit now would look to the other ranks like a crash
            return
        sys.path.append(str(self._channel.folder))
        accelerator = subject.accelerator.kind if subject.accelerator else None
        in_order = hasattr(subject.loader, "in_order")
        self._channel.send(
            Built(subject.workload, str(torch.__version__), accelerator, in_order, subject.findings)
        )
        while True:
            self._channel.send(self._answer(subject, self._channel.receive()))

    def _answer(self, subject: Subject, request: object) -> object:
        if self._kept.loader is not None and not (isinstance(request, Measure) and request.reuse_workers):
            self._kept.release()
            internals.stop_forkserver()
        if isinstance(request, Profile):
            with contextlib.suppress(Exception):  # the user's own profiler may be in the way
                return hotspots(subject, request.seconds, request.offset)
            return []
        assert isinstance(request, Measure | Calibrate | Read)
        with _offsets_restored(subject, bool(request.settings.num_workers)) as moved:
            try:
                answer = self._run(subject, request)
            except (Exception, SystemExit) as error:
                answer = _ANSWERS[type(request)](request.settings, failure=failure_of(error, subject.loader))
                self._kept.release()
            finally:
                if self._kept.loader is None:
                    internals.stop_forkserver()
        return replace(answer, moved_handles=moved) if isinstance(answer, Reading) else answer

    def _run(self, subject: Subject, request: Measure | Calibrate | Read) -> Trial | Calibration | Reading:
        paste, beat = functools.partial(self._paste, self._save(request.snippet)), self._channel.beat
        if isinstance(request, Measure):
            return TrialRun(subject, request, beat, self._kept).run(paste)
        if isinstance(request, Calibrate):
            return CalibrationRun(subject, request, beat).run(paste)
        return ReadRun(subject, request, self._channel.run_folder, beat).run(paste)

    def _save(self, snippet: str) -> str:
        """As a module, because spawned workers must import the functions that it defines."""
        name = f"pasted_{hashlib.sha256(snippet.encode()).hexdigest()[:12]}"
        (self._channel.folder / f"{name}.py").write_text(snippet, encoding="utf-8")
        importlib.invalidate_caches()
        return name

    @staticmethod
    def _paste(module: str) -> dict[str, Any]:
        sys.modules.pop(module, None)
        return dict(importlib.import_module(module).loader_kwargs)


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
