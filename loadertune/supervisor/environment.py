"""Everything that a tuning asks of the machine that it runs on.

The stages reach processes, the clock and the platform only through this class. The tests replace it with a
simulated machine, and so run the real stages and the real decision without a clock or a process.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from loadertune.machine import resources, rules
from loadertune.results import Context, Like
from loadertune.supervisor.processes.launcher import Launcher


@dataclass(frozen=True)
class Environment:
    """The launcher of trial processes, the clock, and the platform's rules, as a tuning sees them."""

    launcher: Launcher
    clock: Callable[[], float] = time.monotonic
    # This is given the cores that we may use, and returns how many of them other programs keep busy.
    busy_cpus: Callable[[float], float] = resources.busy_cpus
    # This is given --like and --contexts, and returns the start methods to search.
    rules_for: Callable[[Like | None, tuple[Context, ...] | None], rules.Rules] = rules.rules_for
