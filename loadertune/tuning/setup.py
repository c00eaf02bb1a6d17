"""Builds the dataset, and puts together what a tuning works with."""

import os
import secrets
from dataclasses import dataclass, replace
from typing import Any

from loadertune.errors import LoadertuneError
from loadertune.execution.supervisor.pool import ProcessPool
from loadertune.model.messages import Build
from loadertune.model.options import AUTO_BUDGET_SECONDS, Options
from loadertune.model.privacy import arguments_hash, secrets_of
from loadertune.results import Settings
from loadertune.search.bench import Listener, SearchSpace
from loadertune.search.budget import Budget
from loadertune.search.constraints import Constraints
from loadertune.search.log import TrialLog
from loadertune.search.runner import TrialRunner
from loadertune.tuning.bench import LiveBench
from loadertune.tuning.data_checks import DataChecks
from loadertune.tuning.environment import Environment


@dataclass(frozen=True)
class Tools:
    pool: ProcessPool
    runner: TrialRunner
    checks: DataChecks
    secrets: list[str]


def set_up(
    options: Options, listener: Listener, environment: Environment, spare_process: bool = True
) -> Tools:
    """The budget begins as this returns."""
    if options.ranks > 1 and ":" in (options.device or ""):
        raise LoadertuneError("Each rank takes a device of its own. Give --device no number, as in cuda.")
    rules = environment.rules_for(options.like, options.contexts)
    nodes = environment.launcher.nodes(rules.default, options.like)
    # Each rank gets an equal share of its node, and all take the same settings.
    cpus = min(node.machine.cpus / len(node.ranks) for node in nodes)
    free_memory = min(node.machine.memory_free // len(node.ranks) for node in nodes)
    listener.doing(f"Building {options.target.name}")
    budget = Budget(
        options.budget or AUTO_BUDGET_SECONDS,
        options.budget is None,
        listener.budget_extended,
        environment.clock,
    )
    build = Build(options, "if free" if rules.uses_a_device else "unused", seed=secrets.randbits(31))
    pool = ProcessPool(
        build, rules.file_system_sharing, environment.launcher, environment.clock, budget.deadline
    )
    built = pool.open(free_memory, spare_process and cpus >= 2)
    pool.weigh_builds_against(budget.seconds)
    budget.begin()
    listener.budget_began(budget.seconds)
    if options.out_of_order and not built.has_in_order:
        raise LoadertuneError(f"--out-of-order needs torch 2.6 or newer, and this is {built.torch}.")
    pins_on = str(built.device).partition(":")[0] if built.can_pin else None
    found: dict[str, Any] = {"torch": built.torch, "accelerator": pins_on, "device": built.device}
    nodes = tuple(replace(node, machine=replace(node.machine, **found)) for node in nodes)
    several = Settings(2, "fork")
    must_fork = not any(
        built.workload.can_express(several.but(multiprocessing_context=c)) for c in rules.searched
    )
    adds_fork = must_fork and built.workload.forks_several and not options.contexts
    space = SearchSpace(
        contexts=(*rules.searched, "fork") if adds_fork else rules.searched,
        max_workers=max(128, int(4 * cpus)) if options.max_workers is None else options.max_workers,
        cpus=cpus,
        platform=nodes[0].machine.rules_of,
        can_pin=built.can_pin,
        pins_now=built.can_pin and built.workload.baseline.pin_memory,
        remedies=options.remedies and options.sampler == "structured",
        out_of_order=options.out_of_order,
    )
    hidden = secrets_of([options.target, *filter(None, [options.collate_fn])], os.environ)
    log = TrialLog(replace(built.workload, arguments_hash=arguments_hash(options.target)))
    constraints = Constraints(options, space, log, nodes, built.findings)
    bench = LiveBench(pool, environment, nodes[0].machine.cpus, hidden)
    runner = TrialRunner(bench, space, log, constraints, budget, listener)
    return Tools(pool, runner, DataChecks(runner, pool, listener.doing), hidden)
