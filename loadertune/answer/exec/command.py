"""Starts `loadertune exec`.

It warns about what differs from the tuning, decides which answers are safe to use here, and then replaces
this process with the user's script. training.py carries on inside that script.
"""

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

# Two machines count as alike if their memory differs by no more than this share.
_MEMORY_TOLERANCE = 0.1
# Free shared memory changes all the time, so only a fall below this share of the tuning's is named.
_LEAST_SHARED_MEMORY_SHARE = 0.25


def train(result: Result, arguments: list[str], warn: Callable[[str], None]) -> NoReturn:
    """Replaces this process with a Python that runs the user's script with the result's tuned settings.

    `arguments` are the words after `loadertune exec`.
    """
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
    """Returns what the training processes need to recognise the loaders, and to change them.

    There is one answer for each call in the script that builds loaders. If an answer is unsafe here, or its
    files have been edited, its loaders keep their settings and are only timed.
    """
    used_answers = []
    loaders = []
    for answer in answers:
        is_used = answer.is_a_change and not _unsafe_part(answer) and not _changed_files(answer)
        if is_used:
            used_answers.append(answer)
            logger.debug("The answer for the call at %s is %s.", answer.site.place, answer.settings)
        else:
            logger.debug("The call at %s will be left as it is, and only timed.", answer.site.place)
        for loader_result in answer.loaders:
            tuned = _without_an_answer(loader_result, answer)
            if is_used:
                tuned = _with_the_answer(tuned, loader_result, answer)
            loaders.append(tuned)
    return Plan(module_of(used_answers, [CHAIN]), tuple(loaders), debug.is_enabled())


def _unsafe_part(answer: CallAnswer) -> str | None:
    """Returns the name of a tuned start method or remedy (extra code) that is unsafe here, or None.

    The result may have been tuned on another platform.
    """
    if not answer.is_a_change:
        return None
    is_from_another_platform = answer.loaders[0].machine.platform != sys.platform
    start_method = answer.settings.multiprocessing_context
    if is_from_another_platform and start_method:
        safe_start_methods = rules_for(None, None).searched
        if start_method not in safe_start_methods:
            return start_method
    for remedy in used_by(answer.settings):
        if not remedy.is_safe(answer.settings, sys.platform):
            return remedy.name
    return None


def warnings_about(result: Result, answers: list[CallAnswer]) -> Iterator[str]:
    """Yields a warning if this machine is not like the tuned one, and for settings that cannot be used."""
    ranks_on_a_node = 1
    if result.nodes:
        ranks_on_a_node = len(result.nodes[0].ranks)
    differences = "; ".join(_machine_differences(result.machine, ranks_on_a_node))
    if differences:
        yield f"this machine differs from the result's: {differences}. Tune again here."

    for answer in answers:
        unsafe_part = _unsafe_part(answer)
        if unsafe_part:
            yield f"{unsafe_part} is not safe here, so the loader at {answer.site.place} is left as it is."
        changed = _changed_files(answer)
        if changed and answer.is_a_change:
            yield (
                f"{listed(changed, most=3)} changed since the tuning, so the loader at {answer.site.place} is"
                " left as it is. Tune again."
            )


def _changed_files(answer: CallAnswer) -> list[str]:
    """Returns the user's files that were edited since the tuning, for a result from an earlier release.

    A newer result records which code made the samples, and matching.py compares only that code. The list is
    then empty.
    """
    sites = [site for site in sites_of(answer) if site.checked is None]
    return call_names.changed_files(sites, Path.cwd(), must_exist=False)


def _machine_differences(there: Machine, ranks_on_a_node: int) -> list[str]:
    """Returns a phrase such as "cores 8, not 64" for each way in which this machine is not the tuned one."""
    here = Resources().machine(there.default_context, None)
    torch_version = importlib.metadata.version("torch")
    # Each pair has this machine's value, and then the tuned machine's.
    pairs = {
        "platform": (here.platform, there.rules_of),
        "processor": (here.processor, there.processor),
        "Python": (_major_and_minor(platform.python_version()), _major_and_minor(there.python)),
        "torch": (_major_and_minor(torch_version), _major_and_minor(there.torch)),
    }

    # SLURM may hold each rank to its share of the node. The node is then that many times what we see.
    factors = [1]
    if "SLURM_PROCID" in os.environ:
        factors.append(ranks_on_a_node)
    if not any(factor * here.cpus == there.cpus for factor in factors):
        pairs["cores"] = (f"{here.cpus:g}", f"{there.cpus:g}")
    if not any(_is_about_as_much(factor * here.memory_total, there.memory_total) for factor in factors):
        pairs["memory"] = (format_bytes(here.memory_total), format_bytes(there.memory_total))
    shared_there = there.shared_memory_free or 0
    if here.shared_memory_free and here.shared_memory_free < _LEAST_SHARED_MEMORY_SHARE * shared_there:
        pairs["free shared memory"] = (format_bytes(here.shared_memory_free), format_bytes(shared_there))

    differences = []
    for name, (value_here, value_there) in pairs.items():
        if value_here != value_there:
            differences.append(f"{name} {value_here}, not {value_there}")
    return differences


def _is_about_as_much(memory: int, tuned_memory: int) -> bool:
    return abs(memory - tuned_memory) <= _MEMORY_TOLERANCE * tuned_memory


def _major_and_minor(version: str) -> str:
    """Returns "2.5" for "2.5.1"."""
    parts = version.split(".")
    return ".".join(parts[:2])


def _without_an_answer(loader_result: Result, answer: CallAnswer) -> TunedLoader:
    """Describes a loader for the training process to recognise and time, but to leave as it is."""
    workload = loader_result.workload
    return TunedLoader(
        site=workload.site or answer.site,
        framework=workload.framework,
        samples=workload.samples,
        batch_size=workload.batch_size,
        shuffled=workload.shuffled,
        ranks=workload.ranks,
        wait_seconds=_wait_seconds(loader_result.baseline, workload),
        overlap_seconds=workload.step_overlap_seconds,
    )


def _with_the_answer(unchanged: TunedLoader, loader_result: Result, answer: CallAnswer) -> TunedLoader:
    """Returns a loader's description with the tuned settings added, for the training process to apply.

    It also says when they stop being safe: if workers restart, or are forked after a sample was read.
    """
    settings = answer.settings
    findings = loader_result.findings
    restarting = settings.but(persistent_workers=False)
    must_not_restart = any(
        finding.rules_out(restarting) and not finding.rules_out(settings) for finding in findings
    )
    had_no_workers = not loader_result.baseline.settings.num_workers
    brings_forking = had_no_workers and settings.multiprocessing_context == "fork"
    has_a_fork_after_read_finding = any(FORK_AFTER_READ.matches(finding) for finding in findings)
    return replace(
        unchanged,
        keywords=answer.keywords,
        init_worker=answer.init_worker,
        wrap_dataset=answer.wrap_dataset,
        must_not_restart=must_not_restart,
        is_unsafe_after_a_read=brings_forking and has_a_fork_after_read_finding,
        wait_seconds=_wait_seconds(loader_result.recommendation, loader_result.workload),
        old_wait_seconds=unchanged.wait_seconds,
    )


def _wait_seconds(choice: Choice, workload: Workload) -> float | None:
    """Returns how long loading is projected to add to each training step, or None if that is unknown."""
    if choice.projected_seconds is None:
        return None
    waiting = max(0.0, choice.projected_seconds - workload.training_seconds)
    return waiting / (workload.epochs * workload.batches)
