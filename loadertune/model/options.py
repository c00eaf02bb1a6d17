"""A tuning's options, checked before anything starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast, get_args

from loadertune.errors import LoadertuneError
from loadertune.model.machine import Like
from loadertune.model.settings import Context
from loadertune.model.target import Parcel, Source, Target, parse_target
from loadertune.model.units import parse_duration, parse_size

SamplerName = Literal["structured", "tpe", "grid"]
DEFAULT_BATCH_SIZE = 32
AUTO_BUDGET_SECONDS = 60.0


@dataclass(frozen=True)
class Options:
    target: Source
    batch_size: int | Literal["default"] | None = "default"
    collate_fn: Target | Parcel | None = None
    shuffle: bool = True
    epochs: int = 10
    batches: int | None = None
    step_seconds: float = 0.0
    budget_seconds: float = AUTO_BUDGET_SECONDS
    budget_extends: bool = False  # --budget auto
    max_workers: int | None = None
    max_memory: int | None = None
    contexts: tuple[Context, ...] | None = None
    like: Like | None = None
    sampler: SamplerName = "structured"
    remedies: bool = True
    out_of_order: bool = False
    study: Path | None = None
    ranks: int = 1

    def __post_init__(self) -> None:
        if self.batch_size not in ("default", None):
            require_count("--batch-size", self.batch_size, 1, " or none")
        require_count("--epochs", self.epochs, 1)
        require_count("--ranks", self.ranks, 1)
        if self.batches is not None:
            require_count("--batches", self.batches, 1)
        if self.max_workers is not None:
            require_count("--max-workers", self.max_workers, 0)
        if self.budget_seconds <= 0:
            raise LoadertuneError("--budget must be more than zero, such as 60s.")
        if self.max_memory == 0:
            raise LoadertuneError("--max-memory must be more than zero, such as 8GB.")
        for context in ("",) if self.contexts == () else self.contexts or ():
            _require_one_of("--contexts", context, get_args(Context))
        if self.like is not None:
            _require_one_of("--like", self.like, get_args(Like))
        _require_one_of("--sampler", self.sampler, get_args(SamplerName))


def parse_options(
    target: str | Source,
    *,
    collate_fn: str | Parcel | None = None,
    step_time: str | float = 0.0,
    budget: str | float = "auto",
    max_memory: str | int | None = None,
    contexts: str | Sequence[str] | None = None,
    **plain: Any,
) -> Options:
    """From the options as people write them. The plain ones need no parsing."""
    if isinstance(contexts, str):
        contexts = [name.strip() for name in contexts.split(",") if name.strip()]
    is_auto = str(budget).strip().lower() == "auto"
    return Options(
        target=parse_target(target) if isinstance(target, str) else target,
        collate_fn=parse_target(collate_fn, "--collate-fn") if isinstance(collate_fn, str) else collate_fn,
        step_seconds=parse_duration(step_time, "--step-time"),
        budget_seconds=AUTO_BUDGET_SECONDS if is_auto else parse_duration(budget, "--budget", " (or auto)"),
        budget_extends=is_auto,
        max_memory=None if max_memory is None else parse_size(max_memory, "--max-memory"),
        contexts=None if contexts is None else cast(Any, tuple(contexts)),
        **plain,
    )


def require_count(option: str, value: object, least: int, otherwise: str = "") -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise LoadertuneError(f"{option} needs a whole number from {least} up{otherwise}, not {value!r}.")


def _require_one_of(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise LoadertuneError(f"{option} takes {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}.")
