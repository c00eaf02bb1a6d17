"""Under torchrun: checks and times a few settings for a TARGET, and prints what was found as JSON."""

import json
import sys

from loadertune.model.options import parse_options
from loadertune.model.settings import Settings
from loadertune.ranks.group import Group
from loadertune.ranks.team import team_of
from loadertune.report.progress import Progress
from loadertune.tuning.checks import Checks
from loadertune.tuning.pipeline import open_bench

with team_of(Group(), None) as team:
    if team:
        target, *stages = sys.argv[1:]
        pool, bench = open_bench(
            parse_options(target, ranks=2, batch_size=8, epochs=2), Progress(None), team, False
        )
        pool.deadline, pool.frugal = pool.deadline + 600, False
        checks = Checks(bench, pool, 60, lambda what: None)
        for stage in stages:
            getattr(checks, stage)() if hasattr(checks, stage) else bench.measure(
                Settings(int(stage), "fork"), "search"
            )
        allowed = [str(s) for s in (Settings(2, "fork"), Settings(1, "spawn")) if bench.allows(s)]
        trials = [
            t.failure.message if t.failure else [pace.batches for pace in t.paces] for t in bench.trials
        ]
        print(json.dumps({"codes": [f.code for f in bench.findings], "allowed": allowed, "trials": trials}))
