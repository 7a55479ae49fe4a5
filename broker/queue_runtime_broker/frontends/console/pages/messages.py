"""Browsing messages without locking them, and one message with its timeline."""

from aiohttp import web

from queue_runtime._model import limits, validation
from queue_runtime._model.arguments import Source
from queue_runtime._model.routes import Route
from queue_runtime.errors import DataDamaged, MessageNotFound
from queue_runtime_broker.core.commands import Peek
from queue_runtime_broker.core.decisions.receiving import FindMessages
from queue_runtime_broker.core.decisions.sessions import DescribeSessions
from queue_runtime_broker.engine.content import Content, Delivery
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console import as_sent
from queue_runtime_broker.frontends.console.page_request import (
    QUEUE,
    TOPIC,
    PageRequest,
    page,
)
from queue_runtime_broker.frontends.console.paging import page_of_messages
from queue_runtime_broker.frontends.console.rendering import attachment
from queue_runtime_broker.history.log_reader import QueueLog
from queue_runtime_broker.history.messages import MAX_SENDS, message_page
from queue_runtime_broker.operations.decoding import statuses_of

_SEARCHES_A_PAGE = 40
_TIMELINE_EVENTS = 200


@page("GET", f"{QUEUE}/messages", Right.LISTEN)
@page("GET", f"{TOPIC}/messages", Right.LISTEN)
async def messages(request: PageRequest) -> web.Response:
    session, state = request.query.get("session"), request.query.get("state")
    states = validation.MESSAGE_STATES if state is None else [state]
    source = Source(request.queue.name)
    statuses = [status for each in states for status in statuses_of(each, source)]
    found, pages = await page_of_messages(
        request,
        lambda start, limit: request.handle.run(FindMessages(statuses, session, start, limit)),
        _SEARCHES_A_PAGE,
    )
    described = [] if session is None else await request.handle.run(DescribeSessions([session]))
    return request.render(
        "messages",
        messages=found,
        pages=pages,
        session=session,
        halted_by=described[0].halted_by if described else None,
        state=state,
        states=validation.MESSAGE_STATES,
    )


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


async def _halted_by(request: PageRequest, delivery: Delivery | None) -> int | None:
    """The dead letter at which the message's session stops."""
    if delivery is None or not request.queue.settings.halt_sessions:
        return None
    described = await request.handle.run(DescribeSessions([delivery.content.session_id or ""]))
    return described[0].halted_by if described else None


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
        properties=as_sent.properties_of(content) if content else [],
        protocol_fields=as_sent.protocol_fields(content) if content else {},
        halted_by=await _halted_by(request, delivery),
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
