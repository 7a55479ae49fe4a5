"""Answers scrapes. An access key sees the queues that it has any right on."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from aiohttp import web

from queue_runtime.errors import Unauthorized
from queue_runtime_broker.engine.names import is_topic
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.common.long_text import write_reply
from queue_runtime_broker.frontends.native.responses import error_response
from queue_runtime_broker.server.credentials import Credentials
from queue_runtime_broker.server.metrics.queue_counts import QueueCounts
from queue_runtime_broker.server.metrics.traffic import Traffic

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Each of these takes a few milliseconds to write. Traffic has histograms, and so more lines.
_QUEUES_AT_ONCE = 20
_BUSY_QUEUES_AT_ONCE = 4

T = TypeVar("T")


async def _in_parts(items: list[T], size: int) -> AsyncIterator[list[T]]:
    """Requests are served between the parts. A thread would compete with them for the GIL."""
    for start in range(0, len(items), size):
        yield items[start : start + size]
        await asyncio.sleep(0)


class MetricsFrontend(Frontend):
    """Make it before the other front ends, so that it sees all that they do."""

    def __init__(
        self, context: Context, credentials: Credentials, connections: Callable[[], int]
    ) -> None:
        self._context = context
        self._credentials = credentials
        self._connections = connections
        self._counts = QueueCounts(context.engine)
        self._traffic = Traffic()
        context.engine.observe(self._traffic)

    def claims(self, request: web.BaseRequest) -> bool:
        # A Service Bus queue may be called metrics.
        return (
            request.raw_path.partition("?")[0] == "/metrics"
            and request.method in ("GET", "HEAD")
            and "api-version" not in request.query
        )

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        from queue_runtime_broker.server.metrics import families

        try:
            authorization = request.headers.get("Authorization")
            key = self._context.access.authenticate_basic(authorization, for_metrics=True)
        except Unauthorized as error:
            return error_response(error)
        counts = self._counts
        await counts.refresh()
        if counts.database_is_up:
            self._traffic.keep_only(counts.queues)
        page = families.Page()
        page.add(families.of_server(self._connections(), counts.database_is_up))
        page.add(families.of_credentials(self._credentials))
        page.add(families.of_disk(self._context.engine.disk))
        page.add(families.of_process())
        outbox = {each.queue: each for each in counts.outbox if key.covers(each.queue)}
        async for part in _in_parts(list(counts.queues.items()), _QUEUES_AT_ONCE):
            visible = {name: summary for name, summary in part if key.covers(name)}
            topics = {name: summary for name, summary in visible.items() if is_topic(name)}
            queues = {name: summary for name, summary in visible.items() if name not in topics}
            page.add(families.of_queues(queues, self._context.engine.now()))
            page.add(families.of_topics(topics, counts.subscriptions))
            page.add(families.of_outbox(visible, [outbox.pop(n) for n in visible if n in outbox]))
        page.add(families.of_outbox((), outbox.values()))
        traffic = [
            ([protocol, queue], numbers)
            for protocol, by_queue in self._traffic.items()
            for queue, numbers in by_queue.items()
            if key.covers(queue)
        ]
        async for busy in _in_parts(traffic, _BUSY_QUEUES_AT_ONCE):
            page.add(families.of_traffic(busy))
        headers = {"Content-Type": _CONTENT_TYPE, "Cache-Control": "no-store"}
        if request.method == "HEAD":
            return web.Response(headers=headers)
        return await write_reply(request, page.pieces(), headers)

    async def close(self) -> None:
        await self._counts.close()
