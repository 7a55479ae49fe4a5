"""SNS's errors, under the names and wording that AWS uses, because programs match them."""

from queue_runtime import errors
from queue_runtime_broker.frontends.aws.errors import AwsError

_INVALID = "Invalid parameter: "


def invalid(what: str) -> AwsError:
    return AwsError("InvalidParameter", _INVALID + what)


def reason_of(error: AwsError) -> str:
    return error.message.removeprefix(_INVALID)


def among_attributes(error: AwsError) -> AwsError:
    """The error about one attribute, as an action that takes several words it."""
    return invalid(f"Attributes Reason: {reason_of(error)}")


def no_such_topic() -> AwsError:
    return AwsError("NotFound", "Topic does not exist", status=404)


def no_such_subscription() -> AwsError:
    return AwsError("NotFound", "Subscription does not exist", status=404)


def translated(error: errors.QueueError) -> AwsError:
    """The reply for an engine error. SDKs retry throttling and 5xx, so transient ones get those."""
    match error:
        case errors.QueueNotFound():
            return no_such_topic()
        case errors.Unauthorized():
            return AwsError("AuthorizationError", str(error), status=403)
        case errors.QueueFull():
            return AwsError("OverLimit", str(error), status=403)
        case errors.Throttled():
            return AwsError("Throttled", str(error), status=429)
        case errors.Unsupported() | errors.QueueDisabled():
            return AwsError("UnsupportedOperation", str(error))
        case errors.DataDamaged():
            return AwsError("InternalError", str(error), status=500)
        case errors.TransientError() | errors.StorageError():
            return AwsError("ServiceUnavailable", str(error), status=503)
    return invalid(str(error))
