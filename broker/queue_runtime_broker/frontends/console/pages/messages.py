"""Browsing messages without locking them, and one message with its timeline."""

from aiohttp import web

from queue_runtime._model import limits, validation
from queue_runtime.errors import DataDamaged, MessageNotFound
from queue_runtime_broker.core.commands import Peek
from queue_runtime_broker.engine.content import Content, Delivery
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.page_request import PAGE_ROWS, QUEUE, Visit, page
from queue_runtime_broker.frontends.console.rendering import attachment
from queue_runtime_broker.history.log_reader import QueueLog
from queue_runtime_broker.history.messages import MAX_SENDS, message_page

LISTED_BYTES = 4 * limits.MIB
"""A page ends with the message that reaches this."""

_TIMELINE_EVENTS = 200


@page("GET", f"{QUEUE}/messages", Right.LISTEN)
async def messages(visit: Visit) -> web.Response:
    session, start = visit.query.get("session"), visit.number("from")
    peek = Peek(PAGE_ROWS, start, session_id=session, max_bytes=LISTED_BYTES)
    found, following = await visit.handle.peek(peek), None
    if found:
        rest = await visit.handle.run(Peek(1, found[-1].entry.sequence + 1, session_id=session))
        following = rest[0].entry.sequence if rest else None
    return visit.render("messages", messages=found, following=following, session=session)


async def _sends_of(visit: Visit, message_id: str) -> list[int]:
    validation.text("a message id", message_id, limits.MAX_ID_LENGTH)
    return await visit.stored_messages.find(message_id, MAX_SENDS)


@page("GET", f"{QUEUE}/find", Right.LISTEN)
async def find(visit: Visit) -> web.Response:
    message_id = visit.query.get("id", "")
    if sequences := await _sends_of(visit, message_id) or await _sends_of(
        visit, message_id.strip()
    ):
        return visit.go_to("message", sequence=sequences[-1])
    raise MessageNotFound(f"no message with the id {message_id!r} is in the queue or its history")


async def _look_up(visit: Visit, sequence: int) -> tuple[Delivery | None, Content | None]:
    """A settled message's content is for keys that could also replay it."""
    for dead in (False, True):
        try:
            if found := await visit.handle.peek(Peek(dead=dead, sequences=[sequence])):
                return found[0], found[0].content
        except DataDamaged:
            return None, None
    if not visit.may("manage"):
        return None, None
    return None, await visit.stored_messages.content(sequence)


@page("GET", f"{QUEUE}/message", Right.LISTEN)
async def message(visit: Visit) -> web.Response:
    sequence = visit.number("sequence")
    message_id = await visit.stored_messages.message_id(sequence)
    if message_id is None:
        raise MessageNotFound(f"message {sequence} is not in the queue or its kept history")
    delivery, content = await _look_up(visit, sequence)
    log = await QueueLog.of(visit.engine, visit.queue.name)
    history = await message_page(log, [sequence], log.base)
    events, half = history.events, _TIMELINE_EVENTS // 2
    skipped = max(0, len(events) - _TIMELINE_EVENTS)
    return visit.render(
        "message",
        sequence=sequence,
        message_id=message_id,
        delivery=delivery,
        content=content,
        events=[*events[:half], None, *events[-half:]] if skipped else events,
        skipped=skipped,
        more=history.more,
        others=[n for n in await _sends_of(visit, message_id) if n != sequence],
    )


@page("GET", f"{QUEUE}/body", Right.LISTEN)
async def download(visit: Visit) -> web.Response:
    sequence = visit.number("sequence")
    _, content = await _look_up(visit, sequence)
    if content is None:
        raise MessageNotFound(f"message {sequence} is not in the queue")
    return attachment(f"message-{sequence}.bin", content.body)
