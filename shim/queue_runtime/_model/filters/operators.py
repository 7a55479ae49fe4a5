"""Comparison, arithmetic and conversion of values, which in Azure's SQL follow C#."""

import math
import operator
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

MAX_JOINED_LENGTH = 32 * 1024
LONG_RANGE = range(-(2**63), 2**63)

_TYPE_NAMES = {
    str: "string",
    int: "long",
    float: "double",
    bool: "bool",
    bytes: "byte[]",
    UUID: "System.Guid",
    datetime: "System.DateTime",
    timedelta: "System.TimeSpan",
    type(None): "<null>",
}
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_TIME_ARITHMETIC = {
    (datetime, "-", datetime),
    (datetime, "+", timedelta),
    (datetime, "-", timedelta),
    (timedelta, "+", timedelta),
    (timedelta, "-", timedelta),
}
_OVERFLOW = "Arithmetic operation resulted in an overflow."
_GUID = re.compile(r"[{(]?([0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12})[})]?")
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_DURATION = re.compile(
    r"(-)?(?:([0-9]{1,8})\.)?([01]?[0-9]|2[0-3]):([0-5]?[0-9])(?::([0-5]?[0-9](?:\.[0-9]{1,7})?))?"
)


class EvaluationError(Exception):
    """A rule cannot be applied to this message. The text never quotes the message's values."""


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def is_number(value: object) -> bool:
    return type(value) is int or type(value) is float


def parse_guid(text: str) -> UUID | None:
    found = _GUID.fullmatch(text)
    return UUID(found[1]) if found else None


def compare(symbol: str, left: Any, right: Any) -> bool:
    is_equality = symbol in ("==", "!=")
    if left is None or right is None:
        return is_equality and (left is right) == (symbol == "==")
    kind = type(left)
    if kind is type(right):
        if is_equality or kind in (int, float, datetime, timedelta):
            return COMPARISONS[symbol](left, right)
    elif is_number(left) and is_number(right):
        return COMPARISONS[symbol](float(left), float(right))
    elif is_equality and {kind, type(right)} == {str, UUID}:
        return COMPARISONS[symbol](convert(left, UUID), convert(right, UUID))
    raise _mismatch(symbol, left, right)


def calculate(symbol: str, left: Any, right: Any) -> Any:
    if symbol == "+" and str in (type(left), type(right)):
        left, right = to_text(left), to_text(right)
        if len(left) + len(right) > MAX_JOINED_LENGTH:
            raise EvaluationError(f"Joined text may have {MAX_JOINED_LENGTH:,} characters at most.")
        return left + right
    if left is None or right is None:
        return None
    if type(left) is int and type(right) is int:
        return _long(_calculate_integers(symbol, left, right))
    if is_number(left) and is_number(right):
        return _calculate_doubles(symbol, float(left), float(right))
    if (type(left), symbol, type(right)) not in _TIME_ARITHMETIC:
        raise _mismatch(symbol, left, right)
    try:
        return _ARITHMETIC[symbol](left, right)
    except OverflowError:
        raise EvaluationError(_OVERFLOW) from None


def apply_sign(symbol: str, value: Any) -> Any:
    if value is None:
        return None
    if type(value) is float:
        return -value if symbol == "-" else value
    if type(value) in (int, timedelta):
        return calculate(symbol, type(value)(), value)
    raise EvaluationError(
        f"Operator '{symbol}' cannot be applied to operand of type '{type_name(value)}'"
    )


def _calculate_integers(symbol: str, left: int, right: int) -> int:
    if symbol in _ARITHMETIC:
        return int(_ARITHMETIC[symbol](left, right))
    if right == 0:
        raise EvaluationError("Attempted to divide by zero.")
    quotient = abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    return quotient if symbol == "/" else left - quotient * right


def _calculate_doubles(symbol: str, left: float, right: float) -> float:
    if symbol == "/":
        return left / right if right else left * math.copysign(math.inf, right)
    if symbol == "%":
        return math.fmod(left, right) if right and math.isfinite(left) else math.nan
    return float(_ARITHMETIC[symbol](left, right))


def _long(value: int) -> int:
    if value not in LONG_RANGE:
        raise EvaluationError(_OVERFLOW)
    return value


def _mismatch(symbol: str, left: object, right: object) -> EvaluationError:
    return EvaluationError(
        f"Operator '{symbol}' cannot be applied to operands of type "
        f"'{type_name(left)}' and '{type_name(right)}'"
    )


def to_text(value: object) -> str:
    match value:
        case None:
            return ""
        case float() if math.isfinite(value):
            return repr(value).removesuffix(".0").upper()
        case float():
            return {math.inf: "Infinity", -math.inf: "-Infinity"}.get(value, "NaN")
        case bytes():
            return "System.Byte[]"
        case datetime():
            return value.isoformat()
        case timedelta():
            size = abs(value)
            minutes, seconds = divmod(size.seconds, 60)
            sign = "-" if value.days < 0 else ""
            days = f"{size.days}." if size.days else ""
            fraction = f".{size.microseconds:06}0" if size.microseconds else ""
            return f"{sign}{days}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{fraction}"
    return str(value)


def convert(value: Any, kind: type) -> Any:
    """`value`, which is not null, as a `kind`."""
    if type(value) is kind:
        return value
    if kind is str:
        return to_text(value)
    converted = None
    try:
        if type(value) is str:
            converted = _parse(value.strip(), kind)
        elif type(value) in (int, float, bool) and kind in (int, float, bool):
            converted = round(value) if kind is int else kind(value)
    except (ValueError, OverflowError):
        pass
    if converted is None:
        raise EvaluationError(
            f"The value of type '{type_name(value)}' cannot be converted to "
            f"'{_TYPE_NAMES.get(kind, 'object')}'."
        )
    return _long(converted) if kind is int else converted


def in_utc(time: datetime) -> datetime:
    """A time without a zone is taken to be in UTC."""
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _parse(text: str, kind: type) -> Any:
    if kind is int:
        return int(text) if _INTEGER.fullmatch(text) else None
    if kind is float:
        return float(text) if text.isascii() and "_" not in text else None
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower())
    if kind is UUID:
        return parse_guid(text)
    if kind is datetime:
        return in_utc(datetime.fromisoformat(text))
    if kind is timedelta and _INTEGER.fullmatch(text):
        return timedelta(days=int(text))
    if kind is timedelta and (found := _DURATION.fullmatch(text)):
        days, hours, minutes, seconds = (float(part or 0) for part in found.groups()[1:])
        size = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        return -size if found[1] else size
    return None
