"""Finds out what a script's own flags would do for its loaders.

A flag is only guessed from its name. So the script's set-up runs once more with the flags, and they are
offered only if the training loader got its worker count, and the data is right in every loader that changed.
"""

import logging
import time
from dataclasses import replace

from loadertune.answer.calls import answers_of
from loadertune.answer.flags import arguments_for
from loadertune.protocol.found import BuiltAs, FoundLoaders
from loadertune.protocol.messages import FindLoaders
from loadertune.results import Result, Shortcut
from loadertune.search.backend import Listener
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.processes.launcher import Launcher
from loadertune.target import Script

logger = logging.getLogger(__name__)


def script_flags(
    script: Script, loaders: dict[int, tuple[LoaderTuning, Result]], launcher: Launcher, listener: Listener
) -> dict[int, Shortcut]:
    """Try the script's own flags, such as `--workers 4`, as a way to get the best settings without an edit.

    `loaders` maps each tuned loader's number to its tuning and result. Return the settings that the flags
    gave each loader that they changed, by number. The dict is empty if the flags should not be suggested.
    """
    assert script.found
    training_number = script.found.training.number
    _, training = loaders[training_number]
    arguments = arguments_for(answers_of(training)[0], training.baseline.settings, script.found.flags)
    if not arguments:
        logger.debug("The script has no flag for any keyword that the answer changes.")
        return {}

    listener.doing(f"Running {script.name} with {' '.join(arguments)}")
    changed = _loaders_changed_by(arguments, script, launcher)
    if training_number not in changed:
        logger.debug("The flags are not offered, since they were not seen to change the training loader.")
        return {}
    if changed.keys() - loaders.keys():
        logger.debug("The flags are not offered, since they change a loader that was not tuned.")
        return {}

    found = {}
    for number, built in changed.items():
        tuning, result = loaders[number]
        shortcut = _checked_shortcut(arguments, built, tuning, result)
        if shortcut is None:
            logger.debug(
                "The flags are not offered, since loader %d was not shown to be safe with them.", number
            )
            return {}
        found[number] = shortcut
    if found[training_number].settings.num_workers != training.recommendation.settings.num_workers:
        logger.debug("The flags are not offered, since the training loader got another worker count.")
        return {}
    return found


def _loaders_changed_by(arguments: tuple[str, ...], script: Script, launcher: Launcher) -> dict[int, BuiltAs]:
    """Run the script's set-up with extra arguments, and return the loaders that changed, by number.

    The dict is empty if the script fails, or if it builds its loaders at other lines than before.
    """
    assert script.found
    with_flags = replace(script, arguments=(*script.arguments, *arguments), found=None)
    request = FindLoaders(replace(with_flags, needs_whole_passes=script.found.needs_whole_passes))
    process = launcher.start(file_system_sharing=False)
    reply = process.ask(request, time.monotonic() + script.deadline_seconds)
    process.stop()
    if not isinstance(reply, FoundLoaders):
        return {}
    before = script.found.built
    if [built.place for built in before] != [built.place for built in reply.built]:
        return {}
    changed = {}
    for number, (old, new) in enumerate(zip(before, reply.built, strict=True), start=1):
        if new != old:
            changed[number] = new
    return changed


def _checked_shortcut(
    arguments: tuple[str, ...], built: BuiltAs, tuning: LoaderTuning, result: Result
) -> Shortcut | None:
    """Check a loader's data with the settings that the script's flags gave it, and estimate its run.

    Return the flags with those settings and that time, or None if the data was not shown to be right.
    """
    runner = tuning.runner
    recommendation = result.recommendation
    if built.settings is None or not runner.forecast or not recommendation.projected_seconds:
        return None
    settings = built.settings.but(
        pin_memory=built.settings.pin_memory and runner.space.can_pin,
        persistent_workers=built.settings.persistent_workers or result.workload.workers_persist,
    )
    if not tuning.check_late(settings):
        return None
    raced = result.estimate_of(settings)
    if raced and raced.real_steps:
        return Shortcut(arguments, settings, raced.projected_seconds)
    # The answer's time may come from real steps, which the forecast does not know. So only its ratio is used.
    with_flags = runner.forecast.estimate(settings).projected_seconds
    with_the_answer = runner.forecast.estimate(recommendation.settings).projected_seconds
    slowdown = max(1.0, with_flags / with_the_answer)
    return Shortcut(arguments, settings, recommendation.projected_seconds * slowdown)
