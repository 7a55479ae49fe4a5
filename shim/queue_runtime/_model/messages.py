"""Messages as programs send and receive them."""

import itertools
import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from queue_runtime._model import properties as typed
from queue_runtime._model import validation
from queue_runtime._model.limits import MAX_ID_LENGTH, MAX_LABEL_LENGTH
from queue_runtime._model.properties import Properties, PropertyValue
from queue_runtime._model.send_result import SendResult as SendResult
from queue_runtime._model.validation import Duration
from queue_runtime.errors import InvalidArgument


@dataclass(slots=True, init=False, repr=False)
class Message:
    """A message to send. A `str` body is sent as UTF-8.

    `ttl` and `delay` are seconds or timedeltas, and read back as seconds.
    """

    body: bytes
    message_id: str | None
    session_id: str | None
    correlation_id: str | None
    content_type: str | None
    subject: str | None
    reply_to: str | None
    properties: Properties
    ttl: float | None
    delay: float | None
    scheduled_for: datetime | None

    def __init__(
        self,
        body: bytes | bytearray | memoryview | str,
        *,
        message_id: str | None = None,
        session_id: str | None = None,
        correlation_id: str | None = None,
        content_type: str | None = None,
        subject: str | None = None,
        reply_to: str | None = None,
        properties: Mapping[str, PropertyValue] | None = None,
        ttl: Duration | None = None,
        delay: Duration | None = None,
        scheduled_for: datetime | None = None,
    ) -> None:
        # `_check` converts those that may be given as another type.
        self.body = body  # type: ignore[assignment]
        self.message_id = message_id
        self.session_id = session_id
        self.correlation_id = correlation_id
        self.content_type = content_type
        self.subject = subject
        self.reply_to = reply_to
        self.properties = {} if properties is None else typed.checked(properties)
        self.ttl = ttl  # type: ignore[assignment]
        self.delay = delay  # type: ignore[assignment]
        self.scheduled_for = scheduled_for
        self._check()

    def _check(self) -> None:
        """Check every field but the properties."""
        if type(self.body) is not bytes:
            self.body = _as_bytes(self.body)
        if self.ttl is not None:
            self.ttl = validation.seconds("ttl", self.ttl, validation.MILLISECOND)
        if self.delay is not None:
            self.delay = validation.seconds("delay", self.delay)
        if self.message_id is not None:
            validation.text("message_id", self.message_id, MAX_ID_LENGTH, empty=False)
        if self.session_id is not None:
            validation.text("session_id", self.session_id, MAX_ID_LENGTH)
        if self.correlation_id is not None:
            validation.text("correlation_id", self.correlation_id, MAX_ID_LENGTH)
        if self.content_type is not None:
            validation.text("content_type", self.content_type, MAX_LABEL_LENGTH)
        if self.subject is not None:
            validation.text("subject", self.subject, MAX_LABEL_LENGTH)
        if self.reply_to is not None:
            validation.text("reply_to", self.reply_to, MAX_LABEL_LENGTH)
        if self.scheduled_for is not None:
            validation.aware_time("scheduled_for", self.scheduled_for)
            if self.delay is not None:
                raise InvalidArgument("give delay or scheduled_for, not both")

    def __repr__(self) -> str:
        # Bodies and receipts stay out, because reprs end up in logs.
        session = "" if self.session_id is None else f" session_id={self.session_id!r}"
        name = type(self).__name__
        return f"<{name} message_id={self.message_id!r}{session} {len(self.body)} bytes>"

    @classmethod
    def _copy_of(cls, message: "Message") -> Self:
        """A `cls` with the sendable fields of `message`, checked again in case they changed."""
        copy = cls.__new__(cls)
        copy.body = message.body
        copy.message_id = message.message_id
        copy.session_id = message.session_id
        copy.correlation_id = message.correlation_id
        copy.content_type = message.content_type
        copy.subject = message.subject
        copy.reply_to = message.reply_to
        copy.properties = typed.checked(message.properties) if message.properties else {}
        copy.ttl = message.ttl
        copy.delay = message.delay
        copy.scheduled_for = message.scheduled_for
        copy._check()
        return copy


_LABEL_LIMITS = {
    "correlation_id": MAX_ID_LENGTH,
    "content_type": MAX_LABEL_LENGTH,
    "subject": MAX_LABEL_LENGTH,
    "reply_to": MAX_LABEL_LENGTH,
}


def relayed_message(
    body: bytes, *, properties: Mapping[str, PropertyValue] | None = None, **fields: Any
) -> Message:
    """Rebuild a message that a queue has accepted before, perhaps through another protocol.

    Its labels and property names may be any text. `relayed_size` bounds them instead.
    """
    labels = {name: fields.pop(name, None) for name in _LABEL_LIMITS}
    message = Message(body, **fields)
    message.properties = typed.checked_relayed(properties or {})
    for name, text in labels.items():
        if text is not None:
            validation.utf8(name, text)
            setattr(message, name, text)
    return message


def relayed_size(message: Message) -> int:
    """The size of the body and the properties, plus what each label has beyond its limit."""
    excess = (len(getattr(message, name) or "") - most for name, most in _LABEL_LIMITS.items())
    return len(message.body) + typed.size_of(message.properties) + sum(max(0, n) for n in excess)


def _as_bytes(body: object) -> bytes:
    if isinstance(body, str):
        return validation.utf8("body", body)
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    raise InvalidArgument(f"body must be bytes or str, not {type(body).__name__}")


@dataclass(slots=True, repr=False)
class ReceivedMessage(Message):
    """A message as a receive or a peek returns it. A peeked one has no `receipt` or lock.

    Providers build these from what they have stored, so nothing is checked again.
    """

    message_id: str
    sequence_number: int | None
    delivery_count: int
    enqueued_at: datetime
    locked_until: datetime | None = None
    receipt: str | None = None
    dead_letter_reason: str | None = None
    dead_letter_description: str | None = None
    state: str = "locked"
    """`locked`, or for a peeked message also `active`, `scheduled` or `deferred`."""
    _route: str = field(default="", compare=False)
    """The broker's own note of which copy of a publish this is. Unlike the property `RuleName`,
    a sender cannot set it, so replay detection can rely on it."""
    _protocol_data: Mapping[str, bytes] | None = field(default=None, compare=False)
    """What only SQS or AMQP knows about it. It is set only for a migration."""

    @property
    def text(self) -> str:
        """The body as UTF-8 text."""
        return self.body.decode()

    def json(self) -> Any:
        """The body parsed as JSON."""
        return json.loads(self.body)


class _MessageIds:
    """Unique ids of 32 hex digits. They rise, which keeps the broker's id index compact."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._template = f"{int(time.time()):08x}{os.urandom(7).hex()}%010x"
        self._numbers = itertools.count()

    def next(self) -> str:
        return self._template % next(self._numbers)


_ids = _MessageIds()
new_message_id = _ids.next
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.restart)
