"""A message's protocol data: what only SQS, or only AMQP, knows about it, by protocol."""

from collections.abc import Mapping

from queue_runtime._model import properties as typed
from queue_runtime._model.messages import Message
from queue_runtime._protocols.amqp import protocol_data as amqp
from queue_runtime._protocols.sqs import protocol_data as sqs
from queue_runtime.errors import InvalidArgument

_CHECKS = {sqs.PROTOCOL: sqs.check, amqp.PROTOCOL: amqp.check}
_UNCOUNTED_BYTES = 16 * 1024


def check(protocol_data: Mapping[str, bytes], body: bytes) -> None:
    """Refuse data that a front end could not turn back into a message."""
    for protocol, stored in protocol_data.items():
        if protocol not in _CHECKS:
            raise InvalidArgument(f"this release knows no protocol {protocol[:100]!r}")
        _CHECKS[protocol](stored, body)


def size_of(protocol_data: Mapping[str, bytes], message: Message) -> int:
    """What counts towards a size limit. The data repeats the properties, which count already."""
    size = sum(map(len, protocol_data.values())) - _UNCOUNTED_BYTES
    return max(0, size - 2 * typed.size_of(message.properties)) if size > 0 else 0
