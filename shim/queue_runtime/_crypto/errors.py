"""The errors of verification, and of the key and nonce stores."""

from enum import StrEnum
from typing import Any

from queue_runtime.errors import PermanentError, TransientError


class RefusalReason(StrEnum):
    """Why a message is refused. The values are dead-letter reasons."""

    TAMPERED = "TamperedMessage"
    STALE = "StaleMessage"
    REPLAYED = "ReplayedMessage"
    PLAINTEXT = "PlaintextRejected"
    UNKNOWN_KEY = "UnknownKey"
    EXPIRED_KEY = "ExpiredKey"


class KeyStoreUnavailable(TransientError):
    """The keys could not be fetched. No message was dead-lettered because of it."""

    __module__ = "queue_runtime"  # Tracebacks show the public name.


class NonceStoreUnavailable(TransientError):
    """The nonce store is down or full. No message was dead-lettered because of it."""

    __module__ = "queue_runtime"  # Tracebacks show the public name.


class VerificationFailed(PermanentError):
    """Stored data cannot be trusted; `reason` says why."""

    __module__ = "queue_runtime"  # Tracebacks show the public name.

    def __init__(self, text: str, reason: str = RefusalReason.TAMPERED) -> None:
        super().__init__(text)
        self.reason = str(reason)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.reason)
