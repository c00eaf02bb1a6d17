"""Builds the dataset for the first time, and puts together what a tuning or a check works with."""

import importlib
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

from loadertune.errors import LoadertuneError
from loadertune.findings.notes import STUDY_SET_ASIDE
from loadertune.machine.rules import Rules
from loadertune.options import AUTO_BUDGET_SECONDS, Options
from loadertune.privacy import arguments_hash, secrets_of
from loadertune.protocol.messages import Build, Built
from loadertune.results import Node
from loadertune.search.backend import Listener
from loadertune.search.budget import Budget
from loadertune.search.constraints import Constraints
from loadertune.search.identity import identity
from loadertune.search.log import TrialLog
from loadertune.search.runner import TrialRunner
from loadertune.search.space import SearchSpace
from loadertune.supervisor.backend import PoolBackend
from loadertune.supervisor.data_checks import DataChecks, data_checks_for
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.processes.pool import ProcessPool
from loadertune.target import Source

# Without --max-workers, the search goes up to this many workers, or to so many for each core if that is more.
_USUAL_MOST_WORKERS = 128
_MOST_WORKERS_A_CORE = 4


@dataclass(frozen=True)
class PreparedLoader:
    """A loader that a trial process has built, with all that its data checks need."""

    pool: ProcessPool
    runner: TrialRunner
    checks: DataChecks
    secrets: list[str]  # No saved message may repeat these texts.
    code_digest: str  # A hash of the code that makes the samples. It is computed only for a study.


def set_up(
    options: Options, listener: Listener, environment: Environment, spare_process: bool = True
) -> LoaderTuning:
    """Builds the dataset, opens the Optuna study, starts the time budget, and returns the tuning's state.

    With `spare_process`, a second trial process is started early, so that it is ready when it is needed.
    """
    prepared = prepare(options, listener, environment, spare_process, meanwhile=_import_optuna)
    # These import Optuna, which `prepare` has loaded by now while it waited for the trial process.
    from loadertune.search.samplers import SAMPLERS
    from loadertune.search.storage import StudyFile, StudyStorage
    from loadertune.search.study import Search

    runner = prepared.runner
    constraints = runner.constraints
    if options.study:
        # Code that could not be hashed may have changed, so it gets a digest that no other run has.
        code_digest = prepared.code_digest or secrets.token_hex(4)
        study_identity = identity(options, runner.log.workload, constraints.nodes[0].machine)
        storage: StudyStorage = StudyFile(options.study, study_identity, code_digest)
    else:
        storage = StudyStorage()
    if storage.set_aside_as:
        message = (
            "The code that makes the samples is not as the study recorded it, so none of its timings were"
            f" reused. They stay in the same file, as the study `{storage.set_aside_as}`."
        )
        constraints.known = (*constraints.known, STUDY_SET_ASIDE.finding(message))
        constraints.update()

    runner.budget.resume()
    listener.budget_began(runner.budget.seconds)
    sampler_class = SAMPLERS[options.sampler]
    search = Search(runner, sampler_class(runner), storage)
    return LoaderTuning(options, prepared.pool, runner, prepared.checks, search, prepared.secrets)


def _import_optuna() -> None:
    """Imports Optuna ahead of its use, since that takes a moment."""
    importlib.import_module("loadertune.search.study")


