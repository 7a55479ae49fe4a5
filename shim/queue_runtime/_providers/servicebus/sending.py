"""Checking, batching and sending."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from queue_runtime._model import properties as typed
from queue_runtime._model.arguments import Request
from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.messages import Message, SendResult
from queue_runtime._protocols.amqp.annotations import PARTITION_KEY
from queue_runtime._protocols.amqp.codec import encode
from queue_runtime._protocols.amqp.message import AmqpMessage, Properties, encode_message
from queue_runtime._providers.outcomes import must_be_atomic, raise_failures
from queue_runtime._providers.servicebus import limits
from queue_runtime._providers.servicebus.codec import Sections
from queue_runtime._providers.servicebus.envelope import PROPERTY, SCHEDULED_FOR, pack
from queue_runtime._providers.servicebus.links import LinkPool
from queue_runtime._providers.servicebus.sender_link import SenderLink
from queue_runtime.errors import (
    InvalidArgument,
    MessageNotFound,
    MessageTooLarge,
    QueueError,
    Unsupported,
)

Numbers = Sequence[int | None]

_ENTRY_BYTES = 64
"""At least what the SDK's encoding and a batch add to a message, apart from its ids."""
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


def _check_properties(properties: Mapping[str, Any]) -> None:
    """Check the encoded sizes, leaving room for the envelope of a later copy."""
    total = limits.ENVELOPE_BYTES
    for name, value in properties.items():
        total += (size := len(name.encode()) + len(encode(value)))
        if name == PROPERTY:
            what = f"property {name!r}, which holds all bytes values in Base64,"
            _check_size(what, size + limits.ENVELOPE_BYTES, limits.PROPERTY_BYTES)
        elif size > limits.PROPERTY_BYTES:
            _check_size(f"property {name!r}", size, limits.PROPERTY_BYTES)
    _check_size("a message's properties", total, limits.ALL_PROPERTIES_BYTES)


