"""AMQP values to bytes and back.

Decoding takes time and memory in proportion to the input, whatever sizes the input claims.
"""

import functools
import struct
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any
from uuid import UUID

from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp.errors import DecodeError

MAX_DEPTH = 32
MAX_VALUES = 250_000
"""The most values nested in one value. Decoding them blocks every other connection."""
MAX_EMPTY_ELEMENTS = 16
"""Elements such as null take no bytes in an array, so its size does not bound their count."""

_LENGTH = struct.Struct(">I")
_SIZE_AND_COUNT = struct.Struct(">II")
_short_start = struct.Struct(">BB").pack
_wide_start = struct.Struct(">BI").pack
_short_compound_start = struct.Struct(">BBB").pack
_wide_compound_start = struct.Struct(">BII").pack
_GUID_FIELDS = struct.Struct("<IHH8s")
_CODE_AND_UUID_FIELDS = struct.Struct(">BIHH8s")

# Each number type's format code and layout in its widest encoding.
_NUMBERS: dict[type, tuple[int, str]] = {
    t.UByte: (0x50, "B"),
    t.Byte: (0x51, "b"),
    t.UShort: (0x60, "H"),
    t.Short: (0x61, "h"),
    t.UInt: (0x70, "I"),
    t.Int: (0x71, "i"),
    t.Float: (0x72, "f"),
    t.Char: (0x73, "I"),
    t.ULong: (0x80, "Q"),
    int: (0x81, "q"),
    float: (0x82, "d"),
    t.Timestamp: (0x83, "q"),
    bool: (0x56, "?"),
    t.Decimal32: (0x74, "4s"),
    t.Decimal64: (0x84, "8s"),
    t.Decimal128: (0x94, "16s"),
}
_SHORT_NUMBERS: dict[type, tuple[int, str]] = {
    t.UInt: (0x52, "B"),
    t.ULong: (0x53, "B"),
    t.Int: (0x54, "b"),
    int: (0x55, "b"),
}
_FIXED: dict[int, tuple[type, struct.Struct]] = {
    code: (kind, struct.Struct(">" + layout))
    for kind, (code, layout) in [*_NUMBERS.items(), *_SHORT_NUMBERS.items()]
}
# Looking a number up costs far less than making an instance of its class.
_ONE_BYTE: dict[int, list[Any]] = {
    code: [kind(value) for (value,) in layout.iter_unpack(bytes(range(256)))]
    for code, (kind, layout) in _FIXED.items()
    if layout.size == 1
}
_CONSTANTS = {0x40: None, 0x41: True, 0x42: False, 0x43: t.UInt(0), 0x44: t.ULong(0)}
_DESCRIBED = 0x00
_EMPTY_LIST = 0x45
_UUID = 0x98

# The code with a one-byte size. Adding 0x10 gives the code with a four-byte size.
_SIZED: dict[type, int] = {
    bytes: 0xA0,
    str: 0xA1,
    t.Symbol: 0xA3,
    list: 0xC0,
    dict: 0xC1,
    t.Array: 0xE0,
}
_SIZED_KINDS = {code + wide: kind for kind, code in _SIZED.items() for wide in (0, 0x10)}
_KINDS: dict[int, type] = {
    **{code: kind for code, (kind, _) in _FIXED.items()},
    **{code: type(value) for code, value in _CONSTANTS.items()},
    **_SIZED_KINDS,
    _EMPTY_LIST: list,
    _UUID: UUID,
}
_WIDTHS = {0x4: 0, 0x5: 1, 0x6: 2, 0x7: 4, 0x8: 8, 0x9: 16}


def decode(data: bytes, start: int = 0) -> tuple[Any, int]:
    """The value at `start`, and the offset after it."""
    try:
        (value,), end = _read(data, start, 1, 0, [MAX_VALUES])
    except (IndexError, struct.error):
        raise DecodeError("a value is cut short") from None
    except UnicodeDecodeError:
        raise DecodeError("a string is not UTF-8") from None
    return value, end


def decode_binary(data: bytes, start: int) -> tuple[bytes, int] | None:
    """Like `decode`, but None unless the value is binary. A null counts as empty."""
    code = data[start] if start < len(data) else None
    if code == 0x40:
        return b"", start + 1
    if code != 0xA0 and code != 0xB0:
        return None
    try:
        start, end = _extent(data, start + 1, code)
    except (IndexError, struct.error):
        raise DecodeError("a value is cut short") from None
    return data[start:end], end


