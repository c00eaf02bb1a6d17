"""Under torchrun: checks and times a few settings for a TARGET, and prints what was found as JSON."""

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
        allowed = [str(s) for s in (Settings(2, "fork"), Settings(1, "spawn")) if run.allows(s)]
        trials = [
            t.failure.message if t.failure else [pace.batches for pace in t.paces] for t in run.log.trials
        ]
        print(json.dumps({"codes": [f.code for f in run.findings], "allowed": allowed, "trials": trials}))
