"""Programs that use each provider's own SDK, and know nothing of a migration.

Each reads a message into a dict from (kind of loss, name) to a value that compares across
providers. Nothing here uses the code with which a migration works out its plan.
"""

import json
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from azure.servicebus import NEXT_AVAILABLE_SESSION, ServiceBusClient
from azure.servicebus.amqp import AmqpAnnotatedMessage, AmqpMessageBodyType
from azure.servicebus.exceptions import OperationTimeoutError
from hypothesis import strategies as st

import queue_runtime as qr
import queue_runtime.sync
from tests.support.moto import bare_client
from tests.support.servicebus_frontend import admin_of, connection_string, receive

LOCK_SECONDS = 2
BODY, ID = ("body", "body"), ("ids", "id")
NUMBER = ("properties", "n")
"""Every message has its number in this property."""

_LABELS = ("correlation_id", "content_type", "subject", "reply_to")
_UNUSUAL_NUMBERS = ("19.90", "1e3", "1" * 30)
_NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)

_words = st.text("abcXYZ019-/", min_size=1, max_size=8)
_texts = st.text(
    st.characters(codec="utf-8", exclude_categories=["Cc", "Cn"]), min_size=1, max_size=8
)
_names = st.sampled_from([*(f"p{n}" for n in range(9)), "with space", "AWS.reserved"])
_scalars = st.one_of(
    _texts,
    st.sampled_from(["", "\0", True, False, None, uuid.UUID(int=7), _NOON]),
    st.integers(-(2**31), 2**31 - 1),
    st.floats(allow_nan=False, allow_infinity=False),
)
_bodies = st.binary(max_size=8) | _texts.map(str.encode)


def _comparable(value):
    """Azure's SDK gives text as bytes, and a time as milliseconds."""
    if isinstance(value, datetime):
        value = value.timestamp() * 1000
    if isinstance(value, bool):
        return repr(value)
    if isinstance(value, int | float):
        return Decimal(repr(value))
    return value.encode() if isinstance(value, str) else value


def _reading(message_id, body, labels, properties, has_ttl):
    return {
        ID: message_id,
        BODY: body,
        **{("labels", name): text for name, text in labels.items() if text is not None},
        **{("properties", name): _comparable(value) for name, value in properties.items()},
        **({("time to live", "time to live"): True} if has_ttl else {}),
    }


class BrokerProgram:
    contents = st.fixed_dictionaries(
        {"body": _bodies, "properties": st.dictionaries(_names, _scalars | st.binary(max_size=3))},
        optional=dict.fromkeys(_LABELS, _words) | {"ttl": st.just(3600)},
    )
    corners = (
        {"body": b"\xff\0", "properties": {f"p{n}": n for n in range(9)}, "subject": "s"},
        {"body": b"", "properties": {"p0": b"raw", "p1": True, "p2": _NOON}, "ttl": 3600},
    )

    def __init__(self, server):
        self._client = qr.sync.connect(server.url)

    def close(self):
        self._client.close()

    def create(self, name, sessions):
        definition = qr.QueueDefinition(name, sessions=sessions, lock_duration=LOCK_SECONDS)
        self._client.create_queue(definition)

    def send(self, name, number, session_id, content, fate=None):
        queue = self._client.queue(name)
        content = content | {"properties": {"n": number} | content["properties"]}
        queue.send(qr.Message(**content, session_id=session_id))
        if fate is None:
            return
        receiver = queue.accept_session(session_id) if session_id else queue
        (message,) = receiver.receive(wait=10)
        receiver.defer(message) if fate == "deferred" else receiver.dead_letter(message, "Broken")
        if session_id:
            receiver.close()

    def waiting(self, name):
        return [
            _reading(
                each.message_id,
                each.body,
                {label: getattr(each, label) for label in (*_LABELS, "session_id")},
                each.properties,
                each.ttl,
            )
            for each in self._client.queue(name).peek(100)
            if each.state == "active"
        ]


