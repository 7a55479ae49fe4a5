"""Our errors as the conditions and statuses from which the Azure SDKs choose their exceptions."""

import logging
from typing import NamedTuple

from queue_runtime import errors as ours
from queue_runtime._protocols.amqp import errors as amqp
from queue_runtime._protocols.amqp.errors import AmqpError

log = logging.getLogger("queue_runtime.servicebus")

ARGUMENT_ERROR = "com.microsoft:argument-error"
TIMEOUT = "com.microsoft:timeout"
_SERVER_BUSY = "com.microsoft:server-busy"


def forwarding_is_on() -> ours.InvalidArgument:
    # Libraries that are built on the SDKs recognise Azure's wording.
    return ours.InvalidArgument(
        "Cannot create a message receiver on an entity with auto-forwarding enabled. "
        "Receive from the entity that it forwards to."
    )


class Refusal(NamedTuple):
    status: int
    error: AmqpError


_CONDITIONS: dict[type, tuple[int, str]] = {
    ours.QueueNotFound: (404, amqp.NOT_FOUND),
    ours.QueueExists: (409, "com.microsoft:entity-already-exists"),
    ours.QueueDisabled: (400, "com.microsoft:entity-disabled"),
    ours.QueueFull: (403, amqp.RESOURCE_LIMIT_EXCEEDED),
    ours.LockLost: (410, "com.microsoft:message-lock-lost"),
    ours.SessionLockLost: (410, "com.microsoft:session-lock-lost"),
    ours.SessionLocked: (410, "com.microsoft:session-cannot-be-locked"),
    ours.MessageNotFound: (404, "com.microsoft:message-not-found"),
    ours.MessageTooLarge: (403, amqp.MESSAGE_SIZE_EXCEEDED),
    ours.InvalidArgument: (400, amqp.NOT_ALLOWED),
    ours.Unauthorized: (401, amqp.UNAUTHORIZED_ACCESS),
    ours.Unsupported: (501, amqp.NOT_IMPLEMENTED),
    ours.OutcomeUnknown: (408, TIMEOUT),
    ours.TransientError: (503, _SERVER_BUSY),
    ours.QueueError: (500, amqp.INTERNAL_ERROR),
}


def refusal_of(error: Exception) -> Refusal:
    if isinstance(error, AmqpError):
        return Refusal(400, error)
    for kind in type(error).__mro__:
        if kind in _CONDITIONS:
            status, condition = _CONDITIONS[kind]
            return Refusal(status, AmqpError(condition, _encodable(str(error))))
    log.error("a Service Bus request failed unexpectedly", exc_info=error)
    return Refusal(500, AmqpError(amqp.INTERNAL_ERROR, "an internal error; the broker logged it"))


def amqp_error(error: Exception) -> AmqpError:
    return refusal_of(error).error


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
