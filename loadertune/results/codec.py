"""Saved classes to JSON values and back, with the migrations that older files need."""

from typing import Any, TypeVar

import msgspec

from loadertune.results.workload import described_by_length

T = TypeVar("T")
encode = msgspec.to_builtins


def decode(kind: type[T], document: object) -> T:
    """Raises ValueError naming the field at fault. Unknown fields are ignored."""
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None


def migrate_result(document: dict[str, Any]) -> None:
    """Fills in what release 299a835 did not save. The document has not been validated yet."""
    workload = document.get("workload")
    if isinstance(workload, dict):
        _name_the_framework(workload)
        _describe_the_dataset(workload)


def _name_the_framework(workload: dict[str, Any]) -> None:
    """In that release, only one framework limited the keywords."""
    if workload.get("trainer_keywords"):
        workload.setdefault("framework", "transformers")


def _describe_the_dataset(workload: dict[str, Any]) -> None:
    """That release saved no class for a script's dataset, so `exec` has to know it by its length."""
    site = workload.get("site")
    if isinstance(site, dict):
        site.setdefault("dataset", described_by_length(workload.get("samples")))