class AzureProgram:
    _fields = (*_LABELS, "to", "reply_to_group_id", "content_encoding")
    contents = st.fixed_dictionaries(
        {
            "body": st.one_of(
                st.fixed_dictionaries({"data_body": st.lists(_bodies, min_size=1, max_size=2)}),
                st.fixed_dictionaries({"value_body": st.dictionaries(_words, st.integers(0, 9))}),
                st.fixed_dictionaries({"sequence_body": st.just([1, "two"])}),
            ),
            "fields": st.dictionaries(st.sampled_from(_fields), _words),
            "properties": st.dictionaries(_names, _scalars),
            "ttl": st.sampled_from([None, 3_600_000]),
        }
    )
    corners = (
        {
            "body": {"value_body": {"a": 1}},
            "fields": {"to": "there", "reply_to_group_id": "replies", "subject": "s"},
            "properties": {"p0": True, "p1": _NOON, "p2": 0.5},
            "ttl": 3_600_000,
        },
        {
            "body": {"data_body": [b"two", b"parts"]},
            "fields": {},
            "properties": {f"p{n}": n for n in range(9)},
            "ttl": None,
        },
    )

    def __init__(self, server):
        self._server = server
        self._client = ServiceBusClient.from_connection_string(connection_string(server))
        self._senders = {}

    def close(self):
        self._client.close()

    def create(self, name, sessions):
        with admin_of(self._server) as admin:
            lock = timedelta(seconds=LOCK_SECONDS)
            admin.create_queue(name, requires_session=sessions, lock_duration=lock)

    def send(self, name, number, session_id, content, fate=None):
        if name not in self._senders:
            self._senders[name] = self._client.get_queue_sender(name)
        message = AmqpAnnotatedMessage(
            **content["body"],
            properties=content["fields"] | {"message_id": f"m{number}", "group_id": session_id},
            application_properties={"n": number} | content["properties"],
            header={"time_to_live": content["ttl"]},
        )
        self._senders[name].send_messages(message)
        if fate is not None:
            with self._client.get_queue_receiver(name, session_id=session_id) as receiver:
                (taken,) = receive(receiver, 1)
                if fate == "deferred":
                    receiver.defer_message(taken)
                else:
                    receiver.dead_letter_message(taken, "Broken")

    def waiting(self, name, session_ids=(None,)):
        found = []
        for session_id in session_ids:
            with self._client.get_queue_receiver(name, session_id=session_id) as receiver:
                found += [self.read(each) for each in receiver.peek_messages(100) if not each.state]
        return found

    def consume(self, name, sessions, handle, stop):
        options = {"session_id": NEXT_AVAILABLE_SESSION, "max_wait_time": 1} if sessions else {}
        while not stop.is_set():
            try:
                with self._client.get_queue_receiver(name, **options) as receiver:
                    while not stop.is_set():
                        batch = receiver.receive_messages(1, max_wait_time=0.3)
                        for message in batch:
                            handle(self.read(message))
                            receiver.complete_message(message)
                        if sessions and not batch:
                            break
            except OperationTimeoutError:
                continue

    @staticmethod
    def read(message):
        raw = message.raw_amqp_message
        body = raw.body if raw.body_type is AmqpMessageBodyType.VALUE else list(raw.body)
        is_plain = raw.body_type is AmqpMessageBodyType.DATA and len(body) == 1
        names = (*_LABELS, "session_id", "to", "reply_to_session_id")
        labels = {name: getattr(message, name) for name in names}
        labels["content_encoding"] = raw.properties.content_encoding
        return _reading(
            message.message_id,
            body[0] if is_plain else (raw.body_type, body),
            labels,
            {name.decode(): value for name, value in message.application_properties.items()},
            message.time_to_live,
        )


def _attribute(kinds, field, values):
    return st.fixed_dictionaries({"DataType": st.sampled_from(kinds), field: values})


