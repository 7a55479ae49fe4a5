"""Answers scrapes. An access key sees the queues that it has any right on."""

import re
from typing import TYPE_CHECKING

from aiohttp import web

from queue_runtime.errors import QueueError
from queue_runtime.telemetry.metrics import OTHER_QUEUES
from queue_runtime_broker.engine.names import is_topic
from queue_runtime_broker.engine.turns import slices_in_turns
from queue_runtime_broker.frontends.common.access import Key
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.common.long_text import write_reply
from queue_runtime_broker.frontends.native.responses import error_response
from queue_runtime_broker.server.metrics.queue_counts import QueueCounts
from queue_runtime_broker.server.status import Status

if TYPE_CHECKING:
    from queue_runtime_broker.server.metrics.page import Page

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_TAKES_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)
# Each of these takes about two milliseconds to write. Traffic has histograms, and so more lines.
_QUEUES_AT_ONCE = 200
_BUSY_QUEUES_AT_ONCE = 40


class MetricsFrontend(Frontend):
    def __init__(self, context: Context, status: Status) -> None:
        self._context = context
        self._status = status
        self._counts = QueueCounts(context.engine)

    def claims(self, request: web.BaseRequest) -> bool:
        # A Service Bus queue may be called metrics.
        return (
            request.raw_path.partition("?")[0] == "/metrics"
            and request.method in ("GET", "HEAD")
            and "api-version" not in request.query
        )

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = {
            "Content-Type": _CONTENT_TYPE,
            "Cache-Control": "no-store",
            "Vary": "Accept-Encoding",
        }
        try:
            authorization = request.headers.get("Authorization")
            key = self._context.access.authenticate_basic(authorization, for_metrics=True)
            if request.method == "HEAD":
                return web.Response(headers=headers)
            page = await self._page(key)
        except QueueError as error:
            return error_response(error)
        if not _TAKES_GZIP.search(request.headers.get("Accept-Encoding", "")):
            return await write_reply(request, page.plain(), headers)
        headers["Content-Encoding"] = "gzip"
        return await write_reply(request, await page.gzipped(), headers)

    async def _page(self, key: Key) -> "Page":
        from queue_runtime_broker.server.metrics import families
        from queue_runtime_broker.server.metrics.page import Page, entity_label

        # The report comes first, so that a queue which only it has must have been deleted.
        report, counts = await self._status.report(), self._counts
        is_current = await counts.refresh()
        deleted = {queue for _, queue in report.traffic if queue not in counts.queues}
        if is_current and (deleted := deleted - {OTHER_QUEUES}):
            report = report.without(deleted)
            await self._status.forget(deleted)

        page, engine = Page(), self._context.engine
        families.add_server(page, report, counts.database_is_up)
        families.add_disk(page, engine.disk)
        # Each worker's last known counts are of a different age, so counters would go up and down.
        found = counts.queues if is_current or not report.workers else {}
        outbox = {each.queue: each for each in counts.outbox if key.covers(each.queue)}
        async for names in slices_in_turns(list(found), _QUEUES_AT_ONCE):
            visible = [name for name in names if key.covers(name)]
            queues = [(entity_label(name), found[name]) for name in visible if not is_topic(name)]
            topics = [(entity_label(name), found[name]) for name in visible if is_topic(name)]
            families.add_queues(page, queues, engine.now())
            families.add_topics(page, topics)
            families.add_outbox(page, [(name, outbox.pop(name, None)) for name in visible])
        # A deleted queue is reported while it has rows in the outbox.
        families.add_outbox(page, outbox.items())
        async for busy in slices_in_turns(list(report.traffic.items()), _BUSY_QUEUES_AT_ONCE):
            families.add_traffic(page, [row for row in busy if key.covers(row[0][1])])
        return page

    async def close(self) -> None:
        await self._counts.close()
