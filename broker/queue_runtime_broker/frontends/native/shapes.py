"""The JSON that the HTTP API takes and gives. The OpenAPI document is made from these."""

import base64
from datetime import UTC, datetime
from typing import Any, Self, cast

from msgspec import UNSET, Struct, UnsetType

from queue_runtime._model import body_text, properties, validation
from queue_runtime._model.arguments import SessionLock, Source
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common.long_text import LONG_BYTES, LongText, off_loop_if_long

_UNKNOWN_TIME = datetime.fromtimestamp(0, UTC)


class Arguments(Struct, forbid_unknown_fields=True):
    pass


class Nothing(Arguments):
    pass


class MessageFields(Arguments):
    message_id: str | None = None
    session_id: str | None = None
    correlation_id: str | None = None
    content_type: str | None = None
    subject: str | None = None
    reply_to: str | None = None
    properties: dict[str, Any] | None = None
    ttl: float | None = None
    delay: float | None = None
    scheduled_for: datetime | None = None

    def with_body(self, body: bytes) -> Message:
        message = Message(
            body,
            message_id=self.message_id,
            session_id=self.session_id,
            correlation_id=self.correlation_id,
            content_type=self.content_type,
            subject=self.subject,
            reply_to=self.reply_to,
            ttl=self.ttl,
            delay=self.delay,
            scheduled_for=self.scheduled_for,
        )
        if self.properties:
            message.properties = properties.from_json(self.properties)
        return message


class NewMessage(MessageFields):
    """Give `body` for text, or `body_base64` for any bytes."""

    body: str | None = None
    body_base64: str | None = None

    def message(self) -> Message:
        body = bytes_from("body", self.body, self.body_base64)
        if body is None:
            raise InvalidArgument("give body or body_base64")
        return self.with_body(body)


class SendBatch(Arguments):
    messages: list[NewMessage]

    def checked_messages(self) -> list[Message]:
        messages = []
        for index, given in enumerate(self.messages):
            try:
                messages.append(given.message())
            except InvalidArgument as error:
                raise InvalidArgument(f"messages[{index}]: {error}") from None
        return messages


class Side(Arguments):
    dead_letters: bool = False

    def source(self, queue: str) -> Source:
        return Source(queue, self.dead_letters)


class Peek(Side):
    max_messages: int = 1
    from_sequence_number: int = 0


class Reader(Side):
    """Names the dead letters, or an accepted session, in place of the queue itself."""

    session_id: str | None = None
    session_token: str | None = None

    def source(self, queue: str) -> Source:
        if self.session_id is None and self.session_token is None:
            return Source(queue, self.dead_letters)
        if self.session_id is None or self.session_token is None:
            raise InvalidArgument("give both session_id and session_token, from sessions/accept")
        lock = SessionLock(self.session_id, self.session_token, _UNKNOWN_TIME)
        return Source(queue, self.dead_letters, lock)


class Receive(Reader):
    max_messages: int = 1
    wait: float = 0


class ReceiveDeferred(Reader, kw_only=True):
    sequence_numbers: list[int]


class Settle(Reader):
    """Give `receipt` for one message, or `receipts` for several."""

    receipt: str | None = None
    receipts: list[str] | None = None

    def all_receipts(self) -> list[str]:
        if self.receipt is not None and self.receipts is None:
            return [self.receipt]
        if self.receipt is not None or self.receipts is None:
            raise InvalidArgument("give either receipt or receipts")
        return self.receipts


class Abandon(Settle):
    delay: float = 0
    reason: str | None = None


class DeadLetter(Settle, kw_only=True):
    reason: str
    description: str | None = None


class Renew(Reader, kw_only=True):
    receipt: str


class Redrive(Arguments):
    """Without `message_ids`, every dead letter is moved."""

    message_ids: list[str] | None = None


class ListSessions(Arguments):
    after: str | None = None
    limit: int = 100
    halted: bool = False


class AcceptSession(Arguments):
    """Without `session_id`, the session that has waited longest."""

    session_id: str | None = None
    wait: float = 0


