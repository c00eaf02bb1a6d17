"""Builds the dataset, and puts together what a tuning works with."""

import os
import secrets
from dataclasses import dataclass, replace

from loadertune.errors import LoadertuneError
from loadertune.model.messages import Build
from loadertune.model.options import Options
from loadertune.model.privacy import secrets_of
from loadertune.runner.crew import Crew
from loadertune.runner.pool import HostPool
from loadertune.search.bench import Listener, Space
from loadertune.search.budget import Budget
from loadertune.search.constraints import Constraints
from loadertune.search.log import TrialLog
from loadertune.search.runner import TrialRunner
from loadertune.system.rules import rules_for
from loadertune.tuning.bench import LiveBench
from loadertune.tuning.checks import Checks


@dataclass(frozen=True)
class Tools:
    pool: HostPool
    runner: TrialRunner
    checks: Checks
    secrets: list[str]


def set_up(options: Options, listener: Listener, crew: Crew, spare_host: bool = True) -> Tools:
    """The budget begins as this returns."""
    rules = rules_for(options.like, options.contexts)
    nodes = crew.nodes(rules.default, options.like)
    # Each rank gets an equal share of its node, and all take the same settings.
    cpus = min(node.machine.cpus / len(node.ranks) for node in nodes)
    free_memory = min(node.machine.memory_free // len(node.ranks) for node in nodes)
    listener.doing(f"Building {options.target.name}")
    budget = Budget(options.budget_seconds, options.budget_extends, listener.budget_extended)
    build = Build(options, rules.can_pin, seed=secrets.randbits(31))
    pool = HostPool(build, rules.file_system_sharing, crew, budget.deadline)
    built = pool.open(free_memory, spare_host and cpus >= 2)
    pool.weigh_builds_against(budget.seconds)
    budget.begin()
    listener.budget_began(budget.seconds)
    if options.out_of_order and not built.has_in_order:
        raise LoadertuneError(f"--out-of-order needs torch 2.6 or newer, and this is {built.torch}.")
    nodes = tuple(
        replace(node, machine=replace(node.machine, torch=built.torch, accelerator=built.accelerator))
        for node in nodes
    )
    space = Space(
        contexts=rules.searched,
        max_workers=max(128, int(4 * cpus)) if options.max_workers is None else options.max_workers,
        cpus=cpus,
        platform=nodes[0].machine.rules_of,
        can_pin=built.accelerator is not None,
        remedies=options.remedies and options.sampler == "structured",
        out_of_order=options.out_of_order,
    )
    hidden = secrets_of([options.target, *filter(None, [options.collate_fn])], os.environ)
    log = TrialLog(built.workload)
    constraints = Constraints(options, space, log, nodes, built.findings)
    runner = TrialRunner(
        LiveBench(pool, nodes[0].machine.cpus, hidden), space, log, constraints, budget, listener
    )
    return Tools(pool, runner, Checks(runner, pool, listener.doing), hidden)
