"""The entry point of a trial process that runs a training script."""

from loadertune.execution.trial_process.building import Builder
from loadertune.execution.trial_process.channel import Channel
from loadertune.execution.trial_process.server import answer_requests
from loadertune.model.messages import Build, FindLoader
from loadertune.model.target import Script
from loadertune.script.runs import FirstRun, LaterRun


def serve(channel: Channel, import_seconds: float) -> None:
    request = channel.receive()
    if isinstance(request, FindLoader):
        FirstRun(request.script, channel).run()
    assert isinstance(request, Build) and isinstance(request.options.target, Script)
    builder, script = Builder(request, import_seconds), request.options.target
    LaterRun(script, channel, lambda found: answer_requests(channel, lambda: builder.finish(found))).run()
