"""Translates the Azure SDK's errors and the service's error conditions to this library's."""

import re
from collections.abc import Mapping

from azure.core.exceptions import ClientAuthenticationError, HttpResponseError
from azure.core.exceptions import ResourceNotFoundError as NotFound
from azure.servicebus import exceptions as sdk

from queue_runtime import errors
from queue_runtime.errors import QueueError


class TimedOut(errors.OutcomeUnknown):
    """The service timed out. When accepting the next session, this means that none is free."""


_CONDITIONS: Mapping[type[QueueError], str] = {
    errors.QueueNotFound: "not-found resource-deleted",
    errors.QueueExists: "entity-already-exists",
    errors.QueueDisabled: "entity-disabled",
    errors.QueueFull: "resource-limit-exceeded",
    errors.LockLost: "message-lock-lost",
    errors.SessionLockLost: "session-lock-lost",
    errors.SessionLocked: "session-cannot-be-locked",
    errors.MessageNotFound: "message-not-found",
    errors.MessageTooLarge: "message-size-exceeded",
    errors.InvalidArgument: "not-allowed argument-error argument-out-of-range invalid-field "
    "decode-error precondition-failed",
    errors.Unauthorized: "unauthorized-access auth-failed",
    errors.Unsupported: "not-implemented",
    errors.Throttled: "server-busy",
    TimedOut: "timeout",
}
_KIND_OF_CONDITION = {name: kind for kind, names in _CONDITIONS.items() for name in names.split()}
_CONDITION = re.compile(r"Error condition: (\S+?)\.?(?: |$)")
"""The SDK has no class for some conditions, and shows them only in the error's text."""
_KIND_OF_CLASS: Mapping[type[Exception], type[QueueError]] = {
    sdk.MessageAlreadySettled: errors.LockLost,
    sdk.MessageLockLostError: errors.LockLost,
    sdk.SessionLockLostError: errors.SessionLockLost,
    sdk.MessageSizeExceededError: errors.MessageTooLarge,
}
"""The errors that the SDK also raises of its own accord, with no condition."""
_KIND_OF_STATUS: Mapping[object, type[QueueError]] = {
    400: errors.InvalidArgument,
    401: errors.Unauthorized,
    403: errors.Unauthorized,
    404: errors.QueueNotFound,
    409: errors.QueueExists,
    410: errors.LockLost,
    413: errors.MessageTooLarge,
    429: errors.Throttled,
    501: errors.Unsupported,
    503: errors.Throttled,
}


def text_of(value: object) -> str:
    value = getattr(value, "value", value)  # Some conditions are members of an enum.
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")


def translated(error: BaseException, path: str) -> QueueError:
    """Return a new error on every call, so that several callers can each raise their own."""
    # The SDK wraps an error of our credential.
    if isinstance(inner := getattr(error, "inner_exception", None), QueueError):
        error = inner
    if isinstance(error, QueueError):
        again = type(error)(*error.args)
        again.__cause__ = error.__cause__
        return again
    kind, detail = _classified(error)
    return _caused(kind, path, detail or type(error).__name__, error)


def in_doubt(error: QueueError) -> QueueError:
    """If the connection failed after a request was sent, the request's outcome is unknown."""
    return unanswered(error) if type(error) is errors.ConnectionFailed else error


def unanswered(error: QueueError) -> QueueError:
    unknown = errors.OutcomeUnknown(*error.args)
    unknown.__cause__ = error.__cause__
    return unknown


def _classified(error: BaseException) -> tuple[type[QueueError], str]:
    if kind := _KIND_OF_CLASS.get(type(error)):  # type: ignore[arg-type]
        return kind, str(error)
    if isinstance(error, sdk.ServiceBusError):
        return _kind_of_sdk_error(error)
    if isinstance(error, ClientAuthenticationError):
        return errors.Unauthorized, error.message
    if isinstance(error, NotFound):
        return errors.QueueNotFound, "no queue has that name"
    if isinstance(error, HttpResponseError):
        return _kind_of_response(error), error.message
    if isinstance(error, TimeoutError):
        return errors.ConnectionFailed, "no answer came in time"
    return errors.ConnectionFailed, str(error)


def _kind_of_sdk_error(error: sdk.ServiceBusError) -> tuple[type[QueueError], str]:
    inner, detail = error.inner_exception, str(error.message)
    # With a custom port, the SDK reports a refused token as a failed connection.
    if isinstance(error, sdk.ServiceBusAuthenticationError) or hasattr(inner, "status_description"):
        status = getattr(inner, "status_code", None) or 401
        detail = text_of(getattr(inner, "status_description", None)) or detail
        return _KIND_OF_STATUS.get(status, errors.ConnectionFailed), detail
    conditions = _CONDITION.findall(detail)
    kind = _KIND_OF_CONDITION.get(conditions[-1].rpartition(":")[2]) if conditions else None
    is_of_connection = isinstance(
        error, sdk.ServiceBusConnectionError | sdk.ServiceBusCommunicationError
    )
    if kind is None or (is_of_connection and kind is not errors.Unauthorized):
        return errors.ConnectionFailed, detail
    return kind, detail


def _kind_of_response(error: HttpResponseError) -> type[QueueError]:
    if error.status_code == 409 and "40901" in error.message:
        return errors.Throttled  # Another change to the same entity is in progress.
    if error.status_code == 403 and "quota" in error.message.lower():
        return errors.QueueFull
    return _KIND_OF_STATUS.get(error.status_code, errors.ConnectionFailed)


def _caused(kind: type[QueueError], path: str, detail: str, cause: BaseException) -> QueueError:
    # Only the text distinguishes an expired token from an invalid one.
    if kind is errors.Unauthorized and "expired" in detail.lower():
        kind = errors.CredentialsExpired
    error = kind(f"Service Bus queue {path!r}: {detail}" if path else f"Service Bus: {detail}")
    error.__cause__ = cause
    return error
