"""The server's log, on standard error."""

import logging
import sys

_FORMAT = "%(asctime)s %(levelname)s {source}%(message)s"
_QUIET_SECONDS = 10
_MAX_REMEMBERED = 1_000


class RepeatedWarnings(logging.Filter):
    """Drops a recently shown warning, since during a database outage every call logs the same."""

    def __init__(self) -> None:
        super().__init__()
        self._shown_at: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING or record.exc_info:
            return True
        text = record.getMessage()
        shown_at = self._shown_at.get(text)
        if shown_at is not None and 0 <= record.created - shown_at < _QUIET_SECONDS:
            return False
        if len(self._shown_at) >= _MAX_REMEMBERED:
            self._shown_at.clear()
        self._shown_at[text] = record.created
        return True


def start_logging(level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(RepeatedWarnings())
    logging.basicConfig(handlers=[handler], format=_FORMAT.format(source=""))
    for name in ("queue_runtime", "queue_runtime_broker"):
        logging.getLogger(name).setLevel(level.upper())


def mark_log(source: str) -> None:
    """Start each message with the name of this process, since several write to one log."""
    for handler in logging.getLogger().handlers:
        handler.setFormatter(logging.Formatter(_FORMAT.format(source=f"[{source}] ")))
