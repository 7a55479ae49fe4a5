"""Reading what people write (TOML, JSON, variables, query strings) into typed structs.

Text is accepted wherever another type is wanted, because variables and query strings have no
other: `"8"`, `"true"`, `"5m"` for seconds, `"1GiB"` for a field whose name ends in `bytes`, and
`"none"` to turn a setting off.
"""

import dataclasses
import difflib
import functools
import json
import re
import tomllib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec import inspect as types

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.limits import MAX_DURATION_SECONDS
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.quantities import iso_seconds, parse_duration, parse_size

T = TypeVar("T")

_TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
_NOTHING = ("none", "null", "off")
_ARRAYS = (types.ListType, types.VarTupleType, types.SetType, types.FrozenSetType)
_type_info: Callable[[Any], types.Type] = functools.cache(types.type_info)


class UnknownField(InvalidArgument):
    def __init__(self, text: str, field: str = "") -> None:
        super().__init__(text)
        self.field = field


class QueueSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A queue's settings. Durations are seconds, and null turns a setting off."""

    name: str | UnsetType = UNSET
    sessions: bool | UnsetType = UNSET
    lock_duration: float | UnsetType = UNSET
    max_delivery_count: int | UnsetType | None = UNSET
    ttl: float | UnsetType | None = UNSET
    dead_letter_on_expiry: bool | UnsetType = UNSET
    duplicate_window: float | UnsetType | None = UNSET
    max_message_bytes: int | UnsetType = UNSET
    max_messages: int | UnsetType = UNSET
    max_bytes: int | UnsetType | None = UNSET
    halt_sessions: bool | UnsetType = UNSET

    def applied_to(self, definition: QueueDefinition) -> QueueDefinition:
        if self.name not in (UNSET, definition.name):
            raise InvalidArgument(f"name must be {definition.name!r} or left out")
        return dataclasses.replace(definition, **msgspec.to_builtins(self))


def read(document: object, into: type[T], noun: str) -> T:
    """`document` as an `into`. Errors call its fields by `noun`, such as "setting"."""
    try:
        return msgspec.convert(coerced(document, _type_info(into), noun), into)
    except msgspec.ValidationError as error:
        found = re.fullmatch(r"(.*) - at `\$\.?(.*)`", str(error), re.DOTALL)
        text = f"{found[2]}: {found[1]}" if found and found[2] else str(error)
        raise InvalidArgument(text.replace("`", "")) from None
    except UnicodeError:
        raise InvalidArgument(f"a {noun} is not valid Unicode") from None


def read_by(reader: Callable[[object], object]) -> msgspec.Meta:
    """Annotates a field whose value goes through `reader`, which may raise `InvalidArgument`."""
    return msgspec.Meta(extra={"reader": reader})


def seconds_or_none(value: object) -> float | None:
    """A duration in any of its spellings, or None for one that means never."""
    if isinstance(value, str) and _means_never(value):
        return None
    seconds = parse_duration(value[:100]) if isinstance(value, str) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidArgument('a duration is a number of seconds, or text such as "5m"')
    if not 0 <= seconds <= MAX_DURATION_SECONDS:
        raise InvalidArgument("a duration must be from 0 to 100 years")
    return seconds


def _means_never(text: str) -> bool:
    # Azure spells "never" as the longest duration that .NET has.
    return text.lower() in _NOTHING or (iso_seconds(text) or 0) > MAX_DURATION_SECONDS


