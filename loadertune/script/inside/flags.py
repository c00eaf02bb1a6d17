"""Guesses, by their names, which of a script's arguments set DataLoader keywords. A later run tests that."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from loadertune.protocol.found import Flag
from loadertune.script.inside import source
from loadertune.trial import internals

_NAMES = {
    "num_workers": re.compile(r"workers?$|^(n|num)?_?(jobs|cpus?|threads)$|^nw$"),
    "persistent_workers": re.compile("persist"),
    "pin_memory": re.compile("pin_?mem"),
    "prefetch_factor": re.compile("prefetch_factor"),
    "multiprocessing_context": re.compile("multiprocessing_context"),
}
_ARGUMENT = re.compile(r"(--?|\+{0,2})([A-Za-z][\w.-]{0,79})")
_VALIDATES = re.compile(r"(^|[._-])(val|eval|test)")


def _keyword_for(name: str) -> str | None:
    last = name.lower().replace("-", "_").rpartition(".")[2].lstrip("_")
    return next((keyword for keyword in reversed(_NAMES) if _NAMES[keyword].search(last)), None)


def flags_of(parsers: list[argparse.ArgumentParser], arguments: Sequence[str]) -> tuple[Flag, ...]:
    """The likeliest come first. Call it from within the script, whose stack holds its Hydra config."""
    found = [*_of_argparse(parsers), *_of_hydra(), *_of_the_command(arguments)]
    found = [flag for flag in dict.fromkeys(found) if _ARGUMENT.fullmatch(flag.name)]
    return tuple(sorted(found, key=lambda flag: (bool(_VALIDATES.search(flag.name)), flag.is_a_guess)))


def _of_argparse(parsers: list[argparse.ArgumentParser]) -> Iterator[Flag]:
    for action in (action for parser in parsers for action in internals.actions_of(parser)):
        names = action.option_strings
        if not names or not (keyword := next(filter(None, map(_keyword_for, (action.dest, *names))), None)):
            continue
        if isinstance(action, argparse.BooleanOptionalAction):
            yield from (Flag(keyword, name, switches=not name.startswith("--no-")) for name in names)
        elif action.nargs == 0:
            yield Flag(keyword, names[0], switches=not re.match(r"-+(no|disable)", names[0]))
        else:
            is_a_guess = keyword == "num_workers" and "work" not in " ".join((action.dest, *names))
            yield Flag(keyword, names[0], is_a_guess=is_a_guess)


def _of_hydra() -> Iterator[Flag]:
    omegaconf: Any = sys.modules.get("omegaconf")
    ours = [frame for frame in source.frames() if source.package_of(frame) == "hydra"]
    configs = (frame.f_locals.get("task_cfg") for frame in ours)
    for config in (config for config in configs if config is not None):
        for key in _keys(omegaconf.OmegaConf.to_container(config)):
            if keyword := _keyword_for(key):
                yield Flag(keyword, key, is_a_guess=keyword == "num_workers" and "work" not in key)


def _keys(config: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    """Yields the config's dotted keys, but not those whose value only refers to another key."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")
        elif "${" not in str(value):
            yield f"{prefix}{key}"


def _of_the_command(arguments: Sequence[str]) -> Iterator[Flag]:
    """For any other parser, if the user gave the worker count."""
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        if (equals or name.startswith("-")) and _keyword_for(name) == "num_workers":
            yield Flag("num_workers", name.lstrip("+"), is_a_guess=True)
