"""Guesses from their names which of a script's command-line flags set DataLoader keywords.

For example, `--workers` probably sets `num_workers`. A later run of the script tests each guess.
"""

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
    """Return the DataLoader keyword that a flag or a config key of this name seems to set, if any."""
    normalized = name.lower().replace("-", "_")
    last_part = normalized.rpartition(".")[2].lstrip("_")
    # `num_workers` is tried last, since its pattern also matches "persistent_workers".
    for keyword in reversed(_NAMES):
        if _NAMES[keyword].search(last_part):
            return keyword
    return None


def _first_keyword_for(names: Sequence[str]) -> str | None:
    """Return the DataLoader keyword that the first recognized one of an option's names seems to set."""
    for name in names:
        keyword = _keyword_for(name)
        if keyword:
            return keyword
    return None


def flags_of(parsers: list[argparse.ArgumentParser], arguments: Sequence[str]) -> tuple[Flag, ...]:
    """Return the script's flags that seem to set DataLoader keywords, with the likeliest first.

    Call this from within the running script, since its Hydra config is found on the stack.
    """
    found: list[Flag] = []
    for parser in parsers:
        for action in internals.actions_of(parser):
            found += _flags_of_an_action(action)
    found += _flags_of_hydra()
    found += _flags_in_the_command(arguments)

    distinct = dict.fromkeys(found)
    well_formed = [flag for flag in distinct if _ARGUMENT.fullmatch(flag.name)]
    return tuple(sorted(well_formed, key=_unlikeliness))


def _unlikeliness(flag: Flag) -> tuple[bool, bool]:
    """Return a sort key that puts flags for validation last, and guesses after the flags that are clear."""
    is_for_validation = bool(_VALIDATES.search(flag.name))
    return is_for_validation, flag.is_a_guess


def _flags_of_an_action(action: argparse.Action) -> Iterator[Flag]:
    """Yield the flags of one argparse option, if its name suggests that it sets a DataLoader keyword."""
    options = action.option_strings
    if not options:
        return
    all_names = (action.dest, *options)
    keyword = _first_keyword_for(all_names)
    if keyword is None:
        return

    if isinstance(action, argparse.BooleanOptionalAction):
        for option in options:
            yield Flag(keyword, option, switches=not option.startswith("--no-"))
    elif action.nargs == 0:
        switches_off = re.match(r"-+(no|disable)", options[0])
        yield Flag(keyword, options[0], switches=not switches_off)
    else:
        # A name such as `--jobs` or `--threads` could mean something else.
        is_a_guess = keyword == "num_workers" and "work" not in " ".join(all_names)
        yield Flag(keyword, options[0], is_a_guess=is_a_guess)


def _flags_of_hydra() -> Iterator[Flag]:
    """Yield a flag for each key of the running script's Hydra config that seems to set a keyword."""
    omegaconf: Any = sys.modules.get("omegaconf")
    hydras_frames = [frame for frame in source.frames() if source.package_of(frame) == "hydra"]
    for frame in hydras_frames:
        config = frame.f_locals.get("task_cfg")
        if config is None:
            continue
        as_a_dict = omegaconf.OmegaConf.to_container(config)
        for key in _keys(as_a_dict):
            keyword = _keyword_for(key)
            if keyword:
                is_a_guess = keyword == "num_workers" and "work" not in key
                yield Flag(keyword, key, is_a_guess=is_a_guess)


def _keys(config: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    """Yield the config's dotted keys, but not those whose value only refers to another key."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")
        elif "${" not in str(value):
            yield f"{prefix}{key}"


def _flags_in_the_command(arguments: Sequence[str]) -> Iterator[Flag]:
    """Yield the arguments that the user typed which seem to set the number of workers.

    This covers scripts that use neither argparse nor Hydra.
    """
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        if (equals or name.startswith("-")) and _keyword_for(name) == "num_workers":
            yield Flag("num_workers", name.lstrip("+"), is_a_guess=True)
