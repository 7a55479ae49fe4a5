"""Answers scrapes. An access key sees the queues that it has any right on."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from queue_runtime.errors import Unauthorized
from queue_runtime_broker.engine.names import is_topic
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.native.responses import error_response
from queue_runtime_broker.server.credentials import Credentials
from queue_runtime_broker.server.metrics.queue_counts import QueueCounts
from queue_runtime_broker.server.metrics.traffic import Traffic

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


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
        visible = {name: summary for name, summary in counts.queues.items() if key.covers(name)}
        topics = {name: summary for name, summary in visible.items() if is_topic(name)}
        queues = {name: summary for name, summary in visible.items() if name not in topics}
        found = [
            *families.of_server(self._connections(), counts.database_is_up),
            *families.of_credentials(self._credentials),
            *families.of_disk(self._context.engine.disk),
            *families.of_queues(queues, self._context.engine.now()),
            *families.of_topics(topics, counts.subscriptions),
            *families.of_outbox(
                visible, [each for each in counts.outbox if key.covers(each.queue)]
            ),
            *families.of_traffic(self._traffic, key.covers),
        ]
        text = await asyncio.to_thread(families.as_text, found)
        headers = {"Content-Type": _CONTENT_TYPE, "Cache-Control": "no-store"}
        return web.Response(body=text, headers=headers)

    async def close(self) -> None:
        await self._counts.close()
