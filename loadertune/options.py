"""Declares and parses a tuning's options.

Each option is one field of `Options`, with its parser and its help. The command line and `tune()` both read
that class, so they cannot disagree.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from loadertune.errors import LoadertuneError
from loadertune.findings import table
from loadertune.results import CONTEXTS, Context, Like
from loadertune.target import PickledObject, Source, Target, parse_target
from loadertune.units import parse_duration, parse_size

SamplerName = Literal["structured", "tpe", "grid"]
# A parser takes a value as the user wrote it, and the flag to name if that value is bad.
Parser = Callable[[Any, str], Any]

DEFAULT_BATCH_SIZE = 32
DEFAULT_EPOCHS = 10
AUTO_BUDGET_SECONDS = 60.0

# These are the titles of the panels in --help.
RUN = "Your run"
LIMITS = "Limits"
SEARCH = "Search"


def count(least: int, otherwise: str = "") -> Parser:
    """Return a parser for whole numbers from `least` up. Its error adds `otherwise`, such as " or none"."""

    def parse(value: object, flag: str) -> int:
        if not isinstance(value, int) or isinstance(value, bool) or value < least:
            raise LoadertuneError(f"{flag} needs a whole number from {least} up{otherwise}, not {value!r}.")
        return value

    return parse


def _one_of(*choices: str) -> Parser:
    """Return a parser that accepts only these values, and lists them in its error."""

    def parse(value: object, flag: str) -> object:
        if value not in choices:
            all_but_the_last = ", ".join(choices[:-1])
            raise LoadertuneError(f"{flag} takes {all_but_the_last} or {choices[-1]}, not {value!r}.")
        return value

    return parse


def _batch_size(value: Any, flag: str) -> Any:
    """Parse a batch size. "none" gives None, for a dataset that makes its own batches."""
    if str(value).lower() == "none":
        return None
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    parse = count(1, " or none")
    return parse(value, flag)


def _function(value: Any, flag: str) -> Any:
    """Parse the MODULE:NAME of a function. A value that is not a string is returned as it is."""
    if isinstance(value, str):
        return parse_target(value, flag)
    return value


def _budget(value: Any, flag: str) -> float | None:
    """Parse a time budget such as "60s" into seconds. "auto" gives None."""
    if str(value).strip().lower() == "auto":
        return None
    seconds = parse_duration(value, flag, " (or auto)")
    if seconds == 0:
        raise LoadertuneError(f"{flag} must be more than zero, such as 60s.")
    return seconds


def _memory(value: Any, flag: str) -> int:
    """Parse a size such as "8GB" into bytes, and reject zero."""
    size = parse_size(value, flag)
    if not size:
        raise LoadertuneError(f"{flag} must be more than zero, such as 8GB.")
    return size


def _cache_folder(value: Any, flag: str) -> str:
    """Check that a cache could be written to this folder, and return its absolute path.

    The user's home is written as "~", because the path is printed in the snippet, which others may run.
    """
    if not os.fspath(value):
        raise LoadertuneError(f"{flag} needs a folder, such as /scratch/cache.")
    folder = Path(os.path.abspath(os.path.expanduser(value)))
    existing = nearest_existing(folder)
    if not os.path.isdir(existing):
        raise LoadertuneError(f"{flag} needs a folder, and {existing} is a file.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise LoadertuneError(f"{flag} needs a folder that you may write to, and {existing} is not one.")
    home = os.path.expanduser("~")
    if folder.is_relative_to(home) and home != os.sep:
        return str("~" / folder.relative_to(home))
    return str(folder)


def nearest_existing(path: Path) -> Path:
    """Return the path itself, or else the nearest folder above it that exists."""
    while not os.path.exists(path) and path != path.parent:
        path = path.parent
    return path


def _device(value: Any, flag: str) -> str:
    """Check that the value has the form of a torch device, such as cuda:3, and return it as a string."""
    if not re.fullmatch(r"cpu|(?!cpu)[a-z]+(:(0|[1-9]\d?))?", str(value)):
        raise LoadertuneError(f"{flag} needs a name such as cuda, cuda:3, mps or cpu, not {value!r}.")
    return str(value)


def _contexts(value: Any, flag: str) -> tuple[Context, ...]:
    """Parse one or more start methods, given as a sequence or as text such as "fork,spawn"."""
    names = value
    if isinstance(value, str):
        names = [name.strip() for name in value.split(",") if name.strip()]
    if not names:
        names = [""]  # The parser rejects this, with a message that lists the start methods.
    parse = _one_of(*CONTEXTS)
    return tuple(parse(name, flag) for name in names)


def _codes(value: Any, flag: str) -> tuple[str, ...]:
    """Parse the finding codes of --allow, given as one text or several, each of which may have commas."""
    texts = value or ()
    if isinstance(value, str):
        texts = [value]
    codes = []
    for text in texts:
        parse = _one_of(*table.allowable_codes())
        for code in str(text).split(","):
            codes.append(parse(code.strip(), flag))
    return tuple(codes)


def _option(default: object, parse: Parser, panel: str, metavar: str, text: str) -> Any:
    """Return a field of `Options` that also holds its parser, and its panel, placeholder and help text."""
    return field(default=default, metadata={"parse": parse, "panel": panel, "metavar": metavar, "help": text})


def _switch(default: bool, panel: str, text: str) -> Any:
    """Return a field of `Options` that is on or off. Its flag takes no value, and reverses the default."""
    return _option(default, lambda value, _: bool(value), panel, "", text)


_SAMPLER = _one_of(*get_args(SamplerName))


@dataclass(frozen=True)
class Options:
    """The parsed options of one tuning or check. Use `parse_options` to make them from user input."""

    target: Source
    batch_size: int | Literal["default"] | None = _option(
        "default", _batch_size, RUN, "N|none", "32 unless given; never tuned."
    )
    collate_fn: Target | PickledObject | None = _option(
        None, _function, RUN, "MODULE:NAME", "Your collate function."
    )
    shuffle: bool = _switch(True, RUN, "Read a map-style dataset in order.")
    epochs: int = _option(DEFAULT_EPOCHS, count(1), RUN, "N", "The run to optimise for; 10 unless given.")
    batches: int | None = _option(None, count(1), RUN, "N", "Batches in an epoch, if not all.")
    step_time: float = _option(0.0, parse_duration, RUN, "TIME", "The training step, such as 50ms.")
    ranks: int = _option(1, count(1), RUN, "N", "Training processes on this machine.")
    device: str | None = _option(None, _device, RUN, "NAME", "Where batches go: cuda:3, mps or cpu.")
    budget: float | None = _option(
        None,
        _budget,
        LIMITS,
        "TIME|auto",
        "The most time to spend. auto is 60s, or up to 10 minutes if needed.",
    )
    max_workers: int | None = _option(None, count(0), LIMITS, "N", "The most workers to try.")
    max_memory: int | None = _option(
        None, _memory, LIMITS, "SIZE", "For all loading on a machine, such as 8GB."
    )
    contexts: tuple[Context, ...] | None = _option(
        None, _contexts, LIMITS, "A,B", "Any of fork,forkserver,spawn."
    )
    like: Like | None = _option(
        None, _one_of(*get_args(Like)), SEARCH, "OS", "Search under macos or windows rules."
    )
    sampler: SamplerName = _option(
        "structured", _SAMPLER, SEARCH, "NAME", "structured (the default), tpe or grid."
    )
    remedies: bool = _switch(True, SEARCH, "Keywords only, no set-up lines.")
    wrap: bool = _switch(False, SEARCH, "Also try threads and other wrappers.")
    cache: int | None = _option(
        None, _memory, SEARCH, "SIZE", "Also try keeping decoded data, in this much room."
    )
    cache_dir: str | None = _option(
        None, _cache_folder, SEARCH, "FOLDER", "Keep that cache on a local disk, not in memory."
    )
    out_of_order: bool = _switch(False, SEARCH, "Also try in_order=False.")
    allow: tuple[str, ...] = _option(
        (), _codes, SEARCH, "CODE", "Accept a finding: it then rules nothing out."
    )
    study: Path | None = _option(
        None, lambda value, _: Path(value), SEARCH, "FILE", "Keep trials here, and resume from them."
    )
    workers: int | None = None  # `check` tests this count in place of the loader's own.
    # These are the options that the user gave, by name, each as it was written.
    given: tuple[tuple[str, object], ...] = field(default=(), compare=False)


OPTIONS = {option.name: option for option in fields(Options) if option.metadata}

# `check` takes these. The others steer a search, or describe what only a timing needs.
CHECK_OPTIONS = (
    *("batch_size", "collate_fn", "shuffle", "epochs", "batches", "step_time"),
    *("ranks", "like", "budget", "allow"),
)


def flag_of(name: str) -> str:
    """Return an option's command-line flag. A switch that is on by default gets a --no-... flag."""
    flag = name.replace("_", "-")
    if OPTIONS[name].default is True:
        return f"--no-{flag}"
    return f"--{flag}"


