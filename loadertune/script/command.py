"""`loadertune run`: a first look at the script, the tuning of its loaders, and what became of its files."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace

from loadertune.errors import LoadertuneError, Unsupported
from loadertune.options import Options
from loadertune.privacy import scrub, secrets_of
from loadertune.protocol.found import FoundLoaders
from loadertune.protocol.messages import FindLoaders
from loadertune.results import Failure, Finding, Result
from loadertune.script import trackers
from loadertune.script.files import statements
from loadertune.script.files.inventory import Inventory
from loadertune.script.job import ScriptJob
from loadertune.script.launcher import ScriptLauncher
from loadertune.search.backend import Listener
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.processes.launcher import Launcher, RankLost, answer_or_raise
from loadertune.supervisor.processes.output import Echo
from loadertune.supervisor.processes.ranks.group import Group, node_of_this_rank
from loadertune.supervisor.processes.ranks.launcher import rank_launcher
from loadertune.target import Script
from loadertune.units import listed

Say = Callable[[str], None]
_GRACE_SECONDS = 60.0  # the trial process keeps the deadline itself, unless native code holds it up


def run(
    options: Options, listener: Listener, echo: Echo | None, say: Say, group: Group | None
) -> Result | None:
    """With a group, only rank 0 gets a result."""
    script = options.target
    assert isinstance(script, Script)
    on_a_node = (node_of_this_rank(), group.exchange) if group else ()
    with contextlib.ExitStack() as stack:
        local = ScriptLauncher(script, echo, *on_a_node)
        launcher = stack.enter_context(rank_launcher(group, local) if group else contextlib.closing(local))
        if launcher is None:
            return None
        say(_announcement(script, local))
        ours = [str(path.resolve()) for path in (local.folder, options.study) if path]
        inventory = Inventory(local.folders.named, ignored=[*ours, *local.run_folders])

        def files() -> list[Finding]:
            stack.close()
            secrets, findings = (
                secrets_of([script], os.environ),
                statements.afterwards(inventory, local.discarded),
            )
            return [replace(finding, message=scrub(finding.message, secrets)) for finding in findings]

        try:
            result = _tune(
                options,
                replace(script, found=find_loaders(script, listener, launcher)),
                listener,
                launcher,
                local,
            )
        except LoadertuneError as error:
            said = [str(error), *(finding.message for finding in files())]
            raise LoadertuneError("\n".join(said), error.exit_code) from None
        return replace(result, findings=(*result.findings, *files()))


def _announcement(script: Script, launcher: ScriptLauncher) -> str:
    steps = "a few steps" if script.measures_step else "no step"
    return (
        f"{script.name} will really run: its set-up several times, and {steps}. Trackers are off"
        f" ({listed(trackers.NAMES, most=2)}). {statements.beforehand(launcher.folders)}"
    )


def _tune(
    options: Options, script: Script, listener: Listener, launcher: Launcher, local: ScriptLauncher
) -> Result:
    try:
        return ScriptJob.run(replace(options, target=script), listener, Environment(launcher))
    except (RankLost, Unsupported):
        raise
    except LoadertuneError:
        if not local.forget_caches():
            raise
    listener.doing("Starting again, without the files that looked like a cache")
    return ScriptJob.run(replace(options, target=script), listener, Environment(launcher))


def find_loaders(script: Script, listener: Listener, launcher: Launcher) -> FoundLoaders:
    if script.measures_step:
        listener.doing(f"Running {script.name} up to its first steps")
    else:
        listener.doing(f"Running {script.name}")
    process = launcher.start(False)
    answer = process.ask(FindLoaders(script), time.monotonic() + script.deadline_seconds + _GRACE_SECONDS)
    process.stop()
    if isinstance(answer, Failure) and answer.code == "out-of-time":
        answer = replace(answer, message="--deadline passed")
    return answer_or_raise(answer, f"While running {script.name}")
