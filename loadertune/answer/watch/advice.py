"""Works out the command that would tune a watched script."""

import math
import os

from loadertune.answer.watch.summary import LoaderTotal, Rank
from loadertune.privacy import scrubbed_arguments
from loadertune.report.next_steps import as_typed
from loadertune.target import Script

_PYTHON_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")


def script_of(python_arguments: list[str]) -> Script | None:
    """Returns the script or module that these arguments of `python` run, or None for `-c` and the like."""
    words = list(python_arguments)
    while words:
        word = words.pop(0)
        if word in _PYTHON_OPTIONS_WITH_A_VALUE:
            del words[:1]
        elif not word.startswith("-"):
            return Script(word, is_module=False, arguments=tuple(words))
        elif word.startswith(("-W", "-X", "--")):
            continue
        else:
            # One word may hold several options and a value, as `-um` and `-mtrain` do.
            switches, has_module, name = word.partition("m")
            if word == "-" or "c" in switches:
                return None
            if has_module:
                name = name or words.pop(0)
                return Script(name, is_module=True, arguments=tuple(words))
    return None


def how_to_tune(ranks: list[Rank], worst: LoaderTotal) -> tuple[str, str]:
    """Returns a sentence, and the `loadertune` command that it introduces, which would tune this script.

    `ranks` are the watched training processes, with the slowest first. `worst` is the loader that took
    longest on that one.
    """
    # Lightning starts its other ranks with changed arguments, so the first rank's are used.
    first_rank = min(ranks, key=lambda rank: rank.number)
    process = first_rank.records[0].description
    script = script_of(process.python_arguments)

    if script is None or process.is_multiprocessing_child:
        words = ["loadertune", "MODULE:FUNCTION"]
        world_size = max(process.world_size, len(ranks))
        if world_size > 1:
            words += ["--ranks", str(world_size)]
        place = worst.with_most_batches.description.identity.place
        sentence = (
            "`loadertune run` cannot follow training that starts in this way. To tune it, name a function"
            f" that returns the loader at {place}:"
        )
        return sentence, as_typed(words)

    words = [*_launcher(process.world_size, len(ranks)), "loadertune", "run"]
    if _needs_naming(worst, ranks[0]):
        words += ["--loader", worst.with_most_batches.description.identity.place]
    if script.is_module:
        words.append("-m")
    words.append(script.name)
    words += scrubbed_arguments(script, os.environ)  # The report may end up in a public CI log.

    if process.world_size > len(ranks):
        return "To tune it, add your rendezvous options, and run this on each node:", as_typed(words)
    return "To tune it:", as_typed(words)


def _launcher(world_size: int, ranks_here: int) -> list[str]:
    """Returns the words before `loadertune run` that start as many ranks as the watched run had."""
    if world_size == 1:
        return []
    words = ["torchrun"]
    if world_size > ranks_here:
        words += ["--nnodes", str(math.ceil(world_size / ranks_here))]
    return [*words, "--nproc-per-node", str(min(ranks_here, world_size)), "-m"]


def _needs_naming(worst: LoaderTotal, rank: Rank) -> bool:
    """Returns True if the suggested `loadertune run` command needs `--loader` to tune the slowest loader.

    `run` tunes the training and validation loaders by itself. An unshuffled loader that is first read only
    after all others are done with, such as a test loader, is neither. `--loader` can name it only if the
    user's own line builds it (`is_built_directly`), and builds no other.
    """
    description = worst.with_most_batches.description
    others = [record for record in rank.records if record.description.identity != description.identity]
    if not others or not description.is_built_directly or description.identity.is_shuffled:
        return False
    if any(other.description.identity.place == description.identity.place for other in others):
        return False
    return all(other.last_used_at <= worst.with_most_batches.first_used_at for other in others)
