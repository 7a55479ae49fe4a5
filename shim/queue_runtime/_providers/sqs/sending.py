"""Sending: everything is checked first, and no message overtakes one of its session."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from queue_runtime._model import properties
from queue_runtime._model.arguments import Relay, Request
from queue_runtime._model.limits import MAX_DURATION_SECONDS
from queue_runtime._model.messages import Message, SendResult
from queue_runtime._model.topics import split_subscription_path
from queue_runtime._protocols.sqs import envelope, limits, protocol_data
from queue_runtime._protocols.sqs.names import digest, group_id_of
from queue_runtime._providers.outcomes import Outcome, raise_failures
from queue_runtime._providers.sqs import capabilities
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.layout import Queue
from queue_runtime.errors import InvalidArgument, MessageTooLarge, QueueError

_REASON_BYTES = 1024
"""What a send leaves free, so that the message still fits once it has a dead-letter reason."""
_UNFINISHED_BATCHES = 10_000


@dataclass(slots=True, eq=False)
class Outgoing:
    message_id: str
    url: str
    """A queue's URL, or a topic's ARN."""
    entry: dict[str, Any]
    size: int
    order_key: object
    """Messages that share this must be accepted in order. Outside sessions it is unique."""


def due_time(message: Message, now: float) -> float | None:
    """When a scheduled message becomes available; None if it is available at once."""
    if not (message.delay or message.scheduled_for):
        return None
    due = message.scheduled_for.timestamp() if message.scheduled_for else now + (message.delay or 0)
    if due > now + MAX_DURATION_SECONDS:
        raise InvalidArgument("a message can be scheduled at most 100 years ahead")
    return due if due > now else None


def delay_seconds(due: float, now: float) -> int:
    return min(math.ceil(round(due - now, 3)), limits.LONGEST_DELAY_SECONDS)


def check_size(message: Message, most: int, holder: str) -> None:
    size = len(message.body) + (properties.size_of(message.properties) if message.properties else 0)
    if size > most:
        raise MessageTooLarge(
            f"message {message.message_id!r} is {size:,} bytes; "
            f"the {holder}'s max_message_bytes is {most:,}"
        )


def checked_wire_size(
    message: Message, packed: envelope.Packed, wire_bytes: int, *, dead: bool = False
) -> int:
    size = packed.size
    most = min(wire_bytes, limits.MESSAGE_BYTES - (0 if dead else _REASON_BYTES))
    if size > most:
        raise MessageTooLarge(
            f"message {message.message_id!r} is {size:,} bytes as SQS carries it, where a binary "
            f"body grows by a third; the limit is {most:,}"
        )
    return size


def check(queue: Queue, message: Message, *, relayed: bool) -> None:
    if queue.may_be_subscription and not relayed and split_subscription_path(queue.definition.name):
        raise InvalidArgument("a subscription cannot be sent to: send to its topic")
    check_size(message, queue.definition.max_message_bytes, "queue")
    if queue.fifo and message.session_id is None:
        raise InvalidArgument("this queue has sessions, so each message needs a session_id")


def prepare(
    queue: Queue, message: Message, attempt: tuple[Request, int], relay: Relay | None, now: float
) -> Outgoing:
    """`attempt` is the request and the message's place in it, which a retry repeats."""
    check(queue, message, relayed=relay is not None)
    assert message.message_id is not None
    dead = relay is not None and relay.dead_letter_reason is not None
    due = None if dead else due_time(message, now)
    if due is not None and queue.fifo:
        capabilities.DIRECT.require("session_scheduling")
    sent = protocol_data.unpacked(relay.protocol_data) if relay and relay.protocol_data else None
    if sent is None:
        packed = envelope.pack(message, due=due, **_history(relay))
    else:
        attributes = protocol_data.attributes_of(sent)
        packed = envelope.pack_as_sent(message, attributes, due=due, **_history(relay))
    size = checked_wire_size(message, packed, queue.wire_bytes, dead=dead)
    entry: dict[str, Any] = {"MessageBody": packed.body, "MessageAttributes": packed.attributes}
    if due is not None:
        entry["DelaySeconds"] = delay_seconds(due, now)
    if queue.fifo:
        entry["MessageGroupId"] = group_id_of(message.session_id or "")
        entry["MessageDeduplicationId"] = _deduplication_id(queue, message, attempt, relay)
    elif sent is not None and message.session_id and sent.group_id != "":
        entry["MessageGroupId"] = group_id_of(message.session_id)
    if sent is not None and sent.trace_header:
        header = {"DataType": "String", "StringValue": sent.trace_header}
        entry["MessageSystemAttributes"] = {"AWSTraceHeader": header}
    url = queue.require_dead_letters() if dead else queue.url
    order_key = (url, entry["MessageGroupId"]) if queue.fifo else attempt[1]
    return Outgoing(message.message_id, url, entry, size, order_key)