def _check_size(what: str, size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        raise MessageTooLarge(f"{what} has {size:,} bytes; the limit is {limit:,}{advice}")


class _Outgoing(NamedTuple):
    message: AmqpMessage
    size: int

    @property
    def is_scheduled(self) -> bool:
        return SCHEDULED_FOR in (self.message.annotations or ())

    @property
    def ids(self) -> tuple[Any, Any, Any]:
        """Its session id, partition key and id. The first that is set chooses its partition."""
        fields = self.message.properties or Properties()
        key = (self.message.annotations or {}).get(PARTITION_KEY)
        return fields.group_id, key, fields.message_id


class MessageBatch:
    """Messages that go in one request, and so are accepted or refused together."""

    def __init__(self, messages: list[_Outgoing]) -> None:
        self.messages = messages

    async def send(self, links: LinkPool, path: str) -> Numbers:
        """The service returns sequence numbers only when every message is scheduled."""
        messages = [each.message for each in self.messages]
        link = await links.sender(path)
        if all(each.is_scheduled for each in self.messages):
            return await link.schedule(messages)
        await link.send(messages)
        return [None] * len(messages)


def _outgoing(messages: Sequence[Sections], limit: int) -> Iterator[_Outgoing]:
    for sections in messages:
        size = len(encode_message(message := sections.whole()))
        _check_size("a message, with its headers,", size, limit)
        yield _Outgoing(message, size)


def single_batch(messages: Sequence[Sections], link: SenderLink) -> MessageBatch:
    """Fit all in one batch or raise. The SDK has no transactions to make several atomic."""
    batch = list(_outgoing(messages, link.max_message_bytes - limits.ENVELOPE_BYTES))
    if len(batch) > 1:
        size = sum(each.size for each in batch)
        _check_size("the batch", size, link.max_batch_bytes, ": send it as smaller batches")
    return MessageBatch(batch)


def split_into_batches(
    messages: Sequence[Sections], link: SenderLink, *, by_id: bool = False
) -> list[MessageBatch]:
    """Split copies into batches, in order. A partitioned queue takes one key per batch.

    With `by_id`, a message's id is its key if it has no other.
    """
    batches: list[MessageBatch] = []
    last_key, room = None, 0
    for each in _outgoing(messages, link.max_message_bytes):
        session_id, partition_key, message_id = each.ids
        own_id = message_id if by_id and session_id is None and partition_key is None else None
        key = session_id, partition_key, own_id, each.is_scheduled
        size = each.size + _ENTRY_BYTES + len(repr(each.ids).encode())
        if key != last_key or size > room:
            batches.append(MessageBatch([]))
            # A batch repeats the ids of its first message.
            last_key, room = key, link.max_batch_bytes - (size - each.size)
        batches[-1].messages.append(each)
        room -= size
    return batches


def spans_partitions(error: InvalidArgument) -> bool:
    """Only its text says that a batch was refused for that."""
    return "partition" in str(error).rpartition("': ")[2].lower()


async def send_in_batches(
    links: LinkPool,
    path: str,
    messages: Sequence[Sections],
    attempt: Callable[[Callable[[], Awaitable[Numbers]]], Awaitable[Numbers]] = lambda f: f(),
) -> AsyncIterator[Numbers]:
    """Send in order, in as many requests as needed, and yield the result of each."""
    while messages:
        by_id = path in links.partitioned
        for batch in split_into_batches(messages, await links.sender(path), by_id=by_id):
            try:
                numbers = await attempt(partial(batch.send, links, path))
            except InvalidArgument as error:
                if by_id or not spans_partitions(error):
                    raise
                links.partitioned.add(path)
                break
            messages = messages[len(numbers) :]
            yield numbers


class ResumableSends:
    """Sends that take several requests. The retry of one sends only what is left."""

    def __init__(self) -> None:
        self._interrupted: dict[str, tuple[int, list[SendResult]]] = {}
        """For each request slot, the number of its last failed call and the results so far."""

    async def run(
        self, request: Request, count: int, send: Callable[[list[SendResult]], Awaitable[None]]
    ) -> list[SendResult]:
        """`send` gets the results so far, and adds one for each further message that it sends."""
        number, results = self._interrupted.pop(request.slot, (0, []))
        results = results if number == request.number else []
        try:
            await send(results)
        except QueueError as error:
            self._interrupted[request.slot] = request.number, results
            raise_failures([*results, *[error] * (count - len(results))], "sent")
            raise
        return results


class Sender:
    """Sends a caller's messages in one request, unless a partitioned queue refuses that."""

    def __init__(self, links: LinkPool) -> None:
        self._links = links
        self._resumable = ResumableSends()

    async def send(
        self, path: str, messages: Sequence[Message], now_ms: int, request: Request
    ) -> list[SendResult]:
        links, packed = self._links, [pack(message, now_ms) for message in messages]
        batch = single_batch(packed, await links.sender(path))
        if path not in links.partitioned or len(packed) == 1 or must_be_atomic.get():
            try:
                sent = zip(messages, await batch.send(links, path), strict=True)
                return [SendResult(message.message_id or "", number) for message, number in sent]
            except InvalidArgument as error:
                if len(packed) == 1 or not spans_partitions(error):
                    raise
                links.partitioned.add(path)
                if must_be_atomic.get():
                    raise Unsupported(
                        f"{path!r} is partitioned, and a batch is atomic only within a partition: "
                        "give its messages one session_id, or leave out atomic=True"
                    ) from error

        async def send_remaining(results: list[SendResult]) -> None:
            async for numbers in send_in_batches(links, path, packed[len(results) :]):
                for number in numbers:
                    results.append(SendResult(messages[len(results)].message_id or "", number))

        return await self._resumable.run(request, len(messages), send_remaining)


async def cancel(
    links: LinkPool, path: str, numbers: Sequence[int], *, again: bool = False
) -> None:
    """With `again`, an earlier try may have worked, so finding nothing is no error."""
    try:
        await (await links.sender(path)).cancel(numbers)
    except MessageNotFound:
        if not again:
            raise
