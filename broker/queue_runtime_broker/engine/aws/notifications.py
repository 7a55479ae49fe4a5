"""The copy that an SNS subscription puts in its queue: wrapped in a notification, or raw."""

import base64
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from queue_runtime._protocols.sqs import envelope, text
from queue_runtime._protocols.sqs.limits import MAX_ATTRIBUTES
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX, group_id_of
from queue_runtime_broker.core.commands import NewMessage
from queue_runtime_broker.core.message_uuids import uuid_for
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.aws import queue_data, sns_data, sqs_messages
from queue_runtime_broker.engine.aws.signing import CERTIFICATE_PATH, Signer
from queue_runtime_broker.engine.aws.sns_data import PublishData
from queue_runtime_broker.engine.aws.sqs_messages import (
    AttributeValue,
    MessageAttributes,
    MessageData,
    sequence_number,
)
from queue_runtime_broker.engine.content import Content, encode_content
from queue_runtime_broker.times import precise, time_of

_SIGNED_FIELDS = ("Message", "MessageId", "Subject", "Timestamp", "TopicArn", "Type")


class FormatInput(NamedTuple):
    signer: Signer
    topic: str
    settings: Settings
    """The topic's."""
    subscription: Subscription
    target: Settings
    """Those of the queue that gets the copy."""
    content: Content
    """The message, after any action. Other copies share it, so do not change it."""
    size: int
    now: int
    log_time: int

    @property
    def fifo(self) -> bool:
        return self.topic.endswith(FIFO_SUFFIX)


class Formatted(NamedTuple):
    message: NewMessage
    problem: str | None = None
    """Why the subscription's queue must not be given it as a live message."""


def _sequence_field(sequence: int) -> bytes:
    return f'"SequenceNumber":"{sequence_number(sequence)}"'.encode()


class UnnumberedMessage(NewMessage):
    """A FIFO topic's notification, which holds a number that only the commit decides."""

    def numbered(self, sequence: int) -> NewMessage:
        # The field comes before any text of the publisher's, and its length does not change.
        payload = self.payload.replace(_sequence_field(0), _sequence_field(sequence), 1)
        return replace(self, payload=payload)


async def raw(given: FormatInput) -> Formatted:
    content = given.content
    published = sns_data.publish_data(content)
    if published is None:
        # It stays whole, and SQS shows it as it shows any message from another protocol.
        return Formatted(_encoded(given, replace(content, session_id=_group(given)), given.size))

    body = published.body_for_sqs(content)
    if text.is_legal_utf8(body):
        copy = _for_sqs(given, body, published.attributes, published)
    else:
        copy = replace(content, body=body, session_id=_group(given), protocol_data={})
    message = _encoded(given, copy, len(body) + sqs_messages.size_of(published.attributes))
    if (count := len(published.attributes)) > MAX_ATTRIBUTES:
        problem = f"raw delivery takes {MAX_ATTRIBUTES} attributes, and the message has {count}"
        return Formatted(message, problem)
    return Formatted(message)


async def wrapped(given: FormatInput) -> Formatted:
    published = sns_data.publish_data(given.content) or _as_published(given.content)
    body = msgspec.json.encode(await _notification(given, published))
    # JSON escapes control characters itself, which leaves these two that SQS forbids.
    body = body.replace("\ufffe".encode(), rb"\ufffe").replace("\uffff".encode(), rb"\uffff")
    message = _encoded(given, _for_sqs(given, body, {}, published), len(body))
    return Formatted(UnnumberedMessage(**asdict(message)) if given.fifo else message)


def _as_published(content: Content) -> PublishData:
    """A message from another protocol. What SNS cannot express goes into the envelope attribute."""
    if (sent := sqs_messages.data_of(content)) is not None:
        body = sqs_messages.body_text(content.body, sent.body_form)
        return PublishData(1, sent.attributes or {}, sent.deduplication_id, body, sent.trace_header)
    message = sqs_messages.as_message(content, content.body)
    message.subject = None
    with_ids = sqs_messages.message_id_of(content) != content.message_id
    body, plain = envelope.pack(message, with_ids=with_ids, most_plain=len(content.properties))
    return PublishData(1, sqs_messages.attributes_from(plain), sqs_message=body)


async def _notification(given: FormatInput, published: PublishData) -> dict[str, Any]:
    content, subscriber = given.content, sns_data.subscription_data(given.subscription)
    fields: dict[str, Any] = {
        "Type": "Notification",
        "MessageId": sqs_messages.message_id_of(content),
        "SequenceNumber": sequence_number(0) if given.fifo else None,
        "TopicArn": subscriber.topic_arn,
        "Subject": content.subject or None,
        "Message": published.body_for_sqs(content).decode(),
        "Timestamp": precise(time_of(content.sent_at or given.now)),
    }
    fields = {name: value for name, value in fields.items() if value is not None}
    if not given.fifo:
        version = sns_data.topic_data(given.settings).attributes.get("SignatureVersion", "1")
        signed = "".join(f"{name}\n{fields[name]}\n" for name in _SIGNED_FIELDS if name in fields)
        fields["SignatureVersion"] = version
        fields["Signature"] = await given.signer.sign(signed.encode(), version)
        fields["SigningCertURL"] = subscriber.base_url + CERTIFICATE_PATH
    arn = f"{subscriber.topic_arn}:{given.subscription.name}"
    fields["UnsubscribeURL"] = f"{subscriber.base_url}/?Action=Unsubscribe&SubscriptionArn={arn}"
    if published.attributes:
        fields["MessageAttributes"] = {
            name: {"Type": attribute.data_type, "Value": _value_text(attribute)}
            for name, attribute in published.attributes.items()
        }
    return fields


def _value_text(attribute: AttributeValue) -> str:
    return attribute.string_value or base64.b64encode(attribute.binary_value or b"").decode()


def _for_sqs(
    given: FormatInput, body: bytes, attributes: MessageAttributes, published: PublishData
) -> Content:
    """The copy keeps the broker's id, by which its history is found. SQS shows one of its own."""
    source, group = given.content, _group(given)
    distinction = f"{sqs_messages.message_id_of(source)} {given.subscription.name}"
    data = MessageData(
        1,
        deduplication_id=published.deduplication_id,
        attributes=attributes or None,
        trace_header=published.trace_header,
        message_id=uuid_for(source.message_id, distinction),
        spellings=published.spellings if attributes else None,
    )
    # Another protocol's session id may be one that SQS forbids as a group.
    if group is not None and (shown := group_id_of(group)) != group:
        data.group_id = shown
    copy = Content(body, source.message_id, given.now, group, origin=source.origin)
    return sqs_messages.to_content(copy, data, given.target.sessions)


def _group(given: FormatInput) -> str | None:
    """A FIFO topic does not pass its groups on to a standard queue."""
    return None if given.fifo and not given.target.sessions else given.content.session_id


def _encoded(given: FormatInput, copy: Content, size: int) -> NewMessage:
    """The topic has applied the message's own schedule, which leaves the queue's delay."""
    delay_ms = queue_data.delay(given.target) * 1000
    if held_until := queue_data.data_of(given.target).held_until:
        delay_ms = max(delay_ms, held_until - given.log_time)
    message = encode_content(copy, size=size, delay_ms=delay_ms, detect_duplicates=False)
    return replace(message, scheduled_for=0, tenant=_group(given))
