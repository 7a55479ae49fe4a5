"""The overview, one queue's page, its settings, its sessions, and how to connect."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from queue_runtime._model.definitions import QueueDefinition, checked_queue_name
from queue_runtime._model.history import HistoryEvent
from queue_runtime.errors import InvalidArgument, MessageNotFound, QueueExists
from queue_runtime_broker.core.commands import ListSessions
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.names import is_topic, without_topic_prefix
from queue_runtime_broker.frontends.common import documents
from queue_runtime_broker.frontends.common.access import Forbidden, Right
from queue_runtime_broker.frontends.common.statuses import status_of
from queue_runtime_broker.frontends.console import charts
from queue_runtime_broker.frontends.console.page_request import (
    PAGE_ROWS,
    QUEUE,
    TOPIC,
    PageRequest,
    page,
)
from queue_runtime_broker.frontends.console.rendering import PREFIX, attachment, queue_url, redirect
from queue_runtime_broker.history.log_reader import QueueLog
from queue_runtime_broker.history.reading import latest_events
from queue_runtime_broker.quantities import format_duration, format_size

QUEUES_PER_PAGE = 50
COUNTS_TIMEOUT_SECONDS = 1

_RECENT_EVENTS = 10
_SHOWN_STATE_BYTES = 4096
_TYPED: dict[str, Callable[[Any], str]] = {
    "lock_duration": format_duration,
    "max_delivery_count": str,
    "ttl": format_duration,
    "duplicate_window": format_duration,
    "max_message_bytes": format_size,
    "max_messages": str,
    "max_bytes": format_size,
}
_CAN_BE_OFF = ("max_delivery_count", "ttl", "duplicate_window", "max_bytes")
_SWITCHES = ("sessions", "dead_letter_on_expiry")
_NOT_OF_TOPICS = (*_SWITCHES, "lock_duration", "max_delivery_count")


@page("GET", "/")
async def overview(request: PageRequest) -> web.Response:
    search, start = request.query.get("q", "").strip().lower(), request.number("start")
    streams = await request.engine.stream_ids()
    names = [
        name
        for name in streams
        if search in name.lower() and not is_topic(name) and request.covers(name)
    ]
    shown = {name: streams[name] for name in names[start : start + QUEUES_PER_PAGE]}
    tracks = await request.monitor.look(shown, COUNTS_TIMEOUT_SECONDS)
    return request.render(
        "overview",
        tracks=tracks,
        charts=charts.charts_of(charts.combined(track.samples for track in tracks.values())),
        total=len(names),
        start=start,
        step=QUEUES_PER_PAGE,
        search=search,
    )


async def recent_events(request: PageRequest) -> list[HistoryEvent]:
    if not request.may("listen"):
        return []
    log = await QueueLog.of(request.engine, request.queue.name, request.covers)
    return await latest_events(log, _RECENT_EVENTS)


@page("GET", QUEUE)
async def queue(request: PageRequest) -> web.Response:
    events = await recent_events(request)
    return request.render(
        "queue", charts=charts.charts_of(list(request.track.samples)), events=events
    )


@page("GET", f"{QUEUE}/sessions", Right.LISTEN)
async def sessions(request: PageRequest) -> web.Response:
    found = await request.handle.run(ListSessions(PAGE_ROWS + 1, request.query.get("after")))
    small = [
        s.session_id for s in found[:PAGE_ROWS] if 0 < (s.state_size or 0) <= _SHOWN_STATE_BYTES
    ]
    read = await asyncio.gather(*map(request.handle.session_state, small))
    states = dict(zip(small, read, strict=True))
    after = found[PAGE_ROWS - 1].session_id if len(found) > PAGE_ROWS else None
    return request.render("sessions", sessions=found[:PAGE_ROWS], states=states, after=after)


@page("GET", f"{QUEUE}/state", Right.LISTEN)
async def session_state(request: PageRequest) -> web.Response:
    if (state := await request.handle.session_state(request.query.get("session", ""))) is None:
        raise MessageNotFound("that session has no state")
    return attachment("session-state.bin", state)


@page("GET", f"{PREFIX}/connect")
async def connect(request: PageRequest) -> web.Response:
    context = request.context
    address = urlsplit(context.base_url(request.http))
    tls = address.scheme == "https" or context.endpoint.tls
    queues = {q.name: q for q in await request.engine.list_queues() if request.covers(q.name)}
    name = checked_queue_name(request.query.get("queue", next(iter(queues), "orders")))
    found = queues.get(name)
    return request.render(
        "connect",
        scheme="https" if tls else "http",
        authority=address.netloc,
        target=name,
        exists=found is not None,
        sessions=found is not None and found.settings.sessions,
    )


def _as_typed(definition: QueueDefinition) -> dict[str, str]:
    values = asdict(definition)
    typed = {
        name: "" if values[name] is None else show(values[name]) for name, show in _TYPED.items()
    }
    return typed | {name: "on" if values[name] else "" for name in _SWITCHES}


def _submitted(request: PageRequest) -> dict[str, str]:
    return {name: request.form.get(name, "").strip() for name in (*_TYPED, *_SWITCHES)}


def _settings_from(typed: dict[str, str]) -> documents.QueueSettings:
    document: dict[str, object] = {}
    for name, text in typed.items():
        if name not in (*_SWITCHES, *_CAN_BE_OFF) and not text:
            raise InvalidArgument(f"{name} needs a value")
        document[name] = bool(text) if name in _SWITCHES else text or None
    return documents.read(document, documents.QueueSettings, "setting")


@page("GET", f"{PREFIX}/new")
async def new_queue(request: PageRequest) -> web.Response:
    if not request.may("manage"):
        raise Forbidden(f"key {request.signed_in_key.name!r} lacks the manage right")
    return request.render(
        "settings",
        name=request.query.get("name", ""),
        values=_as_typed(QueueDefinition("new")),
        was={},
    )


@page("POST", f"{PREFIX}/new")
async def create_queue(request: PageRequest) -> web.Response:
    name, values = request.form.get("name", "").strip(), _submitted(request)
    try:
        request.signed_in_key.require(Right.MANAGE, name)
        definition = _settings_from(values).applied_to(QueueDefinition(name))
        await request.engine.create_queue(
            name, Settings().with_definition(definition), request.actor
        )
    except (InvalidArgument, QueueExists, Forbidden) as error:
        status = status_of(error)
        return request.render(
            "settings", status, name=name, values=values, was={}, error=str(error)
        )
    return redirect(queue_url(name, done="created"))


@page("GET", f"{QUEUE}/settings")
@page("GET", f"{TOPIC}/settings")
async def settings(request: PageRequest) -> web.Response:
    values = _as_typed(request.queue.settings.definition(without_topic_prefix(request.queue.name)))
    return request.render("settings", values=values, was=values)


@page("POST", f"{QUEUE}/settings", Right.MANAGE)
@page("POST", f"{TOPIC}/settings", Right.MANAGE)
async def update_queue(request: PageRequest) -> web.Response:
    """Only what was edited is written, so a form left open undoes nobody else's change."""
    name, values = request.queue.name, _submitted(request)
    was = {setting: request.form.get(f"was_{setting}", "") for setting in values}
    fixed = _NOT_OF_TOPICS if is_topic(name) else ("sessions",)
    values |= {setting: was[setting] for setting in fixed}
    try:
        edits = _settings_from({s: text for s, text in values.items() if text != was[s]})
        await request.engine.update_queue(
            name,
            lambda old: old.with_definition(
                edits.applied_to(old.definition(without_topic_prefix(name)))
            ),
            request.actor,
        )
    except InvalidArgument as error:
        return request.render("settings", 400, values=values, was=was, error=str(error))
    return request.redirect_to("settings", done="saved")
