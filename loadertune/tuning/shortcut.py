"""Finds out what a script's own flags would do for its loaders, by running it with them."""

import time
from dataclasses import replace

from loadertune.execution.supervisor.launcher import Launcher
from loadertune.model.found import BuiltAs, Flag, FoundLoaders
from loadertune.model.messages import FindLoaders
from loadertune.model.target import Script
from loadertune.results import Result, Shortcut
from loadertune.search.bench import Listener
from loadertune.tuning import shared_line
from loadertune.tuning.setup import Tools


def arguments_for(flags: tuple[Flag, ...], result: Result) -> tuple[str, ...]:
    own, workload = vars(result.baseline.settings), result.workload
    told = None if workload.forks_several else own["multiprocessing_context"]
    own = own | {
        "multiprocessing_context": told or workload.default_context_of(result.recommendation.settings)
    }
    words: list[str] = []
    for keyword, value in result.recommendation.settings.keywords.items():
        if value != own[keyword]:
            words += next(filter(None, (f.words_for(value) for f in flags if f.keyword == keyword)), ())
    return tuple(words)


def shortcuts(
    script: Script, members: dict[int, tuple[Tools, Result]], launcher: Launcher, listener: Listener
) -> dict[int, Shortcut]:
    """By each loader's number. None at all unless the data checks out for every loader that they reach."""
    assert script.found
    first, before = script.found.training.number, script.found.built
    training = members[first][1]
    words = arguments_for(script.found.flags, training)
    if not words:
        return {}
    listener.doing(f"Running {script.name} with {' '.join(words)}")
    process = launcher.start(False)
    again = FindLoaders(replace(script, arguments=(*script.arguments, *words), found=None))
    seen = process.ask(again, time.monotonic() + script.deadline_seconds)
    process.stop()
    after = seen.built if isinstance(seen, FoundLoaders) else ()
    if [built.place for built in before] != [built.place for built in after]:
        return {}
    changed = {number: new for number, new in enumerate(after, 1) if new != before[number - 1]}
    if first not in changed or changed.keys() - members.keys():
        return {}
    found = {n: _shortcut(words, built, *members[n]) for n, built in changed.items()}
    safe = {number: shortcut for number, shortcut in found.items() if shortcut}
    if len(safe) < len(found):
        return {}
    return safe if safe[first].settings.num_workers == training.recommendation.settings.num_workers else {}


def _shortcut(words: tuple[str, ...], built: BuiltAs, tools: Tools, result: Result) -> Shortcut | None:
    runner, ours = tools.runner, result.recommendation
    if built.settings is None:
        return None
    settings = built.settings.but(
        pin_memory=built.settings.pin_memory and runner.space.can_pin,
        persistent_workers=built.settings.persistent_workers or result.workload.workers_persist,
    )
    if not (runner.forecast and ours.projected_seconds and shared_line.passes(settings, tools)):
        return None
    # The answer's own figure may come from real steps, which the forecast knows nothing of.
    theirs, best = (runner.forecast.estimate(s).projected_seconds for s in (settings, ours.settings))
    return Shortcut(words, settings, ours.projected_seconds * max(1.0, theirs / best))
