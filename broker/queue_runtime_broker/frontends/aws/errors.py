"""The shape of an AWS error, and the errors that any service can return."""

_LONGEST_ECHO = 200


class AwsError(Exception):
    """An error reply. `code` is its name in the Query protocol, `shape` its name in JSON."""

    def __init__(self, code: str, message: str, *, shape: str = "", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.shape = shape or code
        self.status = status

    @property
    def fault(self) -> str:
        return "Sender" if self.status < 500 else "Receiver"


def echo(value: object) -> str:
    """A caller's value, cut to a length that suits an error message."""
    text = str(value)
    return text if len(text) <= _LONGEST_ECHO else f"{text[:_LONGEST_ECHO]}..."


def invalid_parameter(message: str, status: int = 400) -> AwsError:
    shape = "InvalidParameterValueException"
    return AwsError("InvalidParameterValue", message, shape=shape, status=status)


def missing_parameter(parameter: str) -> AwsError:
    message = f"The request must contain the parameter {parameter}."
    return AwsError("MissingParameter", message, shape="MissingRequiredParameterException")


def internal_failure() -> AwsError:
    message = "The broker failed to handle the request; its log has the cause."
    return AwsError("InternalFailure", message, status=500)
