"""The HTTP status of each error, for the native API and the console."""

from queue_runtime import errors
from queue_runtime_broker.frontends.common.access import Forbidden

_STATUSES: dict[type, int] = {
    errors.InvalidArgument: 400,
    errors.Unsupported: 400,
    errors.Unauthorized: 401,
    Forbidden: 403,
    errors.QueueNotFound: 404,
    errors.MessageNotFound: 404,
    errors.QueueExists: 409,
    errors.QueueDisabled: 409,
    errors.SessionLocked: 409,
    errors.LockLost: 410,
    errors.MessageTooLarge: 413,
    errors.Throttled: 429,
    errors.QueueFull: 429,
    errors.TransientError: 503,
    errors.StorageError: 503,
    errors.DataDamaged: 500,
    errors.QueueError: 500,
}


def status_of(error: Exception) -> int:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)
