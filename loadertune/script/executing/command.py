"""Compares this machine with the result's, and then becomes `python SCRIPT ARGS`."""

import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from loadertune.model.units import format_bytes, listed
from loadertune.remedies import used_by
from loadertune.results import Choice, Machine, Result
from loadertune.script import calls
from loadertune.script.answers import CHAIN, Answer, answers_of, module_of
from loadertune.script.executing.plan import VARIABLE, Plan, TunedLoader
from loadertune.system.resources import Resources
from loadertune.system.rules import rules_for


def train(result: Result, arguments: list[str], warn: Callable[[str], None]) -> NoReturn:
    """`arguments` are Python's."""
    answers = answers_of(result)
    usable = [answer for answer in answers if not _obstacle(answer)]
    if os.environ.get("RANK", "0") == "0":
        for warning in warnings_about(result, answers):
            warn(warning)
    module = module_of(usable, [CHAIN])
    loaders = (_tuned(own, answer, answer in usable) for answer in answers for own in answer.loaders)
    plan = Plan(sys.prefix, module, tuple(loaders))
    paths = filter(None, (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, VARIABLE: plan.packed(), "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *arguments]
    if sys.platform == "win32":  # its exec would return to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the script itself
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _obstacle(answer: Answer) -> str | None:
    """What in an answer from another platform is missing here, or unsafe."""
    settings, machine = answer.settings, answer.loaders[0].machine
    context = settings.multiprocessing_context
    if not answer.is_a_change or machine.platform == sys.platform:
        return None
    if context and context not in rules_for(None, None).searched:
        return context
    return next((r.name for r in used_by(settings) if not r.is_safe(settings, sys.platform)), None)


def warnings_about(result: Result, answers: list[Answer]) -> Iterator[str]:
    ranks = len(result.nodes[0].ranks) if result.nodes else 1
    if differences := list(_differences(result.machine, ranks)):
        yield f"this machine differs from the result's: {'; '.join(differences)}. Tune again here."
    for answer in answers:
        if obstacle := _obstacle(answer):
            yield f"{obstacle} is not safe here, so the loader at {answer.site.place} is left as it is."
    if changed := calls.changed_files((answer.site for answer in answers), Path.cwd(), must_exist=False):
        yield f"{listed(changed, most=3)} changed since the tuning. If the dataset did, tune again."


def _differences(there: Machine, ranks: int) -> Iterator[str]:
    """`there` is a node, whose `ranks` a scheduler may each hold to a share."""
    here = Resources().machine(there.default_context, None)
    shares = (1, ranks) if "SLURM_PROCID" in os.environ else (1,)
    pairs = {
        "platform": (here.platform, there.rules_of),
        "processor": (here.processor, there.processor),
        "Python": (_release(platform.python_version()), _release(there.python)),
        "torch": (_release(importlib.metadata.version("torch")), _release(there.torch)),
    }
    if not any(n * here.cpus == there.cpus for n in shares):
        pairs["cores"] = f"{here.cpus:g}", f"{there.cpus:g}"
    if not any(0.9 * there.memory_total <= n * here.memory_total <= 1.1 * there.memory_total for n in shares):
        pairs["memory"] = format_bytes(here.memory_total), format_bytes(there.memory_total)
    if (shared := here.shared_memory_free) and shared < (there.shared_memory_free or 0) / 4:
        pairs["free shared memory"] = format_bytes(shared), format_bytes(there.shared_memory_free or 0)
    return (f"{name} {now}, not {then}" for name, (now, then) in pairs.items() if now != then)


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _tuned(loader: Result, answer: Answer, is_usable: bool) -> TunedLoader:
    workload, changes = loader.workload, is_usable and answer.is_a_change

    def wait_seconds(choice: Choice) -> float | None:
        run = choice.projected_seconds
        return run and max(0.0, run - workload.training_seconds) / (workload.epochs * workload.batches)

    return TunedLoader(
        workload.site or answer.site,
        workload.framework,
        workload.samples,
        workload.batch_size,
        workload.shuffled,
        workload.ranks,
        answer.keywords if changes else {},
        answer.init_worker if changes else None,
        answer.wrap_dataset if changes else None,
        wait_seconds(loader.recommendation if changes else loader.baseline),
        wait_seconds(loader.baseline) if changes else None,
    )
