"""The trial process's loop: builds the dataset once, then answers requests until its pipe closes."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from loadertune.checks import CHECKS
from loadertune.checks.shared_handle import CONNECTIONS
from loadertune.execution.trial_process import attributes, internals, peers
from loadertune.execution.trial_process.building import BuiltLoader, build_target
from loadertune.execution.trial_process.calibration import CalibrationRun
from loadertune.execution.trial_process.channel import Channel
from loadertune.execution.trial_process.connections import shared_connections
from loadertune.execution.trial_process.failures import failure_of
from loadertune.execution.trial_process.loaders import LoaderFactory
from loadertune.execution.trial_process.profile import time_spent
from loadertune.execution.trial_process.reading import ReadRun
from loadertune.execution.trial_process.shares import SharesRun
from loadertune.execution.trial_process.timing import KeptWorkers, TrialRun
from loadertune.execution.trial_process.tracebacks import user_error
from loadertune.execution.trial_process.traits import traits_of
from loadertune.model.messages import Build, Built, Calibrate, Inspect, Measure, Profile, Read, ReadShares
from loadertune.model.pasting import pasting
from loadertune.model.reading import Reading
from loadertune.results import Calibration, Failure, Trial
from loadertune.system import processes

LoaderRequest = Measure | Calibrate | Read | ReadShares
_ANSWERS: dict[type, Any] = {Measure: Trial, Calibrate: Calibration, Read: Reading, ReadShares: Reading}


def serve(channel: Channel, import_seconds: float) -> None:
    request = channel.receive()
    assert isinstance(request, Build)
    if request.group:
        peers.join(request.group)
    if request.options.like:
        internals.spawn_by_default()
    sys.path.insert(0, os.getcwd())
    answer_requests(channel, lambda: build_target(request, import_seconds))


def answer_requests(channel: Channel, build: Callable[[], BuiltLoader]) -> None:
    try:
        built = build()
    except Exception as error:
        channel.send(user_error(error))
        channel.receive()  # an exit now would look to the other ranks like a crash
        return
    sys.path.append(str(channel.folder))  # where snippets are saved
    channel.send(describe(built))
    server = _Server(built, channel)
    while True:
        channel.send(server.answer(channel.receive()))


def describe(built: BuiltLoader) -> Built:
    accelerator, version = built.accelerator, str(torch.__version__)
    device, can_pin = (str(accelerator.device), accelerator.can_pin) if accelerator else (None, False)
    has_in_order = hasattr(built.loader, "in_order")
    return Built(built.workload, version, device, can_pin, has_in_order, built.findings)


class _Server:
    def __init__(self, built: BuiltLoader, channel: Channel) -> None:
        self._built, self._channel, self._kept = built, channel, KeptWorkers()

    def answer(self, request: object) -> object:
        if self._kept.loader is not None and not (isinstance(request, Measure) and request.reuse_workers):
            self._kept.release()
            internals.stop_forkserver()
        if isinstance(request, Profile | Inspect):
            with contextlib.suppress(Exception):  # the user's own profiler may be in the way
                if isinstance(request, Inspect):
                    return traits_of(self._built, request, self._channel.heartbeat)
                return time_spent(self._built, request.seconds, request.offset)
            return Failure("error", "the dataset could not be watched")
        assert isinstance(request, LoaderRequest)
        is_after_a_read = isinstance(request, Read) and request.after_a_read
        if is_after_a_read and (connections := shared_connections(self._built.loader, self._built.indices)):
            unread = Failure("error", "the workers would share a connection")
            return Reading(request.settings, failure=unread, records={CONNECTIONS: connections})
        offsets = processes.read_offsets() if request.settings.num_workers else {}
        walk = functools.partial(attributes.walk, self._built.loader.dataset)
        with contextlib.ExitStack() as stack:
            checks = CHECKS if isinstance(request, Read) and request.settings.num_workers else ()
            records = {check.name: stack.enter_context(check.record(walk)) for check in checks}
            answer = self._run(request)
        for descriptor, (_, offset) in processes.moved_since(offsets).items():
            os.lseek(descriptor, offset, os.SEEK_SET)  # forked workers moved it
        return replace(answer, records=records) if isinstance(answer, Reading) else answer

    def _run(self, request: LoaderRequest) -> object:
        built, channel = self._built, self._channel
        try:
            if isinstance(request, ReadShares):
                return SharesRun(built, request, channel.heartbeat).run()
            loaders = LoaderFactory(built.loader, pasting(request.snippet, channel.folder), built.rebuild)
            if isinstance(request, Measure):
                return TrialRun(built, request, channel.heartbeat, self._kept).run(loaders)
            if isinstance(request, Calibrate):
                return CalibrationRun(built, request, channel.heartbeat).run(loaders)
            return ReadRun(built, request, channel.run_folder, channel.heartbeat).run(loaders)
        except (Exception, SystemExit) as error:
            self._kept.release()
            return _ANSWERS[type(request)](request.settings, failure=failure_of(error, built.loader))
        finally:
            if self._kept.loader is None:
                internals.stop_forkserver()
