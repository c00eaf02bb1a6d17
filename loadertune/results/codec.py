"""Saved classes to JSON values and back, with the migrations that older files need."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
encode = msgspec.to_builtins


def decode(kind: type[T], document: object) -> T:
    """Raises ValueError naming the field at fault. Unknown fields are ignored."""
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None


def migrate_result(document: dict[str, Any]) -> None:
    workload = document.get("workload")
    if isinstance(workload, dict) and workload.get("trainer_keywords"):
        workload.setdefault("framework", "transformers")  # files from 299a835 name no framework
