"""Reads the messages that a queue or topic accepted from its log, settled ones included."""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any

from queue_runtime._model import body_text, properties
from queue_runtime_broker.core.events import Sent
from queue_runtime_broker.engine.content import Content
from queue_runtime_broker.engine.engine import Engine, QueueInfo
from queue_runtime_broker.engine.persistence.log import events_of
from queue_runtime_broker.history.log_reader import QueueLog

_PAGE_MESSAGES = 1_000
_PAGE_BYTES = 16 * 1024 * 1024
_COPIED = ("message_id", "session_id", "correlation_id", "content_type", "subject", "reply_to")


async def sent_page(
    engine: Engine, queue: QueueInfo, position: int, first: int, hidden_actors: tuple[str, ...]
) -> dict[str, Any]:
    """The sends after a log position, from sequence number `first` on."""
    log = await QueueLog.of(engine, queue.name)
    stored = engine.stored_messages(queue.stream)
    messages: list[dict[str, Any]] = []
    size = 0
    async for sequence, time, due in _sends(log, position, hidden_actors):
        if sequence < first:
            continue
        if len(messages) == _PAGE_MESSAGES or size >= _PAGE_BYTES:
            return {"messages": messages, "next": sequence}
        if content := await stored.content(sequence):
            scheduled_for = log.time_of(due) if due else None
            messages.append(_document(content, sequence, log.time_of(time), scheduled_for))
            size += len(content.body)
    return {"messages": messages, "next": None}


async def _sends(
    log: QueueLog, position: int, hidden_actors: tuple[str, ...]
) -> AsyncIterator[tuple[int, int, int]]:
    """Each message's sequence number, when it was sent, and when it is due or else zero."""
    async for row in log.rows(max(position, log.base), log.head):
        for event in events_of(row):
            if isinstance(event, Sent) and event.by not in hidden_actors:
                for sequence, message in enumerate(event.messages, event.first):
                    yield sequence, row.time, message.due


def _document(
    content: Content, sequence: int, enqueued_at: datetime, scheduled_for: datetime | None
) -> dict[str, Any]:
    text, is_base64 = body_text.text_or_base64(content.body)
    return {
        "body_base64" if is_base64 else "body": text,
        **{name: getattr(content, name) for name in _COPIED},
        "properties": properties.to_json(content.properties),
        "ttl": content.ttl_ms and content.ttl_ms / 1000,
        "scheduled_for": scheduled_for,
        "sequence_number": sequence,
        "enqueued_at": enqueued_at,
    }
