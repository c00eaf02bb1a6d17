"""Dataclasses to JSON values and back. Decoding checks every value against its annotation."""

import dataclasses
import functools
import types
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")
_LARGEST = 1e30  # also rules out NaN and infinity, which Python's JSON reader accepts


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    return value


def decode(kind: type[T], value: object) -> T:
    """Raises ValueError naming the field at fault. Unknown fields are ignored."""
    return cast(T, _decode(kind, value, ""))


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)


def _decode(kind: Any, value: object, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, where)
    if origin in (Union, types.UnionType):
        return _decode_union(arguments, value, where)
    if origin is tuple and isinstance(value, list):
        kinds = [arguments[0]] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(_decode(kinds[i], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if origin is Literal and value in arguments:
        return value
    if kind in (int, float) and type(value) in (int, kind):
        if 0 <= cast(float, value) < _LARGEST:
            return kind(value)
    elif type(value) is kind:
        return value
    raise ValueError(f"{where.lstrip('.') or 'the top level'} cannot be {value!r:.40}")


def _decode_union(kinds: tuple[Any, ...], value: object, where: str) -> Any:
    errors = []
    for kind in kinds:
        try:
            return _decode(kind, value, where)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _decode_fields(kind: Any, value: dict[str, object], where: str) -> Any:
    fields = {}
    for field in dataclasses.fields(kind):
        if field.name in value:
            fields[field.name] = _decode(_hints(kind)[field.name], value[field.name], f"{where}.{field.name}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{where}.{field.name} is missing".lstrip("."))
    return kind(**fields)
