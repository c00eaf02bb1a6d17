"""Checks and times a few settings for a TARGET under torchrun, and prints what was found as JSON.

Its arguments are the TARGET and some stages. A stage is a method of the data checks, or a count of workers to
time.
"""

import json
import sys

from helpers import Live

from loadertune.options import parse_options
from loadertune.report.progress import Progress
from loadertune.results import Settings
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.processes.launcher import LocalLauncher
from loadertune.supervisor.processes.ranks.group import Group
from loadertune.supervisor.processes.ranks.launcher import rank_launcher
from loadertune.supervisor.setup import set_up

with rank_launcher(Group(), LocalLauncher(None)) as launcher:
    if launcher:
        target, *stages = sys.argv[1:]
        options = parse_options(target, ranks=2, batch_size=8, epochs=2, budget=60)
        run = Live(set_up(options, Progress(None), Environment(launcher), False))
        for stage in stages:
            if hasattr(run.checks, stage):
                getattr(run.checks, stage)()
            else:
                run.measure(Settings(int(stage), "fork"), "search")

        codes = [finding.code for finding in run.findings]
        candidates = [Settings(2, "fork"), Settings(1, "spawn")]
        allowed = [str(settings) for settings in candidates if run.allows(settings)]
        trials = []  # Each trial gives its failure's message, or else each rank's number of batches.
        for trial in run.log.trials:
            if trial.failure:
                trials.append(trial.failure.message)
            else:
                trials.append([pace.batches for pace in trial.paces])
        print(json.dumps({"codes": codes, "allowed": allowed, "trials": trials}))
