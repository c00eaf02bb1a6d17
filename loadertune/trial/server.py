"""The trial process's loop: builds the dataset once, then answers requests until its pipe closes."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from loadertune.answer.pasting import pasting
from loadertune.checks.stream_split.probe import survey
from loadertune.machine import descriptors, processes
from loadertune.protocol.messages import Build, Built, Calibrate, Inspect, Measure, Profile, Read, ReadShares
from loadertune.protocol.reading import Reading
from loadertune.results import Calibration, Failure, Settings, Trial
from loadertune.trial import internals, peers
from loadertune.trial.building.builder import BuiltLoader, build_target
from loadertune.trial.channel import Channel
from loadertune.trial.failures import failure_of
from loadertune.trial.inspecting.traits import traits_of
from loadertune.trial.loaders import LoaderFactory
from loadertune.trial.reading.check_probes import CheckProbes, find_hazards
from loadertune.trial.reading.read_run import ReadRun
from loadertune.trial.timing.calibration import CalibrationRun
from loadertune.trial.timing.profile import time_spent
from loadertune.trial.timing.trial_run import KeptWorkers, TrialRun
from loadertune.trial.tracebacks import user_error

LoaderRequest = Measure | Calibrate | Read | ReadShares


def serve(channel: Channel, import_seconds: float) -> None:
    """Builds the dataset or loader that the first request names, and then answers the later requests."""
    request = channel.receive()
    assert isinstance(request, Build)
    if request.group:
        peers.join(request.group)
    if request.options.like:
        internals.spawn_by_default()
    sys.path.insert(0, os.getcwd())
    answer_requests(channel, lambda: build_target(request, import_seconds))


def answer_requests(channel: Channel, build: Callable[[], BuiltLoader]) -> None:
    """Builds the user's loader with `build`, describes it, and answers requests until the pipe closes."""
    try:
        built = build()
    except Exception as error:
        channel.send(user_error(error))
        channel.receive()  # Wait to be ended, since an exit now would look to the other ranks like a crash.
        return
    sys.path.append(str(channel.folder))  # Snippets are saved there, and workers must import them.
    channel.send(describe(built))
    server = _Server(built, channel)
    while True:
        request = channel.receive()
        channel.send(server.answer(request))


def describe(built: BuiltLoader) -> Built:
    """Returns the answer to a `Build` request, which tells the supervisor about the loader and the device."""
    device = None
    can_pin = False
    if built.accelerator:
        device = str(built.accelerator.device)
        can_pin = built.accelerator.can_pin
    return Built(
        built.workload.but(shares_by_file_system=internals.shares_by_file_system()),
        torch=str(torch.__version__),
        device=device,
        can_pin=can_pin,
        has_in_order=hasattr(built.loader, "in_order"),
        findings=built.findings,
        code_digest=built.code_digest,
        descriptor_limit=descriptors.limit(),
    )


class _Server:
    """Answers requests about one built loader. Whatever the user's code raises becomes part of the answer."""

    def __init__(self, built: BuiltLoader, channel: Channel) -> None:
        self._built = built
        self._channel = channel
        self._kept = KeptWorkers()
        self._lost_descriptors = descriptors.LostDescriptors()

    def answer(self, request: object) -> object:
        """Carries out one request from the supervisor, such as to time or to check a loader, and answers it.

        It first ends any workers that an earlier trial left running, unless the request will reuse them.
        """
        reuses_workers = isinstance(request, Measure) and request.reuse_workers
        if self._kept.loader is not None and not reuses_workers:
            self._kept.release()
            internals.stop_forkserver()
        if self._kept.loader is None and internals.shares_by_file_system():
            self._lost_descriptors.raise_limit()
        if isinstance(request, Profile | Inspect):
            return self._watch(request)

        assert isinstance(request, LoaderRequest)
        with _restoring_file_offsets(request.settings):
            try:
                return self._run(request)
            except (Exception, SystemExit) as error:
                self._kept.release()
                return _failed(request, failure_of(error, self._built.loader))
            finally:
                if self._kept.loader is None:
                    internals.stop_forkserver()

    def _watch(self, request: Profile | Inspect) -> object:
        """Profiles loading, or finds which wrappers are safe for the dataset. Neither starts a worker."""
        try:
            if isinstance(request, Inspect):
                return traits_of(self._built, request, self._channel.heartbeat)
            return time_spent(self._built, request.seconds, request.offset)
        except Exception:
            # The user's own profiler may be in the way.
            return Failure("error", "the dataset could not be watched")

    def _run(self, request: LoaderRequest) -> object:
        """Answers a request that runs a loader with certain settings, to time it or to hash its samples."""
        built = self._built
        heartbeat = self._channel.heartbeat
        if isinstance(request, ReadShares):
            return Reading(request.settings, split=survey(built.loader, request, heartbeat))
        paste = pasting(request.snippet, self._channel.folder)
        loaders = LoaderFactory(built.loader, paste, built.rebuild)
        if isinstance(request, Measure):
            return TrialRun(built, request, heartbeat, self._kept).run(loaders)
        if isinstance(request, Calibrate):
            return CalibrationRun(built, request, heartbeat).run(loaders)
        return self._read(request, loaders)

    def _read(self, request: Read, loaders: LoaderFactory) -> Reading:
        """Hashes samples under the request's settings, and adds what each data check has measured meanwhile.

        `after_a_read` means that this process has read samples itself, as a script may before it forks its
        workers. If that has made workers unsafe, none is started.
        """
        built = self._built
        if request.after_a_read:
            # Reading may have opened something that was not there when the dataset was built.
            hazards = find_hazards(built.loader, built.indices)
            if hazards:
                called_off = Failure("error", "it was not safe to start the workers")
                return Reading(request.settings, failure=called_off, hazards=hazards)

        probes = CheckProbes(request.probes, built.loader, built.indices)
        probes.before_reading()
        try:
            run = ReadRun(built, request, self._channel.run_folder, self._channel.heartbeat, probes)
            reading = run.run(loaders)
        except (Exception, SystemExit) as error:
            # The probes are still asked, since what they have seen may explain the failure.
            failure = failure_of(error, built.loader)
            return Reading(request.settings, failure=failure, measurements=probes.after_reading())
        measurements = probes.after_reading()
        if request.probes:
            measurements |= probes.experiments(run.experiment())
        return replace(reading, measurements=measurements)


def _failed(request: LoaderRequest, failure: Failure) -> Trial | Calibration | Reading:
    """Returns an answer of the type that the request expects, which holds only the failure."""
    if isinstance(request, Measure):
        return Trial(request.settings, failure=failure)
    if isinstance(request, Calibrate):
        return Calibration(request.settings, failure=failure)
    return Reading(request.settings, failure=failure)


@contextlib.contextmanager
def _restoring_file_offsets(settings: Settings) -> Iterator[None]:
    """Moves each open file back to its position after the block, if the block starts workers.

    Forked workers share the positions of our open files, and the next request needs them as they were.
    """
    offsets = {}
    if settings.num_workers:
        offsets = processes.read_offsets()
    yield
    for descriptor, (_, offset) in processes.moved_since(offsets).items():
        os.lseek(descriptor, offset, os.SEEK_SET)
