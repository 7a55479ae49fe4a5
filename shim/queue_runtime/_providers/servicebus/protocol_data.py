"""Carries the parts of an AMQP message that `Message` has no field for, through a migration."""

import copy
from dataclasses import fields

from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._protocols.amqp import protocol_data, values
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.message import AmqpMessage, Header, Properties
from queue_runtime._protocols.amqp.protocol_data import PROTOCOL, AmqpData
from queue_runtime.errors import InvalidArgument

_LABELS = ("correlation_id", "content_type", "subject", "reply_to")


def attach(message: ReceivedMessage, received: AmqpMessage, in_envelope: set[str]) -> None:
    """Give `message` its protocol data, and read its values as the broker does, so both agree.

    `in_envelope` names the properties that were read from the envelope.
    """
    try:
        body, properties, data = protocol_data.split(received)
        message._protocol_data = {PROTOCOL: protocol_data.packed(data)}
    except (AmqpError, InvalidArgument):
        return  # No broker would take it in that form.
    message.body = body
    for name in message.properties.keys() & properties.keys() - in_envelope:
        message.properties[name] = properties[name]
    others = protocol_data.fields_of(data)
    for name in ("message_id", *_LABELS):
        if (original := getattr(others, name)) is not None:
            setattr(message, name, values.id_text(original))


def restore(outgoing: AmqpMessage, data: AmqpData) -> None:
    """Put back into a packed message what its first sender had set."""
    body, properties, _ = protocol_data.split(outgoing)
    protocol_data.restore_body(outgoing, body, data)
    outgoing.application_properties = (
        values.joined_properties(properties, data.originals or {}) or None
    )
    outgoing.header = header = outgoing.header or Header()
    header.durable, header.priority = data.durable, data.priority
    outgoing.annotations = (data.annotations or {}) | (outgoing.annotations or {}) or None
    outgoing.delivery_annotations, outgoing.footer = data.delivery_annotations, data.footer
    packed = outgoing.properties = outgoing.properties or Properties()
    sent = copy.copy(protocol_data.fields_of(data))
    if sent.absolute_expiry_time is not None or packed.absolute_expiry_time is not None:
        # These two carry the time to live, which has run on since.
        sent.creation_time = sent.absolute_expiry_time = None
    for field in fields(sent):
        original, text = getattr(sent, field.name), getattr(packed, field.name)
        if original is not None and (
            field.name not in protocol_data.SHARED_FIELDS or values.id_text(original) == text
        ):
            setattr(packed, field.name, original)


def plain_view(stored: AmqpMessage) -> tuple[Message, dict[str, bytes]]:
    """The message and its protocol data, for a reader that knows nothing of the envelope."""
    body, properties, data = protocol_data.split(stored)
    message, given = Message(body), stored.properties or Properties()
    message.properties, message.session_id = properties, values.id_text(given.group_id)
    for name in _LABELS:
        setattr(message, name, values.id_text(getattr(given, name)))
    if stored.header is not None and stored.header.ttl:
        message.ttl = stored.header.ttl / 1000
    return message, {PROTOCOL: protocol_data.packed(data)}
