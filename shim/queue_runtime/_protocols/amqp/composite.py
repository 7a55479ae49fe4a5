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
        if self.plain in _READERS:
            value = typed(value)
        if not issubclass(type(value), self.plain):
            raise AmqpError(INVALID_FIELD, f"{self.label} has the wrong type")
        if self.wire in _RANGES and int(value) not in _RANGES[self.wire]:
            raise AmqpError(INVALID_FIELD, f"{self.label} is out of range")
        return value


_READERS: dict[int | str | type, Callable[[Any], Any]] = {}
"""What makes a composite from its decoded list, by descriptor and by class."""


@dataclass_transform()
def composite(code: int, name: str) -> Callable[[type[_T]], type[_T]]:
    """Make a dataclass that `encode` writes and `typed` reads. No default means mandatory."""

    def define(declared: type[_T]) -> type[_T]:
        cls: Any = dataclasses.dataclass(slots=True)(declared)
        fields = [_field(name, field) for field in dataclasses.fields(cls)]
        _READERS[cls] = _READERS[code] = _READERS[f"amqp:{name}:list"] = _reader(cls, fields)
        ENCODERS[cls] = _encoder(cls, code, fields)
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


def _encoder(cls: type, code: int, fields: list[_Field]) -> Callable[[Any], bytes]:
    descriptor = b"\x00" + encode(t.ULong(code))
    if not fields:
        whole = descriptor + encode_list([])
        return lambda _: whole
    writers = [ENCODERS[field.wire] if field.wire else encode for field in fields]
    # With only one name, attrgetter would not give a tuple.
    names = [declared.name for declared in dataclasses.fields(cls)]
    values_of = operator.attrgetter(*names, "__class__")
    # Trailing nulls are written too: some clients index the list without checking its length.
    nulls = [encode(None)] * len(fields)
    indexes = range(len(fields))

    def write(value: Any) -> bytes:
        values, elements = values_of(value), nulls.copy()
        for index in indexes:
            if values[index] is not None:
                elements[index] = writers[index](values[index])
        return descriptor + encode_list(elements)

    return write


def _reader(cls: type, fields: list[_Field]) -> Callable[[Any], Any]:
    defaults = [field.default for field in fields]
    mandatory = [index for index, value in enumerate(defaults) if value is dataclasses.MISSING]

    def read(given: Any) -> Any:
        if type(given) is not list:
            raise AmqpError(INVALID_FIELD, f"{cls.__name__} is not a list")
        for index in mandatory:
            if index >= len(given) or given[index] is None:
                raise AmqpError(INVALID_FIELD, f"{fields[index].label} is missing")
        values = defaults.copy()
        for index, item in enumerate(given[: len(fields)]):
            if item is not None:
                field = fields[index]
                as_it_is = field.wire is None or type(item) is field.wire
                values[index] = item if as_it_is else field.checked(item)
        return cls(*values)

    return read


def from_list(cls: type[_T], given: Any) -> _T:
    """The composite whose fields `given` holds. Raises unless it is a list of the right types."""
    made: _T = _READERS[cls](given)
    return made


def typed(value: Any) -> Any:
    """The composite that a decoded value describes, or else the value itself."""
    if type(value) is not t.Described or not isinstance(value.descriptor, (int, str)):
        return value
    read = _READERS.get(value.descriptor)
    return value if read is None else read(value.value)