def parse_options(target: str | Source, workers: int | None = None, **given: Any) -> Options:
    """Parse the options as the user wrote them, such as step_time="50ms".

    Raise an error that names the flag if a value is bad, or if two options contradict each other.
    """
    parsed: dict[str, Any] = {}
    written = []
    for name, value in given.items():
        option = OPTIONS[name]
        is_the_default = type(value) is type(option.default) and value == option.default
        if is_the_default:
            continue
        parse = option.metadata["parse"]
        parsed[name] = parse(value, flag_of(name))
        if parsed[name] != option.default:
            written.append((name, value))
    parsed["given"] = tuple(written)
    if workers is not None:
        parse_count = count(0)
        parsed["workers"] = parse_count(workers, "--workers")
    if isinstance(target, str):
        target = parse_target(target)
    options = Options(target, **parsed)
    _reject_contradictions(options)
    return options


def _reject_contradictions(options: Options) -> None:
    """Raise an error if options were given that do not make sense together."""
    if options.cache_dir is not None and options.cache is None:
        raise LoadertuneError("--cache-dir needs a size too. Add one, such as --cache 100GB.")
    if (options.wrap or options.cache) and not options.remedies:
        raise LoadertuneError(
            "--wrap and --cache add code, and --no-remedies searches keywords only. Drop one."
        )
    if options.like == "macos" and options.device not in (None, "cpu", "mps"):
        raise LoadertuneError(f"A Mac has no {options.device}. Drop --device or --like macos.")
