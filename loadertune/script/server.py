"""The entry point of a trial process that runs a training script."""

from loadertune.execution.trial_process import peers
from loadertune.execution.trial_process.building import Builder
from loadertune.execution.trial_process.channel import Channel
from loadertune.execution.trial_process.server import answer_requests
from loadertune.model.messages import Build, FindLoaders
from loadertune.model.target import Script
from loadertune.script.fed_run import FedRun
from loadertune.script.first_run import FirstRun
from loadertune.script.later_run import RunForTrials


def serve(channel: Channel, import_seconds: float) -> None:
    request = channel.receive()
    assert isinstance(request, Build | FindLoaders)
    if request.group:
        peers.join_beside_a_script(request.group)
    if isinstance(request, FindLoaders):
        FirstRun(request.script, channel).run()
    builder, script = Builder(request, import_seconds), request.options.target
    assert isinstance(script, Script)
    if request.feeds_the_script:
        FedRun(script, channel, builder.finish).run()
    RunForTrials(script, channel, lambda found: answer_requests(channel, lambda: builder.finish(found))).run()