class InSession(Arguments):
    session_id: str
    session_token: str

    def source(self, queue: str) -> Source:
        return Reader(session_id=self.session_id, session_token=self.session_token).source(queue)


class CloseSession(InSession):
    """With `failed`, unsettled messages use up a delivery."""

    failed: bool = False


class SetState(InSession):
    """Give `state` for text, `state_base64` for any bytes, or a null `state` to remove it."""

    state: str | UnsetType | None = UNSET
    state_base64: str | None = None

    def new_state(self) -> bytes | None:
        if self.state is UNSET and self.state_base64 is None:
            raise InvalidArgument("give state or state_base64; a null state removes it")
        return bytes_from("state", None if self.state is UNSET else self.state, self.state_base64)


class Delivery(Struct, kw_only=True):
    """A message. It has `body` if that is UTF-8 text, and otherwise `body_base64`.

    Over 64 KiB, a body of which more than a tenth is control characters is not taken for text.
    """

    message_id: str
    body: str | UnsetType = UNSET
    body_base64: str | UnsetType = UNSET
    receipt: str | None
    session_id: str | None
    correlation_id: str | None
    content_type: str | None
    subject: str | None
    reply_to: str | None
    properties: dict[str, Any]
    ttl: float | None
    scheduled_for: datetime | None
    sequence_number: int | None
    delivery_count: int
    state: str
    enqueued_at: datetime
    locked_until: datetime | None
    dead_letter_reason: str | None
    dead_letter_description: str | None

    @classmethod
    def of(cls, message: ReceivedMessage) -> Self:
        fields = {name: getattr(message, name) for name in _COPIED}
        body, body_base64 = text_or_base64(message.body)
        typed = properties.to_json(message.properties)
        return cls(body=body, body_base64=body_base64, properties=typed, **fields)


_COPIED = set(Delivery.__struct_fields__) - {"body", "body_base64", "properties"}


class Deliveries(Struct):
    messages: list[Delivery]

    @classmethod
    async def of(cls, messages: list[ReceivedMessage]) -> Self:
        bodies = (message.body for message in messages)
        return await off_loop_if_long(bodies, lambda: cls(list(map(Delivery.of, messages))))


class SendResults(Struct):
    results: list[SendResult]


class Queues(Struct):
    queues: list[QueueDefinition]


class Count(Struct):
    count: int | None


class Renewed(Struct):
    locked_until: datetime


class HeldSession(Struct):
    session_id: str
    session_token: str
    locked_until: datetime


class AcceptedSession(Struct):
    """`session` is null if none was free."""

    session: HeldSession | None


class SessionIds(Struct):
    session_ids: list[str]


class State(Struct):
    """`state` is null if there is none, and gives way to `state_base64` if it is not text."""

    state: str | UnsetType | None = UNSET
    state_base64: str | UnsetType = UNSET

    @classmethod
    async def of(cls, state: bytes | None) -> Self:
        if state is None:
            return cls(None)
        return await off_loop_if_long([state], lambda: cls(*text_or_base64(state)))


class About(Struct):
    name: str
    version: str
    openapi: str
    limits: dict[str, float]


def bytes_from(name: str, text: str | None, encoded: str | None) -> bytes | None:
    if encoded is None:
        return None if text is None else validation.utf8(name, text)
    if text is not None:
        raise InvalidArgument(f"give {name} or {name}_base64, not both")
    try:
        return base64.b64decode(encoded, validate=True)
    except ValueError:
        raise InvalidArgument(f"{name}_base64 is not valid base64") from None


def text_or_base64(data: bytes) -> tuple[str | UnsetType, str | UnsetType]:
    if len(data) <= LONG_BYTES:
        text, is_base64 = body_text.text_or_base64(data)
    else:
        is_base64 = body_text.grows_when_escaped(data) or not body_text.is_utf8(data)
        # The fields' types make the OpenAPI document, and in the reply this is a string.
        text = cast(str, LongText(data, as_base64=is_base64))
    return (UNSET, text) if is_base64 else (text, UNSET)