def skip(data: bytes, start: int) -> int:
    """The offset after the value at `start`, found from its size without looking inside."""
    try:
        pending, end = 1, start
        for _ in range(2 * MAX_DEPTH):
            code = data[end]
            end += 1
            if code == _DESCRIBED:
                pending += 1
                continue
            if code not in _KINDS:
                raise _unknown(code)
            end = end + _WIDTHS[code >> 4] if code < 0xA0 else _extent(data, end, code)[1]
            pending -= 1
            if end > len(data):
                raise IndexError
            if not pending:
                return end
    except (IndexError, struct.error):
        raise DecodeError("a value is cut short") from None
    raise _too_deep()


def _unknown(code: int) -> DecodeError:
    return DecodeError(f"0x{code:02x} is not an AMQP format code")


def _too_deep() -> DecodeError:
    return DecodeError(f"values are nested more than {MAX_DEPTH} deep")


def _extent(data: bytes, at: int, code: int) -> tuple[int, int]:
    if code & 0x10:
        start = at + 4
        end: int = start + _LENGTH.unpack_from(data, at)[0]
    else:
        start = at + 1
        end = start + data[at]
    if end > len(data):
        raise IndexError
    return start, end


def _read(
    data: bytes, at: int, count: int, depth: int, budget: list[int], shared: int | None = None
) -> tuple[list[Any], int]:
    """The `count` values from `at` on, and the offset after them.

    Each starts with its format code, unless they are an array's and have a `shared` one. `budget`
    holds the number of values that may still be read.
    """
    values: list[Any] = []
    value: Any
    for _ in range(count):
        if (code := shared) is None:
            code = data[at]
            at += 1
        if code in _CONSTANTS:
            values.append(_CONSTANTS[code])
            continue
        if code in _ONE_BYTE:
            value = _ONE_BYTE[code][data[at]]
            at += 1
        elif code == _DESCRIBED:
            _descend(depth + 1, budget, 2)
            (descriptor, value), at = _read(data, at, 2, depth + 1, budget)
            value = t.Described(descriptor, value)
        elif code in _SIZED_KINDS:
            start, at = _extent(data, at, code)
            kind = _SIZED_KINDS[code]
            if kind is str:
                value = data[start:at].decode()
            elif kind is bytes:
                value = data[start:at]
            elif kind is t.Symbol:
                value = t.Symbol(data[start:at].decode())
            else:
                value = _read_compound(data, start, at, code, depth + 1, budget)
        elif code in _FIXED:
            kind, layout = _FIXED[code]
            value = kind(layout.unpack_from(data, at)[0])
            at += layout.size
        elif code == _EMPTY_LIST:
            # This counts like its long form, or an accepted value could be too deep to send on.
            if depth >= MAX_DEPTH:
                raise _too_deep()
            value = []
        elif code == _UUID:
            value = UUID(bytes=struct.unpack_from("16s", data, at)[0])
            at += 16
        else:
            raise _unknown(code)
        values.append(value)
    return values, at


def _descend(depth: int, budget: list[int], count: int) -> None:
    """Check the bounds before reading `count` values at that depth."""
    if depth > MAX_DEPTH:
        raise _too_deep()
    budget[0] -= count
    if budget[0] < 0:
        raise DecodeError(f"a value holds more than {MAX_VALUES:,} others")


def _read_compound(data: bytes, at: int, end: int, code: int, depth: int, budget: list[int]) -> Any:
    if code & 0x10:
        count, at = _LENGTH.unpack_from(data, at)[0], at + 4
    else:
        count, at = data[at], at + 1
    _descend(depth, budget, count)
    if code >= 0xE0:
        return _read_array(data, at, end, count, depth, budget)
    if count > end - at:
        raise DecodeError("a list or map counts more elements than it has bytes")
    items, at = _read(data, at, count, depth, budget)
    if at != end:
        raise DecodeError("the size of a list or map differs from that of its elements")
    return _paired(items) if code & 1 else items


def _paired(items: list[Any]) -> dict[Any, Any]:
    try:
        return dict(zip(items[::2], items[1::2], strict=True))
    except ValueError:
        raise DecodeError("a map has a key with no value") from None
    except TypeError:
        raise DecodeError("a map key is not a simple value") from None


def _read_array(
    data: bytes, at: int, end: int, count: int, depth: int, budget: list[int]
) -> t.Array:
    if at == end and not count:
        return t.Array(NoneType, [])  # Some encoders omit an empty array's constructor.
    descriptor = None
    if data[at] == _DESCRIBED:
        (descriptor,), at = _read(data, at + 1, 1, depth, budget)
    code, at = data[at], at + 1
    if code not in _KINDS:
        raise _unknown(code)
    if count > (MAX_EMPTY_ELEMENTS if code < 0x50 else end - at):
        raise DecodeError("an array counts more elements than it has bytes")
    items, at = _read(data, at, count, depth, budget, code)
    if at != end:
        raise DecodeError("the size of an array differs from that of its elements")
    return t.Array(_KINDS[code], items, descriptor)


