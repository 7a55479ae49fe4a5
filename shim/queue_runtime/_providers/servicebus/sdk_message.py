"""Gives an AMQP message to the SDK, which encodes it."""

from typing import Any
from uuid import UUID

from azure.servicebus import ServiceBusMessage
from azure.servicebus.amqp import AmqpAnnotatedMessage

from queue_runtime._protocols.amqp import types as t
from queue_runtime._protocols.amqp import values
from queue_runtime._protocols.amqp.annotations import PARTITION_KEY
from queue_runtime._protocols.amqp.codec import decode
from queue_runtime._protocols.amqp.message import AmqpMessage, Properties, Section
from queue_runtime._providers.servicebus import codec
from queue_runtime._providers.servicebus.sdk_internals import typed
from queue_runtime.errors import InvalidArgument

_ARRAY_ITEMS = (str, bool, float, int, bytes, t.Int, t.Short, t.Byte, t.Symbol, t.Timestamp)
"""The SDK encodes other arrays wrongly, so they go as lists."""


def annotated(message: AmqpMessage) -> AmqpAnnotatedMessage:
    fields, header = message.properties or Properties(), message.header
    given = {name: v for name in codec.FIELD_NAMES if (v := getattr(fields, name)) is not None}
    annotations = _map(message.annotations)
    if annotations and PARTITION_KEY in annotations:  # The SDK routes a batch by this spelling.
        annotations[PARTITION_KEY.encode()] = annotations.pop(PARTITION_KEY)
    return AmqpAnnotatedMessage(
        **_body(message),
        header=None
        if header is None
        else {"time_to_live": header.ttl, "durable": header.durable, "priority": header.priority},
        properties=given,
        application_properties=_map(message.application_properties),
        annotations=annotations,
        delivery_annotations=_map(message.delivery_annotations),
        footer=_map(message.footer),
    )


class ScheduledMessage(ServiceBusMessage):
    """The SDK sends `raw_amqp_message`, and routes a request by the ids of the base class.

    Its `schedule_messages` gives all messages one time. That changes only the base class, so each
    message keeps its own.
    """

    def __init__(self, message: AmqpMessage) -> None:
        fields = message.properties or Properties()
        key = None if fields.group_id else (message.annotations or {}).get(PARTITION_KEY)
        ids = {"message_id": fields.message_id, "session_id": fields.group_id, "partition_key": key}
        routing: dict[str, Any] = {name: codec.label(value) for name, value in ids.items()}
        try:
            super().__init__(None, **routing)
        except ValueError as error:
            raise InvalidArgument(str(error)) from error
        self._annotated = annotated(message)

    @property
    def raw_amqp_message(self) -> AmqpAnnotatedMessage:
        return self._annotated


def _body(message: AmqpMessage) -> dict[str, Any]:
    if message.body_kind is Section.DATA:
        return {"data_body": message.body}
    contents = [_content(decode(section)[0]) for section in message.body]
    if message.body_kind is Section.SEQUENCE:
        return {"sequence_body": contents}
    return {"value_body": contents[0]}


def _map(given: dict[Any, Any] | None) -> dict[Any, Any] | None:
    return given and {key: _value(value) for key, value in given.items()}


def _content(value: Any) -> Any:
    """The value, with a stated type for each value inside it."""
    if type(value) is list:
        return list(map(_value, value))
    if type(value) is dict:
        return {_value(key): _value(each) for key, each in value.items()}
    if type(value) is t.Described:
        return _value(value.descriptor), _value(value.value)
    return value


def _value(value: Any) -> Any:
    kind = type(value)
    if kind in (str, bool, float, t.Int, UUID, type(None)):
        return value
    if kind is t.Decimal128:
        number = codec.decimal_of(value)
        return number if number.is_finite() else str(number)
    if kind in codec.UNSENDABLE:
        return _value(values.neutral(value))
    if kind is t.Array:
        is_plain = value.items and value.descriptor is None and value.kind in _ARRAY_ITEMS
        return typed(t.Array if is_plain else list, _content(value.items))
    return typed(kind, _content(value))
