"""Browsing messages without locking them, and one message with its timeline."""

from aiohttp import web

from queue_runtime._model import limits, validation
from queue_runtime._model.routes import Route
from queue_runtime.errors import DataDamaged, MessageNotFound
from queue_runtime_broker.core.commands import Peek
from queue_runtime_broker.engine.content import Content, Delivery
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.page_request import (
    PAGE_ROWS,
    QUEUE,
    TOPIC,
    PageRequest,
    page,
)
from queue_runtime_broker.frontends.console.rendering import attachment
from queue_runtime_broker.history.log_reader import QueueLog
from queue_runtime_broker.history.messages import MAX_SENDS, message_page

LISTED_BYTES = 4 * limits.MIB
"""A page ends with the message that reaches this."""

_TIMELINE_EVENTS = 200


@page("GET", f"{QUEUE}/messages", Right.LISTEN)
@page("GET", f"{TOPIC}/messages", Right.LISTEN)
async def messages(request: PageRequest) -> web.Response:
    session, start = request.query.get("session"), request.number("from")
    peek = Peek(PAGE_ROWS, start, session_id=session, max_bytes=LISTED_BYTES)
    found, following = await request.handle.peek(peek), None
    if found:
        later = await request.handle.run(Peek(1, found[-1].entry.sequence + 1, session_id=session))
        following = later[0].entry.sequence if later else None
    return request.render("messages", messages=found, following=following, session=session)


async def _sends_of(request: PageRequest, message_id: str) -> list[int]:
    validation.text("a message id", message_id, limits.MAX_ID_LENGTH)
    return await request.stored_messages.find(message_id, MAX_SENDS)


@page("GET", f"{QUEUE}/find", Right.LISTEN)
@page("GET", f"{TOPIC}/find", Right.LISTEN)
async def find(request: PageRequest) -> web.Response:
    message_id = request.query.get("id", "")
    if sequences := await _sends_of(request, message_id) or await _sends_of(
        request, message_id.strip()
    ):
        return request.redirect_to("message", sequence=sequences[-1])
    raise MessageNotFound(f"no message with the id {message_id!r} is in the queue or its history")


async def _find_message(
    request: PageRequest, sequence: int
) -> tuple[Delivery | None, Content | None]:
    """A settled message's content is shown only to a key that could also replay it."""
    for dead in (False, True):
        try:
            if found := await request.handle.peek(Peek(dead=dead, sequences=[sequence])):
                return found[0], found[0].content
        except DataDamaged:
            return None, None
    if not request.may("manage"):
        return None, None
    return None, await request.stored_messages.content(sequence)


@page("GET", f"{QUEUE}/message", Right.LISTEN)
@page("GET", f"{TOPIC}/message", Right.LISTEN)
async def message(request: PageRequest) -> web.Response:
    sequence = request.number("sequence")
    message_id = await request.stored_messages.message_id(sequence)
    if message_id is None:
        raise MessageNotFound(f"message {sequence} is not in the queue or its kept history")
    delivery, content = await _find_message(request, sequence)
    log = await QueueLog.of(request.engine, request.queue.name, request.signed_in_key.covers)
    history = await message_page(log, [sequence], log.base)
    events, half = history.events, _TIMELINE_EVENTS // 2
    skipped = max(0, len(events) - _TIMELINE_EVENTS)
    published = next((event.details for event in events if event.type == "published"), None)
    return request.render(
        "message",
        routes=published and [Route(**route) for route in published["routes"]],
        hidden_routes=published and published.get("routes_not_shown"),
        source=next((e.details["source"] for e in events if "source" in e.details), None),
        sequence=sequence,
        message_id=message_id,
        delivery=delivery,
        content=content,
        events=[*events[:half], None, *events[-half:]] if skipped else events,
        skipped=skipped,
        more=history.more,
        others=[n for n in await _sends_of(request, message_id) if n != sequence],
    )


@page("GET", f"{QUEUE}/body", Right.LISTEN)
@page("GET", f"{TOPIC}/body", Right.LISTEN)
async def download(request: PageRequest) -> web.Response:
    sequence = request.number("sequence")
    _, content = await _find_message(request, sequence)
    if content is None:
        raise MessageNotFound(f"message {sequence} is not in the queue")
    return attachment(f"message-{sequence}.bin", content.body)