def encode(value: Any) -> bytes:
    """The shortest encoding of `value`, whose exact class decides its AMQP type."""
    return ENCODERS[type(value)](value)


def encode_list(elements: list[bytes]) -> bytes:
    """A list of elements that are already encoded."""
    return _compound(0xC0, len(elements), b"".join(elements)) if elements else b"\x45"


def encode_map(entries: Mapping[bytes, bytes]) -> bytes:
    """A map of keys and values that are already encoded."""
    return _compound(0xC1, 2 * len(entries), b"".join(map(b"".join, entries.items())))


def encode_guid(guid: bytes) -> bytes:
    """The uuid that .NET would store as these 16 bytes."""
    return _CODE_AND_UUID_FIELDS.pack(_UUID, *_GUID_FIELDS.unpack(guid))


def _compound(code: int, count: int, content: bytes) -> bytes:
    size = len(content)
    if size < 255 and count < 256:
        return _short_compound_start(code, size + 1, count) + content
    return _wide_compound_start(code + 0x10, size + 4, count) + content


def _variable(code: int, content: bytes) -> bytes:
    size = len(content)
    return (_short_start(code, size) if size < 256 else _wide_start(code + 0x10, size)) + content


def _encode_symbol(value: str) -> bytes:
    return _short_symbol(value) if len(value) < 64 else _variable(0xA3, value.encode())


@functools.lru_cache(256)
def _short_symbol(value: str) -> bytes:
    return _variable(0xA3, value.encode())


def _contents(value: list[Any] | dict[Any, Any] | t.Array) -> tuple[int, bytes]:
    if isinstance(value, t.Array):
        return len(value.items), _array_contents(value)
    if isinstance(value, dict):
        return 2 * len(value), b"".join([encode(k) + encode(v) for k, v in value.items()])
    return len(value), b"".join([encode(item) for item in value])


def _array_contents(array: t.Array) -> bytes:
    described = b"" if array.descriptor is None else b"\x00" + encode(array.descriptor)
    if array.kind is NoneType:
        code, elements = 0x40, []
    elif array.kind is UUID:
        code, elements = _UUID, [item.bytes for item in array.items]
    elif array.kind in _NUMBERS:
        code = _NUMBERS[array.kind][0]
        elements = [_FIXED[code][1].pack(item) for item in array.items]
    else:
        code = _SIZED[array.kind] + 0x10
        elements = [_wide_element(item) for item in array.items]
    return described + bytes((code,)) + b"".join(elements)


def _wide_element(item: Any) -> bytes:
    if isinstance(item, str | bytes):
        content = item.encode() if isinstance(item, str) else item
        return _LENGTH.pack(len(content)) + content
    count, content = _contents(item)
    return _SIZE_AND_COUNT.pack(len(content) + 4, count) + content


def _number_encoder(kind: type) -> Callable[[Any], bytes]:
    code, layout = _NUMBERS[kind]
    pack = struct.Struct(">B" + layout).pack
    if kind not in _SHORT_NUMBERS:
        return functools.partial(pack, code)
    short_code, short_layout = _SHORT_NUMBERS[kind]
    least = 0 if short_layout == "B" else -128
    short = {n: bytes((short_code, n & 0xFF)) for n in range(least, least + 256)}
    if least == 0:
        short[0] = b"\x43" if kind is t.UInt else b"\x44"
    return lambda value: short.get(value) or pack(code, value)


ENCODERS: dict[type, Callable[[Any], bytes]] = {
    **{kind: _number_encoder(kind) for kind in _NUMBERS},
    NoneType: lambda _: b"\x40",
    bool: lambda value: b"\x41" if value else b"\x42",
    UUID: lambda value: b"\x98" + value.bytes,
    bytes: functools.partial(_variable, 0xA0),
    str: lambda value: _variable(0xA1, value.encode()),
    t.Symbol: _encode_symbol,
    list: lambda value: encode_list([encode(item) for item in value]),
    dict: lambda value: _compound(0xC1, *_contents(value)),
    t.Array: lambda value: _compound(0xE0, *_contents(value)),
    t.Described: lambda value: b"\x00" + encode(value.descriptor) + encode(value.value),
}
"""How each class is written. `composite` adds the classes that it defines."""
