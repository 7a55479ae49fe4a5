"""Checking, batching and sending."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from queue_runtime._model import properties as typed
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message
from queue_runtime._providers.servicebus import codec, limits
from queue_runtime._providers.servicebus.codec import Sections
from queue_runtime._providers.servicebus.envelope import PROPERTY, SCHEDULED_FOR, pack
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.sender_link import SenderLink
from queue_runtime.errors import InvalidArgument, MessageNotFound, MessageTooLarge

_SECTION_BYTES = len(codec.data_section(b""))
_SCHEDULE_ENTRY_BYTES = 64
_SMALL_PROPERTIES_BYTES, _FEW_PROPERTIES = 2048, 64


def check(messages: Sequence[Message], definition: QueueDefinition | None) -> None:
    for message in messages:
        size = typed.size_of(message.properties) if message.properties else 0
        if definition is not None:
            if definition.sessions and message.session_id is None:
                raise InvalidArgument(f"queue {definition.name!r} has sessions: give a session_id")
            _check_size("a message", size + len(message.body), definition.max_message_bytes)
        # A few small properties fit however they are encoded.
        if size > _SMALL_PROPERTIES_BYTES or len(message.properties) > _FEW_PROPERTIES:
            _check_properties(pack(message, 0).properties)


def _check_properties(encoded: Mapping[str, bytes]) -> None:
    """Check the encoded sizes, leaving room for the envelope of a later copy."""
    total = limits.ENVELOPE_BYTES
    for name, value in encoded.items():
        total += (size := len(name.encode()) + len(value))
        if name == PROPERTY:
            what = f"property {name!r}, which holds all bytes values in Base64,"
            _check_size(what, size + limits.ENVELOPE_BYTES, limits.PROPERTY_BYTES)
        elif size > limits.PROPERTY_BYTES:
            _check_size(f"property {name!r}", size, limits.PROPERTY_BYTES)
    _check_size("a message's properties", total, limits.ALL_PROPERTIES_BYTES)


def _check_size(what: str, size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        raise MessageTooLarge(f"{what} has {size:,} bytes; the limit is {limit:,}{advice}")


class MessageBatch:
    """Messages that go in one request, and so are accepted or refused together."""

    def __init__(self, first: Sections, payload: bytes) -> None:
        self.messages = [first]
        self.payloads = [payload]
        self._size = 0

    def add(self, message: Sections, payload: bytes, limit: float) -> bool:
        first = self.messages[0]
        if not self._size:
            self._size = len(codec.batch_head(first)) + _size_in_batch(first, self.payloads[0])
        if self._size + _size_in_batch(message, payload) > limit:
            return False
        self._size += _size_in_batch(message, payload)
        self.messages.append(message)
        self.payloads.append(payload)
        return True

    @property
    def size(self) -> int:
        return self._size

    async def send(self, links: LinkPool, path: str) -> Sequence[int | None]:
        """The service returns sequence numbers only when every message is scheduled."""
        if all(SCHEDULED_FOR in message.annotations for message in self.messages):
            entries = list(map(_schedule_entry, self.messages, self.payloads))
            reply = await (await links.management(path)).request(
                "schedule-message", {"messages": entries}
            )
            return list(reply[b"sequence-numbers"])
        link = await links.sender(path)
        if len(self.payloads) == 1:
            await link.transfer(self.payloads[0], is_batch=False)
        else:
            await link.transfer(codec.batch(self.messages[0], self.payloads), is_batch=True)
        return [None] * len(self.payloads)


def _size_in_batch(message: Sections, payload: bytes) -> int:
    if SCHEDULED_FOR not in message.annotations:
        return len(payload) + _SECTION_BYTES
    ids = f"{message.fields.message_id!s}{message.fields.group_id!s}"
    return len(payload) + _SCHEDULE_ENTRY_BYTES + len(ids.encode())


def _schedule_entry(message: Sections, payload: bytes) -> dict[str, Any]:
    entry = {
        "message": bytearray(payload),
        "message-id": message.fields.message_id,
        "session-id": message.fields.group_id,
        "partition-key": next(iter(codec.partition_key(message.annotations).values()), None),
    }
    return {name: value for name, value in entry.items() if value is not None}


def _encoded(messages: Sequence[Sections], limit: int) -> Iterator[tuple[Sections, bytes]]:
    for message in messages:
        payload = message.encoded()
        _check_size("a message, with its headers,", len(payload), limit)
        yield message, payload


def single_batch(messages: Sequence[Sections], link: SenderLink) -> MessageBatch:
    """Fit all in one batch or raise. The SDK has no transactions to make several atomic."""
    first, *others = _encoded(messages, link.max_message_bytes - limits.ENVELOPE_BYTES)
    batch = MessageBatch(*first)
    for message, payload in others:
        batch.add(message, payload, float("inf"))
    _check_size("the batch", batch.size, link.max_batch_bytes, ": send it as smaller batches")
    return batch


def split_into_batches(messages: Sequence[Sections], link: SenderLink) -> list[MessageBatch]:
    """Split copies into batches, in order. A partitioned queue takes one session per batch."""
    batches: list[MessageBatch] = []
    for message, payload in _encoded(messages, link.max_message_bytes):
        has_same_key = bool(batches) and _batch_key(batches[-1].messages[0]) == _batch_key(message)
        if not (has_same_key and batches[-1].add(message, payload, link.max_batch_bytes)):
            batches.append(MessageBatch(message, payload))
    return batches


def _batch_key(message: Sections) -> object:
    annotations = message.annotations
    return message.fields.group_id, codec.partition_key(annotations), SCHEDULED_FOR in annotations


async def cancel(
    links: LinkPool, path: str, numbers: Sequence[int], *, again: bool = False
) -> None:
    """With `again`, an earlier try may have worked, so finding nothing is no error."""
    arguments = {"sequence-numbers": codec.array(map(codec.long, numbers))}
    try:
        await (await links.management(path)).request("cancel-scheduled-message", arguments)
    except MessageNotFound:
        if not again:
            raise
