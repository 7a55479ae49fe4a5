"""What a program would find changed in a message, worked out by comparing two readings of it."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from queue_runtime._model.properties import PropertyValue
from queue_runtime._protocols.amqp import codec
from queue_runtime._protocols.amqp import protocol_data as amqp
from queue_runtime._protocols.amqp.annotations import PARTITION_KEY
from queue_runtime._protocols.sqs import envelope
from queue_runtime._protocols.sqs import protocol_data as sqs
from queue_runtime._providers.migration import PlainMessage

_LABELS = ("session_id", "correlation_id", "content_type", "subject", "reply_to")
_AMQP_FIELDS = {
    "to": "to",
    "reply_to_group_id": "reply_to_session_id",
    "user_id": "user_id",
    "content_encoding": "content_encoding",
    "group_sequence": "group_sequence",
}
_MOST_PARTS_NAMED = 30


class Part(NamedTuple):
    """A part of a message that a program can read."""

    kind: str
    """The kind of loss that it is to miss it."""
    name: str


def missing(before: PlainMessage, after: PlainMessage) -> list[Part]:
    """The parts of `before` that `after` lacks, or has with another value."""
    found = dict(_parts(after))
    return [part for part, value in _parts(before) if part not in found or found[part] != value]


def _parts(plain: PlainMessage) -> Iterator[tuple[Part, object]]:
    message = plain.message
    yield Part("body", "the body"), message.body
    for name in _LABELS:
        if (text := getattr(message, name)) is not None:
            yield Part("labels", name), text
    if message.ttl is not None:
        yield Part("time to live", "the time to live"), True
    for name, value in message.properties.items():
        yield Part("properties", f"property {name[:100]!r}"), _comparable(value)
    for name in ("dead_letter_reason", "dead_letter_description"):
        if text := getattr(plain, name):
            yield Part("dead-letter reasons", name), text
    yield from _sqs_parts(plain)
    yield from _amqp_parts(plain)


def _comparable(value: PropertyValue) -> object:
    """In Python True equals 1, and NaN does not equal itself."""
    return (repr(value),) if isinstance(value, bool) or value != value else value


def _type_of(name: str) -> Part:
    return Part("property types", f"the type or spelling of property {name[:100]!r}")


def _sqs_parts(plain: PlainMessage) -> Iterator[tuple[Part, object]]:
    if (data := sqs.unpacked(plain.protocol_data)) is None:
        return
    if data.trace_header:
        yield Part("labels", "AWSTraceHeader"), data.trace_header
    properties = plain.message.properties
    for name, attribute in sqs.attributes_of(data).items():
        if name in properties and not envelope.is_usual(attribute, properties[name]):
            yield _type_of(name), attribute


def _amqp_parts(plain: PlainMessage) -> Iterator[tuple[Part, object]]:
    if amqp.PROTOCOL not in plain.protocol_data:
        return
    data = amqp.unpacked(plain.protocol_data)
    if data.body_form in ("VALUE", "SEQUENCE") or data.body_lengths:
        yield Part("body", "the body's AMQP type and sections"), (data.body_form, data.body_lengths)
    given = amqp.fields_of(data)
    for field, name in _AMQP_FIELDS.items():
        if (value := getattr(given, field)) is not None:
            yield Part("labels", name), value
    if data.priority is not None:
        yield Part("labels", "priority"), data.priority
    for section in ("annotations", "delivery_annotations", "footer"):
        entries: dict[Any, Any] = getattr(data, section) or {}
        for key, value in entries.items():
            # The SDKs repeat a session's id as its partition key.
            if (key, value) != (PARTITION_KEY, plain.message.session_id):
                yield Part("labels", f"{section}[{str(key)[:100]!r}]"), codec.encode(value)
    for name, value in (data.originals or {}).items():
        # Another provider has numbers and text too, whatever their width.
        if not isinstance(value, int | float | str):
            yield _type_of(name), codec.encode(value)


class Tally:
    """Counts messages by the kind of their differences, and keeps a few names as examples."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._names: dict[str, dict[str, None]] = {}

    def add(self, message_id: str, parts: Collection[Part]) -> None:
        for kind in dict.fromkeys(part.kind for part in parts):
            self._counts[kind] += 1
            self._examples.setdefault(kind, message_id)
        for kind, name in parts:
            names = self._names.setdefault(kind, {})
            is_full = name not in names and len(names) >= _MOST_PARTS_NAMED
            names["others" if is_full else name] = None

    def described(self) -> Iterator[tuple[str, str, str]]:
        """Each kind, the parts that differ, and the messages that have them."""
        for kind, count in self._counts.items():
            yield kind, ", ".join(self._names[kind]), which_messages(count, self._examples[kind])


def which_messages(count: int, first_id: str) -> str:
    return f"message {first_id!r}" if count == 1 else f"{count:,} messages, such as {first_id!r}"