class SqsProgram:
    _attributes = st.one_of(
        _attribute(["String", "String.label"], "StringValue", _texts),
        _attribute(["Binary", "Binary.gzip"], "BinaryValue", st.binary(min_size=1, max_size=3)),
        _attribute(
            ["Number", "Number.float"],
            "StringValue",
            st.sampled_from(_UNUSUAL_NUMBERS) | st.integers(-999, 999).map(str),
        ),
    )
    contents = st.fixed_dictionaries(
        {
            "body": _texts,
            "attributes": st.dictionaries(
                st.sampled_from([f"p{n}" for n in range(9)]), _attributes
            ),
        },
        optional={"trace": st.just("Root=1-5759e988-bd862e3fe1be46a994272793")},
    )
    corners = (
        {
            "body": "price",
            "attributes": {
                "p0": {"DataType": "Number.float", "StringValue": "19.90"},
                "p1": {"DataType": "Binary", "BinaryValue": b"\xff"},
            },
            "trace": "Root=1-5759e988-bd862e3fe1be46a994272793",
        },
        {
            "body": "ten attributes",
            "attributes": {f"p{n}": {"DataType": "String", "StringValue": "x"} for n in range(9)},
        },
    )

    def __init__(self, endpoint):
        self._sqs = bare_client(endpoint)
        self._sent = []
        self._suffix = ""

    def close(self):
        self._sqs.close()

    def _url(self, name):
        return self._sqs.get_queue_url(QueueName=name + self._suffix)["QueueUrl"]

    def create(self, name, sessions):
        self._suffix = ".fifo" if sessions else ""
        attributes = {"VisibilityTimeout": str(LOCK_SECONDS)}
        attributes |= {"FifoQueue": "true"} if sessions else {}
        failed = self._sqs.create_queue(
            QueueName=f"{name}-failed{self._suffix}", Attributes=attributes
        )
        found = self._sqs.get_queue_attributes(
            QueueUrl=failed["QueueUrl"], AttributeNames=["QueueArn"]
        )
        policy = {"deadLetterTargetArn": found["Attributes"]["QueueArn"], "maxReceiveCount": 9}
        attributes["RedrivePolicy"] = json.dumps(policy)
        self._sqs.create_queue(QueueName=name + self._suffix, Attributes=attributes)

    def send(self, name, number, session_id, content, fate=None):
        """SQS has no deferral, so either fate makes a dead letter."""
        attributes = {"n": {"DataType": "Number", "StringValue": str(number)}} | content[
            "attributes"
        ]
        more, system = {}, {}
        if session_id:
            more = {"MessageGroupId": session_id, "MessageDeduplicationId": f"d{number}"}
            system |= more
        if trace := content.get("trace"):
            system["AWSTraceHeader"] = trace
            more["MessageSystemAttributes"] = {
                "AWSTraceHeader": {"DataType": "String", "StringValue": trace}
            }
        reply = self._sqs.send_message(
            QueueUrl=self._url(f"{name}-failed" if fate else name),
            MessageBody=content["body"],
            MessageAttributes=attributes,
            **more,
        )
        if fate is None:
            sent = {"Body": content["body"], "MessageAttributes": attributes, "Attributes": system}
            self._sent.append(self.read(reply | sent))

    def waiting(self, name):
        """SQS cannot be peeked, so this is what was sent."""
        return self._sent

    def consume(self, name, sessions, handle, stop):
        self._suffix = ".fifo" if sessions else ""
        url, everything = (
            self._url(name),
            {"AttributeNames": ["All"], "MessageAttributeNames": ["All"]},
        )
        while not stop.is_set():
            reply = self._sqs.receive_message(QueueUrl=url, WaitTimeSeconds=1, **everything)
            for message in reply.get("Messages", ()):
                handle(self.read(message))
                self._sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])

    @staticmethod
    def read(message):
        system, properties, types = message["Attributes"], {}, {}
        for name, attribute in message["MessageAttributes"].items():
            kind, text = attribute["DataType"], attribute.get("StringValue")
            is_number = kind.startswith("Number") and text not in _UNUSUAL_NUMBERS[2:]
            properties[name] = Decimal(text) if is_number else text or attribute["BinaryValue"]
            if "." in kind or (kind.startswith("Number") and text in _UNUSUAL_NUMBERS):
                types["property types", name] = kind, text
        labels = {
            "session_id": system.get("MessageGroupId"),
            "AWSTraceHeader": system.get("AWSTraceHeader"),
        }
        found = _reading(message["MessageId"], message["Body"].encode(), labels, properties, False)
        return found | types
