"""Typed message properties: checking, sizing, and their JSON and MessagePack forms."""

import base64
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from msgspec.msgpack import Ext

from queue_runtime._model import validation
from queue_runtime._model.limits import MAX_LABEL_LENGTH, MAX_PROPERTIES
from queue_runtime.errors import InvalidArgument

PropertyValue = str | int | float | bool | bytes | UUID | datetime | None
Properties = dict[str, PropertyValue]

_UUID_EXTENSION = 1
_SCALAR_BYTES = 8
_INTEGERS = range(-(2**63), 2**63)
_ALWAYS_VALID = frozenset([type(None), bool, float, bytes, UUID])


def checked(properties: Mapping[str, PropertyValue]) -> Properties:
    """A copy of `properties`, refused unless every provider can carry each value."""
    if not isinstance(properties, Mapping):
        raise InvalidArgument(f"properties must be a mapping, not {type(properties).__name__}")
    if len(properties) > MAX_PROPERTIES:
        raise InvalidArgument(f"{len(properties):,} properties; the limit is {MAX_PROPERTIES:,}")
    return {
        str.__str__(validation.text("a property name", name, MAX_LABEL_LENGTH)): (
            value if _needs_no_check(value) else _checked_value(f"property {name!r}", value)
        )
        for name, value in properties.items()
    }


def checked_relayed(properties: Mapping[str, PropertyValue]) -> Properties:
    """Like `checked`, for a message that a queue has accepted before.

    Other protocols allow more properties and longer names, so those limits do not apply.
    """
    for name in properties:
        validation.utf8("a property name", name)
    return {name: _checked_value(f"property {name[:100]!r}", v) for name, v in properties.items()}


def _needs_no_check(value: Any) -> bool:
    """Most values are plainly valid, and naming one for an error costs more than this test."""
    kind = type(value)
    if kind is str:
        return bool(value.isascii())
    return value in _INTEGERS if kind is int else kind in _ALWAYS_VALID


def _checked_value(label: str, value: object) -> PropertyValue:
    # Subclasses, such as enums, are reduced to the plain type that will come back.
    if value is None or isinstance(value, bool | UUID):
        return value
    if isinstance(value, str):
        return validation.utf8(label, value).decode()
    if isinstance(value, int):
        return validation.whole_number(label, int(value), _INTEGERS[0], _INTEGERS[-1])
    if isinstance(value, float):
        return float(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, datetime):
        try:
            return validation.aware_time(label, value).astimezone(UTC)
        except OverflowError:
            raise InvalidArgument(f"{label} is outside the years 1 to 9999 in UTC") from None
    raise InvalidArgument(
        f"{label} is a {type(value).__name__}; "
        "use str, int, float, bool, bytes, None, UUID or datetime"
    )


def size_of(properties: Mapping[str, PropertyValue]) -> int:
    """The bytes that properties count towards a message's size limit."""
    size = 0
    for name, value in properties.items():
        if isinstance(value, str):
            value = value.encode()
        size += len(name.encode()) + (len(value) if isinstance(value, bytes) else _SCALAR_BYTES)
    return size


def to_json(properties: Mapping[str, PropertyValue]) -> dict[str, Any]:
    """JSON's own types stand as they are; the others become `{"type": …, "value": …}`."""
    return {name: _value_to_json(value) for name, value in properties.items()}


def _value_to_json(value: PropertyValue) -> Any:
    if isinstance(value, bytes):
        return {"type": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, UUID):
        return {"type": "uuid", "value": str(value)}
    if isinstance(value, datetime):
        return {"type": "datetime", "value": value.isoformat()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": repr(value)}
    return value


def from_json(document: Mapping[str, Any]) -> Properties:
    if not isinstance(document, Mapping):
        raise InvalidArgument("properties must be a JSON object")
    return checked({name: _value_from_json(name, value) for name, value in document.items()})


def relayed_from_json(document: Mapping[str, Any]) -> Properties:
    return checked_relayed(
        {name: _value_from_json(name, value) for name, value in document.items()}
    )


def _value_from_json(name: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    try:
        match value:
            case {"type": "bytes", "value": str(text)}:
                return base64.b64decode(text, validate=True)
            case {"type": "uuid", "value": str(text)}:
                return UUID(text)
            case {"type": "datetime", "value": str(text)}:
                return datetime.fromisoformat(text)
            case {"type": "float", "value": str(text)}:
                return float(text)
    except ValueError:
        raise InvalidArgument(f"property {name!r} is not a valid {value['type']}") from None
    raise InvalidArgument(
        f"property {name!r} is an object, so it needs a string 'value' "
        "and a 'type' of bytes, uuid, datetime or float"
    )


def to_msgpack(properties: Mapping[str, PropertyValue]) -> dict[str, Any]:
    """MessagePack keeps every property type but UUID, which becomes an extension value."""
    return {
        name: Ext(_UUID_EXTENSION, value.bytes) if isinstance(value, UUID) else value
        for name, value in properties.items()
    }


def from_msgpack(document: Mapping[str, Any]) -> Properties:
    return {
        name: UUID(bytes=bytes(value.data)) if isinstance(value, Ext) else value
        for name, value in document.items()
    }
