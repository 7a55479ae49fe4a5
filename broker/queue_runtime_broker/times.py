"""Converts between the log's milliseconds and datetimes."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


@lru_cache(maxsize=256)
def time_of(ms: int) -> datetime:
    return _EPOCH + ms * _MILLISECOND


def ms_of(time: datetime) -> int:
    return (time - _EPOCH) // _MILLISECOND


def precise(time: datetime) -> str:
    """RFC 3339 in UTC, to the millisecond."""
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
