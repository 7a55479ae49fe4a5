"""Durations and sizes as people type them, in options, settings and requests."""

import re

from queue_runtime.errors import InvalidArgument

SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|[dhms])\s*")
_N = r"([0-9]{1,15}(?:\.[0-9]{1,15})?)"
_ISO_DURATION = re.compile(
    rf"P(?!$)(?:{_N}Y)?(?:{_N}M)?(?:{_N}W)?(?:{_N}D)?(?:T(?!$)(?:{_N}H)?(?:{_N}M)?(?:{_N}S)?)?"
)
_ISO_SECONDS = (365 * 86400, 30 * 86400, 7 * 86400, 86400, 3600, 60, 1)
BYTES = {"tib": 2**40, "gib": 2**30, "mib": 2**20, "kib": 2**10}
_DECIMAL_BYTES = {"tb": 10**12, "gb": 10**9, "mb": 10**6, "kb": 10**3, "b": 1, "": 1}


def iso_seconds(text: str) -> float | None:
    """None if `text` is not an ISO 8601 duration. As in .NET, a month has 30 days."""
    if (match := _ISO_DURATION.fullmatch(text.strip())) is None:
        return None
    amounts = (float(amount or 0) for amount in match.groups())
    return sum(amount * unit for amount, unit in zip(amounts, _ISO_SECONDS, strict=True))


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `1.5s`, `250ms`, `1h30m` or `PT1H30M`."""
    if (seconds := iso_seconds(text)) is not None:
        return seconds
    spelled = text.strip()
    if re.fullmatch(_NUMBER, spelled):
        return float(spelled)
    if not spelled or _DURATION_PART.sub("", spelled):
        raise InvalidArgument(
            f"{text!r} is not a duration: try 30, 250ms, 45s, 5m, 1h30m, 7d or PT5M"
        )
    return sum(float(count) * SECONDS[unit] for count, unit in _DURATION_PART.findall(spelled))


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text.strip()):
        raise InvalidArgument(f"{text!r} is not a whole number")
    return int(text)


def parse_size(text: str) -> int:
    """Bytes, from `4096`, `256KiB` or `1.5GB`."""
    units = BYTES | _DECIMAL_BYTES
    found = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", text.strip().lower())
    if not found or found[2] not in units or len(found[1]) > 20:
        raise InvalidArgument(f"{text!r} is not a size: try 4096, 256KiB, 10MB or 1GiB")
    return round(float(found[1]) * units[found[2]])


def format_duration(seconds: float) -> str:
    remainder = round(seconds * 1000)
    parts = []
    for unit, length in SECONDS.items():
        count, remainder = divmod(remainder, round(length * 1000))
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"


def format_size(size: int) -> str:
    for unit, length in BYTES.items():
        if size and size % length == 0:
            return f"{size // length}{unit[0].upper()}iB"
    return f"{size}B"
