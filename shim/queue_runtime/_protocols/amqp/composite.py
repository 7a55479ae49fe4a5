"""Composite types: AMQP's described lists, declared as classes with typed fields."""

import dataclasses
import operator
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, dataclass_transform, get_args, get_origin

from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp.codec import ENCODERS, encode, encode_list
from queue_runtime._protocols.amqp.errors import INVALID_FIELD, AmqpError

# A field holds a plain Python value; the annotation says what it is on the wire.
ubyte = Annotated[int, t.UByte]
ushort = Annotated[int, t.UShort]
uint = Annotated[int, t.UInt]
ulong = Annotated[int, t.ULong]
timestamp = Annotated[int, t.Timestamp]
symbol = Annotated[str, t.Symbol]

_RANGES: dict[type, range] = {
    t.UByte: range(2**8),
    t.UShort: range(2**16),
    t.UInt: range(2**32),
    t.ULong: range(2**64),
    t.Timestamp: range(-(2**63), 2**63),
}

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, slots=True)
class _Field:
    label: str
    default: Any
    plain: type
    wire: type | None

    def checked(self, value: Any) -> Any:
        if self.plain in _FIELDS:
            value = typed(value)
        if not issubclass(type(value), self.plain):
            raise AmqpError(INVALID_FIELD, f"{self.label} has the wrong type")
        if self.wire in _RANGES and int(value) not in _RANGES[self.wire]:
            raise AmqpError(INVALID_FIELD, f"{self.label} is out of range")
        return value


_CLASSES: dict[int | str, type] = {}
_FIELDS: dict[type, list[_Field]] = {}


@dataclass_transform()
def composite(code: int, name: str) -> Callable[[type[_T]], type[_T]]:
    """Make a dataclass that `encode` writes and `typed` reads. No default means mandatory."""

    def define(declared: type[_T]) -> type[_T]:
        cls: Any = dataclasses.dataclass(slots=True)(declared)
        _CLASSES[code] = _CLASSES[f"amqp:{name}:list"] = cls
        _FIELDS[cls] = [_field(name, field) for field in dataclasses.fields(cls)]
        ENCODERS[cls] = _encoder(cls, code)
        defined: type[_T] = cls
        return defined

    return define


def _field(owner: str, field: dataclasses.Field[Any]) -> _Field:
    hint: Any = field.type
    if get_origin(hint) in (Union, UnionType):
        hint = next(option for option in get_args(hint) if option is not NoneType)
    if get_origin(hint) is Annotated:
        plain, wire = get_args(hint)
    elif hint is Any:
        plain, wire = object, None
    else:
        plain = wire = get_origin(hint) or hint
    return _Field(f"{owner}.{field.name.replace('_', '-')}", field.default, plain, wire)


def _encoder(cls: type, code: int) -> Callable[[Any], bytes]:
    descriptor = b"\x00" + encode(t.ULong(code))
    names = [declared.name for declared in dataclasses.fields(cls)]
    writers = [ENCODERS[field.wire] if field.wire else encode for field in _FIELDS[cls]]
    # With fewer than two names, attrgetter would not give a tuple.
    fields_of = operator.attrgetter(*names, "__class__", "__class__")

    def write(value: Any) -> bytes:
        # Trailing nulls are written too: some clients index the list without checking its length.
        pairs = zip(writers, fields_of(value), strict=False)
        return descriptor + encode_list([b"\x40" if v is None else put(v) for put, v in pairs])

    return write


def typed(value: Any) -> Any:
    """The composite that a decoded value describes, or else the value itself."""
    if type(value) is not t.Described or not isinstance(value.descriptor, int | str):
        return value
    cls = _CLASSES.get(value.descriptor)
    if cls is None:
        return value
    if type(value.value) is not list:
        raise AmqpError(INVALID_FIELD, f"{cls.__name__} is not a list")
    fields = _FIELDS[cls]
    given = value.value[: len(fields)]
    given += [None] * (len(fields) - len(given))
    for index, field in enumerate(fields):
        item = given[index]
        if item is None:
            if field.default is dataclasses.MISSING:
                raise AmqpError(INVALID_FIELD, f"{field.label} is missing")
            given[index] = field.default
        elif type(item) is not field.wire:
            given[index] = field.checked(item)
    return cls(*given)
