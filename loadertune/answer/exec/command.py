"""Compares this machine with the result's, and then becomes `python SCRIPT ARGS`."""

import importlib.metadata
import logging
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from loadertune import debug
from loadertune.answer import call_names
from loadertune.answer.calls import CallAnswer, answers_for_the_script, module_of
from loadertune.answer.exec import launch
from loadertune.answer.exec.plan import Plan, TunedLoader
from loadertune.answer.reach.guard import sites_of
from loadertune.answer.set_up import CHAIN
from loadertune.findings.data import FORK_AFTER_READ
from loadertune.machine.resources import Resources
from loadertune.machine.rules import rules_for
from loadertune.remedies import used_by
from loadertune.results import Choice, Machine, Result, Workload
from loadertune.units import format_bytes, listed

logger = logging.getLogger(__name__)


def train(result: Result, arguments: list[str], warn: Callable[[str], None]) -> NoReturn:
    """Replaces this process with a Python that is given these arguments, and carries the answer."""
    command = launch.command_for(arguments, "exec")
    answers = answers_for_the_script(result)
    if os.environ.get("RANK", "0") == "0":
        for warning in warnings_about(result, answers):
            warn(warning)
    environment = launch.environment_with(launch.EXEC_VARIABLE, plan_for(answers))
    if sys.platform == "win32":
        # On Windows, exec would return to the shell at once. The console sends Ctrl-C to the script itself.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def plan_for(answers: list[CallAnswer]) -> Plan:
    """Returns what the training processes need to recognise the loaders, and to change them."""
    used = []
    loaders = []
    for answer in answers:
        is_used = answer.is_a_change and not _obstacle(answer) and not _changed_files(answer)
        if is_used:
            used.append(answer)
            logger.debug("The answer for the call at %s is %s.", answer.site.place, answer.settings)
        else:
            logger.debug("The call at %s will be left as it is, and only timed.", answer.site.place)
        for loader in answer.loaders:
            loaders.append(_tuned(loader, answer, is_used))
    return Plan(module_of(used, [CHAIN]), tuple(loaders), debug.is_enabled())


def _obstacle(answer: CallAnswer) -> str | None:
    """Names the start method or remedy of the answer that cannot be used here."""
    if not answer.is_a_change:
        return None
    is_from_elsewhere = answer.loaders[0].machine.platform != sys.platform
    context = answer.settings.multiprocessing_context
    if is_from_elsewhere and context and context not in rules_for(None, None).searched:
        return context
    for remedy in used_by(answer.settings):
        if not remedy.is_safe(answer.settings, sys.platform):
            return remedy.name
    return None


def warnings_about(result: Result, answers: list[CallAnswer]) -> Iterator[str]:
    ranks = len(result.nodes[0].ranks) if result.nodes else 1
    differences = _differences(result.machine, ranks)
    if differences:
        yield f"this machine differs from the result's: {'; '.join(differences)}. Tune again here."
    for answer in answers:
        obstacle = _obstacle(answer)
        if obstacle:
            yield f"{obstacle} is not safe here, so the loader at {answer.site.place} is left as it is."
        changed = _changed_files(answer)
        if changed and answer.is_a_change:
            yield (
                f"{listed(changed, most=3)} changed since the tuning, so the loader at {answer.site.place} is"
                " left as it is. Tune again."
            )


def _changed_files(answer: CallAnswer) -> list[str]:
    """Whole files count only for a result that does not say which code made the samples."""
    sites = [site for site in sites_of(answer) if site.checked is None]
    return call_names.changed_files(sites, Path.cwd(), must_exist=False)


def _differences(there: Machine, ranks: int) -> list[str]:
    """Says how this machine differs from the result's, which is a node with this many ranks."""
    here = Resources().machine(there.default_context, None)
    pairs = {
        "platform": (here.platform, there.rules_of),
        "processor": (here.processor, there.processor),
        "Python": (_release(platform.python_version()), _release(there.python)),
        "torch": (_release(importlib.metadata.version("torch")), _release(there.torch)),
    }
    # SLURM may hold each rank to its share of the node.
    shares = (1, ranks) if "SLURM_PROCID" in os.environ else (1,)
    if not any(n * here.cpus == there.cpus for n in shares):
        pairs["cores"] = f"{here.cpus:g}", f"{there.cpus:g}"
    if not any(0.9 * there.memory_total <= n * here.memory_total <= 1.1 * there.memory_total for n in shares):
        pairs["memory"] = format_bytes(here.memory_total), format_bytes(there.memory_total)
    shared_there = there.shared_memory_free or 0
    if here.shared_memory_free and here.shared_memory_free < shared_there / 4:
        pairs["free shared memory"] = format_bytes(here.shared_memory_free), format_bytes(shared_there)
    return [f"{name} {now}, not {then}" for name, (now, then) in pairs.items() if now != then]


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _tuned(loader: Result, answer: CallAnswer, is_used: bool) -> TunedLoader:
    workload = loader.workload
    unchanged = TunedLoader(
        site=workload.site or answer.site,
        framework=workload.framework,
        samples=workload.samples,
        batch_size=workload.batch_size,
        shuffled=workload.shuffled,
        ranks=workload.ranks,
        wait_seconds=_wait_seconds(loader.baseline, workload),
        overlap_seconds=workload.step_overlap_seconds,
    )
    if not is_used:
        return unchanged
    settings = answer.settings
    restarting = settings.but(persistent_workers=False)
    forks_anew = settings.multiprocessing_context == "fork" and not loader.baseline.settings.num_workers
    return replace(
        unchanged,
        keywords=answer.keywords,
        init_worker=answer.init_worker,
        wrap_dataset=answer.wrap_dataset,
        must_not_restart=any(f.rules_out(restarting) and not f.rules_out(settings) for f in loader.findings),
        is_unsafe_after_a_read=forks_anew
        and any(FORK_AFTER_READ.matches(finding) for finding in loader.findings),
        wait_seconds=_wait_seconds(loader.recommendation, workload),
        old_wait_seconds=unchanged.wait_seconds,
    )


def _wait_seconds(choice: Choice, workload: Workload) -> float | None:
    """Returns how long training is projected to wait for each batch."""
    if choice.projected_seconds is None:
        return None
    waiting = max(0.0, choice.projected_seconds - workload.training_seconds)
    return waiting / (workload.epochs * workload.batches)
