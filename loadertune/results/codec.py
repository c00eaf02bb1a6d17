"""Converts the saved classes to JSON values and back, and migrates the files of older releases."""

from typing import Any, TypeVar

import msgspec

from loadertune.results.workload import described_by_length

T = TypeVar("T")
encode = msgspec.to_builtins


def decode(kind: type[T], document: object) -> T:
    """Convert JSON values to the class `kind`, ignoring unknown fields.

    Raise a ValueError that names the field if a value is missing or has the wrong type.
    """
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None


def migrate_result(document: dict[str, Any]) -> dict[str, Any]:
    """Add to a result's JSON, in place, what the first release did not save. Return its workload's JSON.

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
