"""Messages and subscriptions in the terms of the SDK that made them."""

from typing import Any, NamedTuple

from queue_runtime._model.properties import PropertyValue
from queue_runtime._protocols.amqp import annotations, protocol_data, types, values
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.aws import sns_data, sqs_messages
from queue_runtime_broker.engine.content import Content
from queue_runtime_broker.frontends.console.formats import SHOWN_BYTES, property_text

_TYPE_NAMES = {"str": "string", "NoneType": "null", "bool": "boolean"}
_AMQP_TYPE_NAMES = _TYPE_NAMES | {
    "int": "long",
    "float": "double",
    "bytes": "binary",
    "dict": "map",
}
_AMQP_FIELDS = {
    "to": "To",
    "reply_to_group_id": "Reply to session id",
    "user_id": "User id",
    "content_encoding": "Content encoding",
    "creation_time": "Creation time",
    "absolute_expiry_time": "Absolute expiry time",
    "group_sequence": "Group sequence",
}
_SYSTEM_PROPERTIES = {
    "To": "To",
    "ReplyToSessionId": "Reply to session id",
    "PartitionKey": "Partition key",
}
_MAX_FIELDS = 100


class Property(NamedTuple):
    name: str
    type: str
    text: str
    note: str = ""


def properties_of(content: Content) -> list[Property]:
    """One that a rule or a receiver has changed since is shown as it is now."""
    if protocol_data.PROTOCOL in content.protocol_data:
        originals = protocol_data.unpacked(content.protocol_data).originals or {}
        joined = values.joined_properties(content.properties, originals)
        return [
            Property(name, _type_name(value, _AMQP_TYPE_NAMES), _amqp_text(value))
            for name, value in joined.items()
        ]
    data = sns_data.publish_data(content) or sqs_messages.data_of(content)
    attributes = (data and data.attributes) or {}
    spellings = (data and data.spellings) or {}
    unchanged = sqs_messages.properties_from(attributes)

    def shown(name: str, value: PropertyValue) -> Property:
        if name not in unchanged or unchanged[name] != value:
            return Property(name, _type_name(value, _TYPE_NAMES), property_text(value))
        attribute = attributes[name]
        text = property_text(attribute.string_value or attribute.binary_value)
        if name not in spellings:
            return Property(name, attribute.data_type, text)
        spelled = spellings[name][:SHOWN_BYTES]
        return Property(name, attribute.data_type, spelled, f"Receivers get {text}")

    return [shown(name, value) for name, value in content.properties.items()]


def protocol_fields(content: Content) -> dict[str, dict[str, str]]:
    """What only one protocol knows of the message, by that protocol's name."""
    sections: dict[str, dict[str, Any]] = {}
    if published := sns_data.publish_data(content):
        sections["SNS"] = {
            "MessageId": sqs_messages.message_id_of(content),
            "Deduplication id": published.deduplication_id,
            "Trace header": published.trace_header,
            "Message for SQS": published.sqs_message,
        }
    if sent := sqs_messages.data_of(content):
        sections["SQS"] = {
            "MessageId": sqs_messages.shown_id(content, sent),
            "Group id": (content.session_id if sent.group_id is None else sent.group_id) or None,
            "Deduplication id": sent.deduplication_id,
            "Trace header": sent.trace_header,
            "Sender": sent.sender,
        }
    sections["Service Bus"] = _service_bus_fields(content)
    present = {
        protocol: {name: _amqp_text(value) for name, value in fields.items() if value is not None}
        for protocol, fields in sections.items()
    }
    return {protocol: fields for protocol, fields in present.items() if fields}


def _service_bus_fields(content: Content) -> dict[str, Any]:
    data = protocol_data.unpacked(content.protocol_data)
    sent = protocol_data.fields_of(data)
    fields = {label: getattr(sent, name) for name, label in _AMQP_FIELDS.items()}
    fields |= {"Priority": data.priority, "Body section": data.body_form and data.body_form.lower()}
    for section in (data.annotations, data.delivery_annotations, data.footer):
        for key, value in list((section or {}).items())[:_MAX_FIELDS]:
            fields["Partition key" if key == annotations.PARTITION_KEY else str(key)] = value
    # A rule's action changes these, and leaves the AMQP data as it was.
    for name, value in content.system_properties.items():
        fields[_SYSTEM_PROPERTIES.get(name, name)] = value
    return fields


def _type_name(value: object, names: dict[str, str]) -> str:
    if isinstance(value, types.Described):
        return str(value.descriptor)[:200]
    name = type(value).__name__
    return names.get(name, name.lower())


def _amqp_text(value: Any) -> str:
    if isinstance(value, list | dict | types.Array):
        return str(value.items if isinstance(value, types.Array) else value)[:SHOWN_BYTES]
    return property_text(values.neutral(value))


class SnsSubscription(NamedTuple):
    arn: str
    endpoint: str
    raw: bool


def sns_subscription(subscription: Subscription) -> SnsSubscription | None:
    if not sns_data.is_from_sns(subscription):
        return None
    data = sns_data.subscription_data(subscription)
    arn = f"{data.topic_arn}:{subscription.name}"
    return SnsSubscription(arn, data.endpoint, subscription.format == sns_data.RAW)
