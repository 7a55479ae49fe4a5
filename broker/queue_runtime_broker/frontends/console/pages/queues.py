"""The overview, and one queue's page."""

from aiohttp import web

from queue_runtime._model.history import HistoryEvent
from queue_runtime_broker.engine.names import is_topic
from queue_runtime_broker.frontends.console import charts, monitor
from queue_runtime_broker.frontends.console.page_request import (
    QUEUE,
    PageRequest,
    page,
)
from queue_runtime_broker.history.log_reader import QueueLog
from queue_runtime_broker.history.reading import latest_events

QUEUES_PER_PAGE = 50
COUNTS_TIMEOUT_SECONDS = 1

_RECENT_EVENTS = 10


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
        charts=charts.charts_of(charts.combined(monitor.aligned(tracks.values()))),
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
    return request.render(
        "queue",
        charts=charts.charts_of(list(request.track.samples)),
        events=await recent_events(request),
        related=[] if request.is_refresh else await _related(request),
    )


async def _related(request: PageRequest) -> list[tuple[str, list[str]]]:
    """The queues that this one forwards to, and those that forward to it."""
    name, own = request.queue.name, request.queue.settings
    others = await request.engine.list_entities()
    related: dict[str, list[str | None]] = {
        "Forwards to": [own.forward_to],
        "Sends dead letters to": [own.forward_dead_letters_to],
        "Gets messages from": [q.name for q in others if q.settings.forward_to == name],
        "Gets dead letters from": [
            q.name for q in others if q.settings.forward_dead_letters_to == name
        ],
    }
    return [
        (relation, covered)
        for relation, queues in related.items()
        if (covered := [each for each in queues if each and request.covers(each)])
    ]
