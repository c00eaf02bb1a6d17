"""The entry point of a trial process that runs a training script."""

from loadertune.execution.trial_process import peers
from loadertune.execution.trial_process.building import Builder
from loadertune.execution.trial_process.channel import Channel
from loadertune.execution.trial_process.server import answer_requests
from loadertune.frameworks.base import Unwrapped
from loadertune.model.messages import Build, FindLoaders
from loadertune.model.target import Script
from loadertune.script.fed_run import feed_steps
from loadertune.script.first_run import observe_script
from loadertune.script.later_run import take_loader


def serve(channel: Channel, import_seconds: float) -> None:
    request = channel.receive()
    assert isinstance(request, Build | FindLoaders)
    if request.group:
        peers.join_beside_a_script(request.group)
    if isinstance(request, FindLoaders):
        observe_script(request.script, channel)

    builder = Builder(request, import_seconds)
    script = request.options.target
    assert isinstance(script, Script)
    if request.feeds_the_script:
        feed_steps(script, channel, builder.finish)

    def run_trials(loader: Unwrapped) -> None:
        answer_requests(channel, lambda: builder.finish(loader))

    take_loader(script, channel, run_trials)
