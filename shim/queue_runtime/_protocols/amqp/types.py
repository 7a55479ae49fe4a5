"""AMQP's types as Python values, so that a decoded value encodes as the same type again.

null, boolean, long, double, string, binary, uuid, list and map are None, bool, int, float, str,
bytes, UUID, list and dict. The rest are the classes here.
"""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct


class UByte(int):
    __slots__ = ()


class UShort(int):
    __slots__ = ()


class UInt(int):
    __slots__ = ()


class ULong(int):
    __slots__ = ()


class Byte(int):
    __slots__ = ()


class Short(int):
    __slots__ = ()


class Int(int):
    __slots__ = ()


class Timestamp(int):
    """Milliseconds since the Unix epoch. Peers send values that no `datetime` can hold."""

    __slots__ = ()


class Char(int):
    """A Unicode code point."""

    __slots__ = ()


class Float(float):
    __slots__ = ()


class Symbol(str):
    __slots__ = ()


class Decimal32(bytes):
    __slots__ = ()


class Decimal64(bytes):
    __slots__ = ()


class Decimal128(bytes):
    __slots__ = ()


class Described(Struct):
    descriptor: Any
    value: Any


@dataclass(slots=True)
class Array:
    """Values of the one type `kind`, which share `descriptor` if that is not None."""

    kind: type
    items: list[Any]
    descriptor: Any = None
