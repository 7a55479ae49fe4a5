"""SQS's errors, under the names and wording that AWS uses, because SDKs and programs match them."""

from queue_runtime import errors
from queue_runtime_broker.frontends.aws.errors import AwsError, echo, invalid_parameter

_LEGACY = "AWS.SimpleQueueService."


def legacy(name: str, message: str, status: int = 400) -> AwsError:
    """An error whose Query code carries the service's old prefix."""
    return AwsError(_LEGACY + name, message, shape=name, status=status)


def invalid_value(parameter: str, value: object, reason: str) -> AwsError:
    return invalid_parameter(
        f"Value {echo(value)} for parameter {parameter} is invalid. Reason: {reason}"
    )


def in_range(parameter: str, value: int, least: int, most: int) -> int:
    if not least <= value <= most:
        raise invalid_value(parameter, value, f"Must be between {least} and {most}, if provided.")
    return value


def wrong_queue_type(parameter: str, value: object) -> AwsError:
    reason = "The request include parameter that is not valid for this queue type."
    return invalid_value(parameter, value, reason)


def message_too_long(limit: int, status: int = 400) -> AwsError:
    reason = f"Message must be shorter than {limit} bytes."
    return invalid_parameter(f"One or more parameters are invalid. Reason: {reason}", status)


def no_such_queue() -> AwsError:
    message = "The specified queue does not exist."
    return AwsError(_LEGACY + "NonExistentQueue", message, shape="QueueDoesNotExist")


def queue_exists(message: str) -> AwsError:
    return AwsError("QueueAlreadyExists", message, shape="QueueNameExists")


def no_such_resource(message: str) -> AwsError:
    return AwsError("ResourceNotFoundException", message, status=404)


def unknown_attribute(name: str) -> AwsError:
    return AwsError("InvalidAttributeName", f"Unknown Attribute {echo(name)}.")


def invalid_attribute(name: str, reason: str = "") -> AwsError:
    because = f" Reason: {reason}" if reason else ""
    return AwsError("InvalidAttributeValue", f"Invalid value for the parameter {name}.{because}")


def over_limit(message: str) -> AwsError:
    return AwsError("OverLimit", message, status=403)


def translated(error: errors.QueueError) -> AwsError:
    """The reply for an engine error. SDKs retry throttling and 5xx, so transient ones get those."""
    match error:
        case errors.QueueNotFound():
            return no_such_queue()
        case errors.QueueExists():
            return queue_exists(str(error))
        case errors.Unauthorized():
            return AwsError("AccessDenied", str(error), shape="AccessDeniedException", status=403)
        case errors.QueueFull():
            return over_limit(str(error))
        case errors.Throttled():
            return AwsError("RequestThrottled", str(error), status=403)
        case errors.Unsupported() | errors.QueueDisabled():
            return legacy("UnsupportedOperation", str(error))
        case errors.DataDamaged():
            return AwsError("InternalFailure", str(error), status=500)
        case errors.TransientError() | errors.StorageError():
            return AwsError("ServiceUnavailable", str(error), status=503)
    return invalid_parameter(str(error))