def prepare(
    options: Options,
    listener: Listener,
    environment: Environment,
    spare_process: bool = False,
    meanwhile: Callable[[], None] | None = None,
) -> PreparedLoader:
    """Builds the dataset in a child process, and returns the objects that time it and check its data.

    The time budget does not start to run yet. `meanwhile` is called while the child is importing torch. With
    `spare_process`, a second child starts early, so that it is ready when it is needed.
    """
    if options.ranks > 1 and ":" in (options.device or ""):
        raise LoadertuneError("Each rank takes a device of its own. Give --device no number, as in cuda.")
    rules = environment.rules_for(options.like, options.contexts)
    nodes = environment.launcher.nodes(rules.default, options.like)
    # Each rank gets an equal share of its node, and all take the same settings.
    cpus = min(node.machine.cpus / len(node.ranks) for node in nodes)
    free_memory = min(node.machine.memory_free // len(node.ranks) for node in nodes)
    budget = Budget(
        options.budget or AUTO_BUDGET_SECONDS,
        environment.clock,
        extends=options.budget is None,
        announce=listener.budget_extended,
    )

    listener.doing(f"Building {options.target.name}")
    build = Build(options, "unused", seed=secrets.randbits(31))
    if rules.uses_a_device:
        build = replace(build, device="if free")
    pool = ProcessPool(
        build, rules.file_system_sharing, environment.launcher, environment.clock, budget.deadline
    )
    pool.start(free_memory, with_a_spare=spare_process and cpus >= 2)
    if meanwhile:
        meanwhile()
    built = pool.build_the_dataset()
    pool.weigh_builds_against(budget.seconds)
    if options.out_of_order and not built.has_in_order:
        raise LoadertuneError(f"--out-of-order needs torch 2.6 or newer, and this is {built.torch}.")

    nodes = tuple(_with_torch(node, built) for node in nodes)
    nodes = _with_the_limit_in_training(nodes, built)
    machine = nodes[0].machine
    log = TrialLog(built.workload)
    log.learn(
        arguments_hash=arguments_hash(options.target),
        one_openmp_thread=os.environ.get("OMP_NUM_THREADS") == "1",
    )
    space = _search_space(options, rules, built, cpus, machine.rules_of)
    secret_texts = _secrets_of(options)
    backend = PoolBackend(pool, environment, machine.cpus, secret_texts)
    constraints = Constraints(options, space, log, nodes, built.findings)
    runner = TrialRunner(backend, space, log, constraints, budget, listener)
    checks = data_checks_for(runner, pool, listener.doing)
    return PreparedLoader(pool, runner, checks, secret_texts, built.code_digest)


def _with_torch(node: Node, built: Built) -> Node:
    """Returns this machine's description with torch's version and device added.

    Only the child process that built the dataset has imported torch, so they come from its report, `built`.
    """
    accelerator = None
    if built.can_pin:
        accelerator, _, _number = str(built.device).partition(":")
    machine = replace(node.machine, torch=built.torch, accelerator=accelerator, device=built.device)
    return replace(node, machine=machine)


def _with_the_limit_in_training(nodes: tuple[Node, ...], built: Built) -> tuple[Node, ...]:
    """Returns the machines with the limit on open files that the user's code set as it built the dataset.

    That code will set the same limit on every machine in real training.
    """
    if built.descriptor_limit in (None, nodes[0].machine.descriptor_limit):
        return nodes
    changed = []
    for node in nodes:
        machine = replace(node.machine, descriptor_limit=built.descriptor_limit)
        changed.append(replace(node, machine=machine))
    return tuple(changed)


def _search_space(options: Options, rules: Rules, built: Built, cpus: float, platform: str) -> SearchSpace:
    """Returns what the search may try, given the options, the platform and the loader that was built."""
    contexts = rules.searched
    if not options.contexts:
        contexts = built.workload.contexts_to_search(contexts)
    max_workers = options.max_workers
    if max_workers is None:
        max_workers = max(_USUAL_MOST_WORKERS, int(_MOST_WORKERS_A_CORE * cpus))
    return SearchSpace(
        contexts=contexts,
        max_workers=max_workers,
        cpus=cpus,
        platform=platform,
        can_pin=built.can_pin,
        pins_now=built.can_pin and built.workload.baseline.pin_memory,
        remedies=options.remedies,
        out_of_order=options.out_of_order,
    )


def _secrets_of(options: Options) -> list[str]:
    """Returns the credentials in the arguments and the environment, which no saved message may repeat."""
    sources: list[Source] = [options.target]
    if options.collate_fn:
        sources.append(options.collate_fn)
    return secrets_of(sources, os.environ)
