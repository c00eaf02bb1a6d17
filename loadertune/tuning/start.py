"""Picks who runs a tuning's trials: this process, or several ranks."""

import contextlib

from loadertune.model.options import Options
from loadertune.model.result import Result
from loadertune.model.target import Script
from loadertune.runner.crew import LocalCrew
from loadertune.runner.output import Echo
from loadertune.search.bench import Listener
from loadertune.tuning import local_ranks, pipeline, script


def tune_here(options: Options, listener: Listener, echo: Echo | None) -> Result:
    if options.ranks > 1:
        return local_ranks.run(options, listener, echo)
    with contextlib.closing(LocalCrew(echo)) as crew:
        if isinstance(options.target, Script):
            return script.run(options, options.target, listener, crew)
        return pipeline.run(options, listener, crew)
