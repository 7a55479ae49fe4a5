"""A message as SNS takes it. Raw delivery gives a subscription's queue the same."""

import copy
import re
from typing import Any

from queue_runtime._model.arguments import Request
from queue_runtime._model.messages import Message
from queue_runtime._protocols.sqs import envelope
from queue_runtime._protocols.sqs.names import digest, group_id_of
from queue_runtime._providers.sqs import sending
from queue_runtime._providers.sqs.topic_catalog import Topic
from queue_runtime.errors import Unsupported

NO_SCHEDULING = "SNS cannot schedule a publish: schedule a send to a queue, or use the broker"
_SUBJECT = re.compile(r"[!-~][ -~]{0,98}")


def prepare(
    topic: Topic, message: Message, attempt: tuple[Request, int], now: float
) -> sending.Outgoing:
    """`attempt` is the request and the message's place in it, which a retry repeats."""
    definition, (request, index) = topic.definition, attempt
    sending.check_size(message, definition.max_message_bytes, "topic")
    if sending.due_time(message, now) is not None:
        raise Unsupported(NO_SCHEDULING)
    if definition.ttl is not None:
        message = copy.copy(message)
        message.ttl = min(message.ttl or definition.ttl, definition.ttl)
    assert message.message_id is not None
    packed = envelope.pack_for_policies(message)
    size = sending.checked_wire_size(message, packed, topic.wire_bytes)
    entry: dict[str, Any] = {"Message": packed.body, "MessageAttributes": packed.attributes}
    if _SUBJECT.fullmatch(message.subject or ""):
        entry["Subject"] = message.subject
    order_key: object = index
    if topic.fifo:
        group = message.message_id if message.session_id is None else message.session_id
        order_key = entry["MessageGroupId"] = group_id_of(group)
        entry["MessageDeduplicationId"] = (
            digest("id", message.message_id)
            if definition.duplicate_window
            else digest("request", request.slot, request.number, index)
        )
    return sending.Outgoing(message.message_id, topic.arn, entry, size, order_key)
