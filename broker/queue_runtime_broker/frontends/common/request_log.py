"""The request log: one line at debug level for each request, whatever its protocol."""

import logging

_LONGEST_PART = 300

_log = logging.getLogger("queue_runtime.requests")


def enabled() -> bool:
    return _log.isEnabledFor(logging.DEBUG)


def record(protocol: str, operation: str, target: str, outcome: str) -> None:
    """Any part may be a client's text, so each is cut short and kept to one printable line."""
    if enabled():
        request = " ".join(_escaped(part) for part in (protocol, operation, target) if part)
        _log.debug("%s: %s", request, _escaped(outcome))


def _escaped(text: str) -> str:
    return text[:_LONGEST_PART].encode("unicode_escape").decode()
