"""The entry point of a trial process that runs a training script."""

from loadertune.frameworks.base import Unwrapped
from loadertune.protocol.messages import Build, FindLoaders
from loadertune.script.inside.fed_run import feed_steps
from loadertune.script.inside.first_run import observe_script
from loadertune.script.inside.later_run import take_loader
from loadertune.target import Script
from loadertune.trial import peers
from loadertune.trial.building.builder import Builder
from loadertune.trial.channel import Channel
from loadertune.trial.server import answer_requests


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
