"""A tuning's options, checked before anything starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from loadertune.errors import LoadertuneError
from loadertune.model.machine import Like
from loadertune.model.settings import Context
from loadertune.model.target import Target

SamplerName = Literal["structured", "tpe", "grid"]
DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Options:
    target: Target
    batch_size: int | Literal["default"] | None = "default"
    collate_fn: Target | None = None
    shuffle: bool = True
    epochs: int = 10
    batches: int | None = None
    step_seconds: float = 0.0
    budget_seconds: float = 60.0
    max_workers: int | None = None
    max_memory: int | None = None
    contexts: tuple[Context, ...] | None = None
    like: Like | None = None
    sampler: SamplerName = "structured"
    remedies: bool = True
    out_of_order: bool = False
    study: Path | None = None

    def __post_init__(self) -> None:
        if self.batch_size not in ("default", None):
            _require_count("--batch-size", self.batch_size, 1, " or none")
        _require_count("--epochs", self.epochs, 1)
        if self.batches is not None:
            _require_count("--batches", self.batches, 1)
        if self.max_workers is not None:
            _require_count("--max-workers", self.max_workers, 0)
        if self.budget_seconds <= 0:
            raise LoadertuneError("--budget must be more than zero, such as 60s.")
        if self.max_memory == 0:
            raise LoadertuneError("--max-memory must be more than zero, such as 8GB.")
        for context in ("",) if self.contexts == () else self.contexts or ():
            _require_one_of("--contexts", context, get_args(Context))
        if self.like is not None:
            _require_one_of("--like", self.like, get_args(Like))
        _require_one_of("--sampler", self.sampler, get_args(SamplerName))


def _require_count(option: str, value: object, least: int, otherwise: str = "") -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise LoadertuneError(f"{option} needs a whole number from {least} up{otherwise}, not {value!r}.")


def _require_one_of(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise LoadertuneError(f"{option} takes {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}.")
