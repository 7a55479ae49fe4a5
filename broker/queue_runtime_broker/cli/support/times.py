"""Points in time, as people type and read them."""

from datetime import UTC, datetime, timedelta

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.quantities import SECONDS, parse_duration


def parse_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InvalidArgument(f"{text!r} is not a time: try 2030-01-31T09:00:00Z") from None
    if time.utcoffset() is None:
        raise InvalidArgument(f"{text!r} has no time zone: end it with Z or an offset like +01:00")
    return time


def parse_moment(text: str) -> datetime:
    """A time, `now`, or a duration with a unit, which means that long ago."""
    if text.strip().lower() == "now":
        return datetime.now(UTC)
    if ":" in text or not text.strip().endswith(tuple(SECONDS)):
        return parse_time(text)
    try:
        return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
    except OverflowError:
        raise InvalidArgument(f"{text!r} is too long ago") from None


def format_time(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
