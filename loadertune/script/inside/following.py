"""Begins to follow a script that has just imported torch, in the way that the supervisor's request asks."""

from typing import TYPE_CHECKING

from loadertune.frameworks.base import Unwrapped
from loadertune.protocol.messages import Build
from loadertune.script.inside.fed_run import feed_steps
from loadertune.script.inside.first_run import observe_script
from loadertune.script.inside.later_run import take_loader
from loadertune.script.inside.left_alone import Distance, LeftAlone
from loadertune.trial import internals, peers
from loadertune.trial import main as trial_main
from loadertune.trial.building.builder import Builder, BuiltLoader
from loadertune.trial.server import answer_requests

if TYPE_CHECKING:
    from loadertune.script.inside.server import ScriptStart


def begin(start: "ScriptStart") -> None:
    """Patch torch for the job that loadertune's main process has requested, and let the script go on.

    This runs at the end of the script's `import torch`. The job is to reach a loader that an earlier run
    found, to rerun a failed script with few patches, or to find the script's loaders and time its step.
    """
    request = start.request
    if start.file_system_sharing:
        internals.share_by_file_system()
    if request.group:
        peers.join_beside_a_script(request.group, start.environment)
    if isinstance(request, Build):
        _build_its_loader(start, request)
    elif request.left_alone_past:
        LeftAlone(start.host, request.left_alone_past).follow()
    else:
        observe_script(start.host, start.notes)
        distance = Distance(start.host)
        distance.install()
        start.host.explainers.append(distance.note_in)


def _build_its_loader(start: "ScriptStart", request: Build) -> None:
    """Arrange for the script to run until it reads the loader to be tuned, and for trials to begin there.

    With `request.feeds_the_script`, the script's own loop goes on with batches from our loaders. Otherwise
    the script is stopped, and its loader is timed and checked without it.
    """
    host = start.host
    builder = Builder(request, start.import_seconds)
    builder.count_earlier_work(start.early_seconds, start.early_bytes)

    def build(loader: Unwrapped) -> BuiltLoader:
        trial_main.allow_any_worker_count()
        return builder.finish(loader)

    def run_trials(loader: Unwrapped) -> None:
        answer_requests(host.channel, lambda: build(loader))

    if request.feeds_the_script:
        feed_steps(host, build)
    else:
        take_loader(host, run_trials)
