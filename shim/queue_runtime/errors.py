"""Every error the product raises.

QueueError
├── TransientError    trying again may work
│   ├── ConnectionFailed ── OutcomeUnknown
│   └── Throttled, CircuitOpen, SessionLocked, QueueFull
└── PermanentError    trying again will not
    ├── LockLost ── SessionLockLost
    └── QueueNotFound, QueueExists, QueueDisabled, MessageNotFound, MessageTooLarge,
        InvalidArgument, Unauthorized, Unsupported, BatchFailed, StorageError ── DataDamaged
"""

from collections.abc import Sequence
from typing import Any

from queue_runtime._model.send_result import SendResult


class QueueError(Exception):
    """The base of every error."""


class TransientError(QueueError):
    """A failure that may pass, so the call is worth repeating."""


class PermanentError(QueueError):
    """A failure that repeating the call will not cure."""


class ConnectionFailed(TransientError):
    """The provider could not be reached, or did not answer in time."""


class OutcomeUnknown(ConnectionFailed):
    """The connection failed during a commit, and the change may or may not have been made."""


class Throttled(TransientError):
    """The provider is overloaded and did nothing."""


class CircuitOpen(TransientError):
    """The circuit breaker refused the call without trying it."""


class SessionLocked(TransientError):
    """Another receiver holds the session."""


class QueueFull(TransientError):
    """The queue is at one of its limits; nothing was written."""


class QueueNotFound(PermanentError):
    """No queue has that name."""


class QueueExists(PermanentError):
    """A queue of that name exists with another definition."""


class QueueDisabled(PermanentError):
    """An administrator has turned sending or receiving off for the queue."""


class LockLost(PermanentError):
    """The lock expired or was already used; nothing was changed."""


class SessionLockLost(LockLost):
    """The session's lock expired or the session was closed."""


class MessageNotFound(PermanentError):
    """No scheduled or deferred message has that sequence number."""


class MessageTooLarge(PermanentError):
    """A message, batch or session state is over its size limit; nothing was written."""


class InvalidArgument(PermanentError):
    """An argument or setting is malformed or out of range."""


class Unauthorized(PermanentError):
    """The credentials are wrong, or lack a right."""


class CredentialsExpired(Unauthorized, TransientError):
    """A token has run out, and a new one may follow. Nothing was done."""


class Unsupported(PermanentError):
    """The provider cannot do this. The message says what to do instead."""


class StorageError(PermanentError):
    """The database cannot be used: it refuses access, is not a broker's, or is too new."""


class DataDamaged(StorageError):
    """A stored log row, body or snapshot fails its checksum or is missing."""


class BatchFailed(PermanentError):
    """Part of a batch failed on a provider without atomic batches.

    `outcomes` has one entry per message, in order: its error, or else its result.
    """

    def __init__(self, text: str, outcomes: Sequence[SendResult | QueueError | None] = ()) -> None:
        super().__init__(text)
        self.outcomes = list(outcomes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.outcomes)


def error_named(name: str) -> type[QueueError]:
    """The class that a server's reply names; `QueueError` if this release does not know it."""
    found = globals().get(name)
    return found if isinstance(found, type) and issubclass(found, QueueError) else QueueError