def _history(relay: Relay | None) -> dict[str, Any]:
    if relay is None:
        return {}
    if relay.deferred:
        capabilities.DIRECT.require("defer")
    return {
        "enqueued_at": relay.enqueued_at and max(0.0, relay.enqueued_at.timestamp()),
        "deliveries": relay.deliveries_used,
        "relay": digest(relay.key)[:32],
        "reason": relay.dead_letter_reason,
        "description": relay.dead_letter_description,
    }


def _deduplication_id(
    queue: Queue, message: Message, attempt: tuple[Request, int], relay: Relay | None
) -> str:
    # SQS's window is five minutes, so with any other it would drop sends that should pass. That
    # holds for a longer window too, since a repeat near its end restarts SQS's five minutes.
    detects = queue.definition.duplicate_window == limits.DUPLICATE_WINDOW_SECONDS
    if detects and (relay is None or relay.detect_duplicates):
        return digest("id", message.message_id)
    if relay is not None:
        return digest("relay", relay.key)
    request, index = attempt
    return digest("request", request.slot, request.number, index)


class Sender:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._accepted: dict[Request, set[int]] = {}

    async def send(
        self,
        batch: Sequence[Outgoing],
        request: Request,
        action: str = "send_message",
        call_bytes: int = limits.MESSAGE_BYTES,
    ) -> list[Outcome]:
        """A repeat of an unfinished `request` sends only what SQS has not accepted."""
        accepted = self._accepted.setdefault(request, set())
        if len(self._accepted) > _UNFINISHED_BATCHES:
            del self._accepted[next(iter(self._accepted))]
        errors: dict[object, QueueError] = {}
        for indexes in _calls(batch, accepted, errors, call_bytes):
            entries = [batch[index].entry for index in indexes]
            replies = await self._api.each(action, batch[indexes[0]].url, entries)
            for index, reply in zip(indexes, replies, strict=True):
                if isinstance(reply, QueueError):
                    errors[batch[index].order_key] = reply
                else:
                    accepted.add(index)
            if isinstance(replies[0], QueueError) and _call_failed(replies):
                errors = {outgoing.order_key: replies[0] for outgoing in batch} | errors
                break
        return [
            SendResult(outgoing.message_id) if index in accepted else errors[outgoing.order_key]
            for index, outgoing in enumerate(batch)
        ]

    def finish_request(self, outcomes: list[Outcome], request: Request) -> list[SendResult]:
        raise_failures(outcomes, "sent")
        self._accepted.pop(request, None)
        return cast(list[SendResult], outcomes)


def _call_failed(replies: Sequence[object]) -> bool:
    return all(reply is replies[0] for reply in replies)


def _calls(
    batch: Sequence[Outgoing],
    accepted: set[int],
    failed_keys: dict[object, QueueError],
    call_bytes: int,
) -> Iterator[list[int]]:
    """The indexes for each call. A call holds one message of a session, since SQS can refuse an
    entry and accept the next; and a session that has failed gets no more.
    """
    waiting = deque(index for index in range(len(batch)) if index not in accepted)
    while waiting:
        call: list[int] = []
        passed_over: list[int] = []
        order_keys: set[object] = set()
        ids: set[str] = set()
        size = 0
        while waiting and len(call) < limits.BATCH_ENTRIES:
            index = waiting.popleft()
            outgoing = batch[index]
            if (order_key := outgoing.order_key) in failed_keys:
                continue
            # Of two messages with one id, the first must be the one that SQS keeps.
            if (
                order_key in order_keys
                or (outgoing.message_id in ids and "MessageGroupId" in outgoing.entry)
                or size + outgoing.size > call_bytes
                or (call and outgoing.url != batch[call[0]].url)
            ):
                passed_over.append(index)
            else:
                call.append(index)
                size += outgoing.size
            order_keys.add(order_key)
            ids.add(outgoing.message_id)
        waiting.extendleft(reversed(passed_over))
        if call:
            yield call
