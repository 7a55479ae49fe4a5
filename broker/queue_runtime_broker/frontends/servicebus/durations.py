"""ISO 8601 durations, as .NET reads and writes them."""

from queue_runtime._model.limits import MAX_DURATION_SECONDS
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.quantities import iso_seconds

NEVER = "P10675199DT2H48M5.4775807S"
"""The largest .NET `TimeSpan`."""


def parse(name: str, text: str) -> int | None:
    """Milliseconds, or None for a duration so long that it means never."""
    if (seconds := iso_seconds(text)) is None:
        raise InvalidArgument(f"{name} is {text[:50]!r}, not an ISO 8601 duration such as PT1M30S")
    return None if seconds > MAX_DURATION_SECONDS else round(seconds * 1000)


def format_iso(milliseconds: int | None) -> str:
    if milliseconds is None:
        return NEVER
    days, rest = divmod(milliseconds, 86_400_000)
    hours, rest = divmod(rest, 3_600_000)
    minutes, rest = divmod(rest, 60_000)
    amounts = ((hours, "H"), (minutes, "M"), (rest / 1000, "S"))
    time = "".join(f"{amount:g}{unit}" for amount, unit in amounts if amount)
    if not days:
        return f"PT{time or '0S'}"
    return f"P{days}DT{time}" if time else f"P{days}D"
