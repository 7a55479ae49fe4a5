"""AMQP values as the property values that every protocol can read, and back."""

from collections.abc import Container, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from queue_runtime._model import limits
from queue_runtime._model.properties import Properties, PropertyValue
from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp.codec import encode
from queue_runtime.errors import InvalidArgument

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_SHARED = frozenset({str, int, float, bool, bytes, UUID, type(None)})
_INTEGER_RANGES: dict[type, range] = {
    t.Byte: range(-(2**7), 2**7),
    t.Short: range(-(2**15), 2**15),
    t.Int: range(-(2**31), 2**31),
    t.UByte: range(2**8),
    t.UShort: range(2**16),
    t.UInt: range(2**32),
    t.ULong: range(2**64),
}


def neutral(value: Any) -> PropertyValue:
    """The nearest property value. A list, map or array becomes the bytes of its encoding."""
    if type(value) in _SHARED:
        same: PropertyValue = value
        return same
    if isinstance(value, t.Described):
        return neutral(value.value)
    if isinstance(value, t.Timestamp):
        try:
            return _EPOCH + value * _MILLISECOND
        except OverflowError:
            return int(value)
    if isinstance(value, t.Char) and (value < 0xD800 or 0xE000 <= value <= 0x10FFFF):
        return chr(value)
    if isinstance(value, int):
        return int(value) if value < 2**63 else str(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str(value)
    return bytes(value) if isinstance(value, bytes) else encode(value)


def split_properties(given: Mapping[Any, Any]) -> tuple[Properties, dict[str, Any]]:
    """The properties as every protocol reads them, and the originals of any that lost a type."""
    if len(given) > limits.MAX_PROPERTIES:
        raise InvalidArgument(f"{len(given):,} properties; the limit is {limits.MAX_PROPERTIES:,}")
    properties: Properties = {}
    originals = {}
    for key, value in given.items():
        if not isinstance(key, str) or len(key) > limits.MAX_LABEL_LENGTH:
            raise InvalidArgument(
                f"a property name must be a string of up to {limits.MAX_LABEL_LENGTH:,} characters"
            )
        name = str(key)
        if type(value) in _SHARED:
            properties[name] = value
        else:
            properties[name], originals[name] = neutral(value), value
    return properties, originals


def joined_properties(
    properties: Properties, originals: Mapping[str, Any], set_on_settlement: Container[str] = ()
) -> dict[str, Any]:
    """Undoes `split_properties`, except for values that have been changed since.

    An integer that a rule's action changed keeps its width if it fits, as .NET code casts to it.
    """
    joined: dict[str, Any] = {}
    for name, value in properties.items():
        kind: type = type(originals.get(name))
        if name in originals and _same(neutral(originals[name]), value):
            joined[name] = originals[name]
        elif type(value) is int and value in _INTEGER_RANGES.get(kind, ()):
            joined[name] = value if name in set_on_settlement else kind(value)
        elif isinstance(value, datetime):
            joined[name] = t.Timestamp((value - _EPOCH) // _MILLISECOND)
        else:
            joined[name] = value
    return joined


def _same(one: PropertyValue, other: PropertyValue) -> bool:
    both_nan = one != one and other != other
    return type(one) is type(other) and (one == other or both_nan)


def id_text(value: Any) -> str | None:
    """AMQP ids may also be numbers, UUIDs or binary."""
    if value is None or type(value) is str:
        return value
    plain = neutral(value)
    return plain.hex() if isinstance(plain, bytes) else str(plain)