def is_remark(key: str) -> bool:
    """Whether a JSON key is of the kind that people and editors add for themselves."""
    return key.startswith(("$", "_", "//", "#")) or key.lower() in ("comment", "description")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown word."""
    known = list(known)
    near = difflib.get_close_matches(word[:100].lower().replace("-", "_"), known, n=1)
    if near:
        return f"did you mean {near[0]!r}?"
    return f"expected one of {', '.join(known)}" if known else "none is expected here"


def coerced(value: object, kind: types.Type, noun: str, path: str = "") -> object:
    """`value` with text turned into what `kind` wants. Unknown fields are refused."""
    if isinstance(kind, types.Metadata):
        if reader := (kind.extra or {}).get("reader"):
            try:
                return reader(value)
            except InvalidArgument as error:
                raise InvalidArgument(f"{path}: {error}") from None
        return coerced(value, kind.type, noun, path)
    if isinstance(kind, types.UnionType):
        return _coerced_union(value, kind, noun, path)
    if isinstance(value, str):
        try:
            value = _from_text(value, kind, path)
        except InvalidArgument as error:
            raise InvalidArgument(f"{path}: {error}") from None
    if isinstance(kind, types.StructType) and isinstance(value, dict):
        return _coerced_fields(value, kind, noun, path)
    if isinstance(kind, types.DictType) and isinstance(kind.value_type, types.StructType):
        value = _by_name(value, path)
    if isinstance(kind, types.DictType) and isinstance(value, dict):
        return {
            name: _checked(item, kind.value_type, noun, f"{path}.{name}")
            for name, item in value.items()
        }
    if isinstance(kind, _ARRAYS) and isinstance(value, list):
        return [
            coerced(item, kind.item_type, noun, f"{path}[{index}]")
            for index, item in enumerate(value)
        ]
    return value


def _checked(value: object, kind: types.Type, noun: str, path: str) -> object:
    """Convert a named table early, because msgspec's own errors leave the name out."""
    value = coerced(value, kind, noun, path)
    if not isinstance(kind, types.StructType):
        return value
    try:
        return read(value, kind.cls, noun)
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None


def _coerced_union(value: object, kind: types.UnionType, noun: str, path: str) -> object:
    options = [option for option in kind.types if not isinstance(option, types.NoneType)]
    if len(options) != 1 or value is None:
        return value
    (only,) = options
    bare = only.type if isinstance(only, types.Metadata) else only
    can_be_off = kind.includes_none and isinstance(bare, types.IntType | types.FloatType)
    if can_be_off and isinstance(value, str) and value.lower() in _NOTHING:
        return None
    if can_be_off and isinstance(bare, types.FloatType) and _means_never(str(value)):
        return None
    return coerced(value, only, noun, path)


def _coerced_fields(
    value: dict[str, Any], kind: types.StructType, noun: str, path: str
) -> dict[str, object]:
    fields = {field.encode_name: field.type for field in kind.fields}
    prefix = f"{path}." if path else ""
    for name in value:
        if name not in fields:
            hint = suggestion(name, fields)
            if isinstance(value[name], dict) and "." in path:
                table, _, outer = path.rpartition(".")
                hint = f'quote a name that has a dot in it: [{table}."{outer}.{name}"]'
            raise UnknownField(f"unknown {noun} {prefix + name[:100]!r}; {hint}", name)
    return {name: coerced(item, fields[name], noun, prefix + name) for name, item in value.items()}


def _by_name(value: object, path: str) -> object:
    """`[[queues]]` with a `name` means the same as `[queues.NAME]`, and so does a bare name."""
    if not isinstance(value, list):
        return value
    tables: dict[str, object] = {}
    for item in value:
        table = dict(item) if isinstance(item, dict) else {"name": item}
        name = table.pop("name", None)
        # `name:secret` in the wrong place must not be taken for a name, and shown.
        if not isinstance(name, str) or ":" in name:
            raise InvalidArgument(f"{path}: every entry needs a name, with no ':' in it")
        if name in tables:
            raise InvalidArgument(f"{path}: {name!r} is there twice")
        tables[name] = table
    return tables


def _from_text(text: str, kind: types.Type, path: str) -> object:
    if isinstance(kind, types.BoolType):
        if (truth := _TRUTH.get(text.lower())) is None:
            raise InvalidArgument(f"{text[:100]!r} is neither true nor false")
        return truth
    if isinstance(kind, types.LiteralType) and text not in kind.values:
        choices = [str(choice) for choice in kind.values]
        if text.lower() in choices:
            return text.lower()
        raise InvalidArgument(f"unknown value {text[:100]!r}; {suggestion(text, choices)}")
    if isinstance(kind, types.FloatType):
        return parse_duration(text[:100])
    if isinstance(kind, types.IntType):
        if path.endswith("bytes"):
            return parse_size(text[:100])
        if not re.fullmatch(r"-?[0-9]{1,30}", text):
            raise InvalidArgument(f"{text[:100]!r} is not a whole number")
        return int(text)
    if isinstance(kind, (*_ARRAYS, types.DictType)):
        if text.lstrip().startswith(("[", "{")):
            return _parsed(text)
        return [item.strip() for item in text.split(",") if item.strip()]
    return text


def _parsed(text: str) -> object:
    try:
        try:
            return json.loads(text)
        except ValueError:
            return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        # The text is left out, since it may hold secrets.
        raise InvalidArgument("this is neither JSON nor an inline TOML value") from None
