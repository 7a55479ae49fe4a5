"""AMQP's standard error conditions, and the exception that carries one."""

CONNECTION_FORCED = "amqp:connection:forced"
DECODE_ERROR = "amqp:decode-error"
FRAMING_ERROR = "amqp:connection:framing-error"
HANDLE_IN_USE = "amqp:session:handle-in-use"
ILLEGAL_STATE = "amqp:illegal-state"
INTERNAL_ERROR = "amqp:internal-error"
INVALID_FIELD = "amqp:invalid-field"
MESSAGE_SIZE_EXCEEDED = "amqp:link:message-size-exceeded"
NOT_ALLOWED = "amqp:not-allowed"
NOT_FOUND = "amqp:not-found"
NOT_IMPLEMENTED = "amqp:not-implemented"
RESOURCE_LIMIT_EXCEEDED = "amqp:resource-limit-exceeded"
TRANSFER_LIMIT_EXCEEDED = "amqp:link:transfer-limit-exceeded"
UNATTACHED_HANDLE = "amqp:session:unattached-handle"
UNAUTHORIZED_ACCESS = "amqp:unauthorized-access"

MAX_DESCRIPTION_LENGTH = 1_000


class AmqpError(Exception):
    """A failure that the peer is told about, as a condition and a description."""

    def __init__(self, condition: str, description: str) -> None:
        # A description may quote the peer, and must still fit in a frame.
        description = description[:MAX_DESCRIPTION_LENGTH]
        super().__init__(f"{condition}: {description}")
        self.condition = condition
        self.description = description


class DecodeError(AmqpError):
    """Bytes that are not the AMQP value they should be."""

    def __init__(self, description: str) -> None:
        super().__init__(DECODE_ERROR, description)
