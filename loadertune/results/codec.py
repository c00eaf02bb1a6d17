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


def migrate_result(document: dict[str, Any]) -> dict[str, Any]:
    """Fills in what the first release did not save, and returns the saved workload.

    The document has not been validated yet, so a workload that is no mapping counts as an empty one.
    """
    workload = document.get("workload")
    if not isinstance(workload, dict):
        return {}
    # That release saved no class for a script's dataset, so `exec` has to know it by its length.
    site = workload.get("site")
    if isinstance(site, dict):
        site.setdefault("dataset", described_by_length(workload.get("samples")))
    return workload
