"""Finds out whether a script has failed by itself, or because we followed it.

We cannot simply run it under plain Python, which would change the user's files and train to the end. So it
runs once more with its files protected, but with none of the patches that follow its loaders and steps, and
only a little further than where it failed. If it gets there, the failure may still have been chance, so it
runs a third time as it first did. The cause is ours only if it then fails in the same place again.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

from loadertune.protocol.found import FoundLoaders
from loadertune.protocol.messages import FindLoaders, UserError
from loadertune.results import Failure
from loadertune.search.backend import Listener

logger = logging.getLogger(__name__)

Outcome = FoundLoaders | UserError | Failure
_EXTRA_SECONDS = 10.0
_OURS = (
    "The cause is loadertune, and not your script: it failed there twice while loadertune followed its"
    " loaders and steps, and got further when it was left alone. Name its dataset or loader instead:\n"
    "  loadertune my_module:make_loader"
)


def run_and_explain(
    request: FindLoaders, run: Callable[[FindLoaders], Outcome], listener: Listener
) -> Outcome:
    """Run the script to find its loaders. If it crashes, find out whether loadertune is the cause.

    `run` starts the script once. After a crash, the script runs again without our patches to its loaders and
    steps. If it then gets further, it runs a third time with them, and the same crash is then reported as our
    fault.
    """
    script = request.script
    first = run(request)
    if not isinstance(first, UserError) or first.crash is None:
        return first
    if first.follows_a_cut:
        return first  # We cut one of its passes short, so the caller will try again with whole passes.
    if first.failed_loader and script.is_checked:
        return first  # A loader that raises is just what a check looks for.

    listener.doing(f"{script.name} failed. Running it again, to see whether loadertune is the cause")
    deadline_seconds = min(script.deadline_seconds, 2 * first.crash.seconds + _EXTRA_SECONDS)
    briefly = replace(script, deadline_seconds=deadline_seconds)
    alone = run(FindLoaders(briefly, left_alone_past=first.crash))
    if not isinstance(alone, UserError) or not alone.got_further:
        logger.debug("The script got no further when it was left alone.")
        return first

    again = run(request)
    if isinstance(again, UserError) and again.crash and again.crash.place == first.crash.place:
        return UserError(f"{again.message}\n{_OURS}")
    logger.debug("The script did not fail in the same way again, so its first failure was chance.")
    return again
