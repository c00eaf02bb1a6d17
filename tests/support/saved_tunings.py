"""Puts tunings into the state folder without tuning anything, using results that were recorded."""

from dataclasses import replace
from pathlib import Path

from helpers import FIXTURES
from recorded_results import LINUX, MAC

from loadertune.history import store
from loadertune.options import parse_options
from loadertune.report import files
from loadertune.target import Script

OF_A_SCRIPT = files.load(FIXTURES / "result-1-script.json")


def write_project(folder, topic="photos"):
    """Create a folder with two scripts and a dataset's module, whose lines all depend on the topic."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("train", "evaluate", "data"):
        lines = ["import torch"]
        for number in range(10):
            lines.append(f"{name}_{topic}_{number} = {number}")
        Path(folder, f"{name}.py").write_text("\n".join(lines) + "\n")
    return folder


def recorded_result_for(options):
    """Return a recorded result of the kind that these options would give."""
    if not isinstance(options.target, Script):
        return MAC if options.like else LINUX
    return replace(OF_A_SCRIPT, machine=replace(OF_A_SCRIPT.machine, like=options.like))


def save(target, ranks=1, interrupted=False, **given):
    """Save a tuning of a TARGET or a Script, as if it had just ended in the current folder."""
    options = replace(parse_options(target, **given), ranks=ranks)
    result = replace(recorded_result_for(options), interrupted=interrupted)
    return store.save(result, options)


def save_script(name="train.py", *arguments, **more):
    """Save a tuning of a script with these arguments."""
    return save(Script(name, arguments=arguments), **more)
