"""Checks on single arguments, with errors that name the argument."""

from datetime import datetime, timedelta

from queue_runtime._model.limits import MAX_DURATION_SECONDS, MAX_ID_LENGTH
from queue_runtime.errors import InvalidArgument

Duration = float | timedelta

MESSAGE_STATES = ("active", "locked", "scheduled", "deferred")
MILLISECOND = 0.001


def seconds(
    name: str, value: object, least: float = 0, most: float = MAX_DURATION_SECONDS
) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise InvalidArgument(f"{name} must be seconds or a timedelta, not {type(value).__name__}")
    if not least <= value <= most:
        raise InvalidArgument(f"{name} must be from {least} to {most} seconds, not {value}")
    return value


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidArgument(f"{name} must be an integer, not {type(value).__name__}")
    if not least <= value <= most:
        raise InvalidArgument(f"{name} must be from {least:,} to {most:,}, not {value:,}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{name} must be true or false, not {type(value).__name__}")
    return value


def utf8(name: str, value: str) -> bytes:
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{name} is not valid Unicode: a lone surrogate at index {error.start}"
        ) from None


def text(name: str, value: object, longest: int, *, empty: bool = True) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a string, not {type(value).__name__}")
    if len(value) > longest:
        raise InvalidArgument(f"{name} has {len(value):,} characters; the limit is {longest:,}")
    if not value and not empty:
        raise InvalidArgument(f"{name} must not be empty")
    if "\0" in value:
        raise InvalidArgument(f"{name} must not contain a NUL character")
    if not value.isascii():
        utf8(name, value)
    return value


def aware_time(name: str, value: object) -> datetime:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidArgument(f"{name} must be a datetime with a time zone")
    return value


def message_state(value: object) -> str:
    if not isinstance(value, str) or value not in MESSAGE_STATES:
        raise InvalidArgument(f"state must be one of {', '.join(MESSAGE_STATES)}")
    return value


def one_id(message_id: object, session_id: object) -> None:
    if (message_id is None) == (session_id is None):
        raise InvalidArgument("give either message_id or session_id")
    if session_id is None:
        text("message_id", message_id, MAX_ID_LENGTH, empty=False)
    else:
        # An empty id is far more likely an unset variable, and many dead letters may share it.
        text("session_id", session_id, MAX_ID_LENGTH, empty=False)
