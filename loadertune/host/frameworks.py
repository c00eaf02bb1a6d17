"""Finds the DataLoader inside what frameworks wrap it in. None is imported unless the user's code did."""

import sys
from dataclasses import dataclass
from typing import Any, get_args

from torch.utils.data import DataLoader

from loadertune.errors import LoadertuneError
from loadertune.host.peers import first_rank_first
from loadertune.host.tracebacks import users_traceback
from loadertune.model.finding import Finding
from loadertune.model.workload import Keyword, Lightning, Site


@dataclass(frozen=True)
class Found:
    data: Any  # a dataset, or the innermost DataLoader
    findings: tuple[Finding, ...] = ()
    site: Site | None = None
    for_trainer: bool = False
    for_lightning: bool = False  # which splits a loader between the ranks itself


def makes_loaders(thing: object) -> bool:
    return hasattr(type(thing), "train_dataloader") or hasattr(type(thing), "get_train_dataloader")


def unwrap(thing: Any, name: str) -> Found:
    if makes_loaders(thing):
        return _from_maker(thing, name)
    if isinstance(thing, dict) and type(thing).__module__.startswith("datasets."):
        if "train" not in thing:
            raise LoadertuneError(f'{name} has the splits {", ".join(thing)}. Name one: {name}["..."]')
        return Found(thing["train"])
    stages = getattr(thing, "__dict__", {}).get("pipeline")
    if isinstance(stages, list) and stages and isinstance(stages[0], DataLoader):  # a WebLoader
        message = "The stages after the WebLoader's workers run in the training process, and were not timed."
        return Found(stages[0], (Finding("outer-stages", message),) * (len(stages) > 1))
    return Found(_innermost(thing))


def _innermost(thing: Any) -> Any:
    return getattr(thing, "__dict__", {}).get("base_dataloader", thing)  # accelerate's


def _from_maker(maker: Any, name: str) -> Found:
    is_trainer = hasattr(type(maker), "get_train_dataloader")
    try:
        if is_trainer:
            made = maker.get_train_dataloader()
        else:
            with first_rank_first():
                getattr(maker, "prepare_data", lambda: None)()
            getattr(maker, "setup", lambda stage: None)("fit")
            made = maker.train_dataloader()
    except Exception as error:
        raise LoadertuneError(
            f"Making {name}'s training loader failed:\n{users_traceback(error)}\n"
            "If it needs the rest of your script, use: loadertune run train.py"
        ) from None
    found = unwrap(made, name)
    if not isinstance(found.data, DataLoader):
        raise LoadertuneError(
            f"{name} gave a {type(made).__name__}, not one DataLoader. Name a function that returns one of"
            " its loaders, or use: loadertune run --loader N train.py"
        )
    return Found(found.data, found.findings, for_trainer=is_trainer, for_lightning=not is_trainer)


def trainer_keywords() -> tuple[Keyword, ...]:
    fields = sys.modules["transformers"].TrainingArguments.__dataclass_fields__
    return tuple(keyword for keyword in get_args(Keyword) if f"dataloader_{keyword}" in fields)


def lightning_in_use() -> Lightning | None:
    return next((package for package in get_args(Lightning) if package in sys.modules), None)


def is_lightnings_seeding(worker_init_fn: object) -> bool:
    return getattr(getattr(worker_init_fn, "func", None), "__name__", None) == "pl_worker_init_function"
