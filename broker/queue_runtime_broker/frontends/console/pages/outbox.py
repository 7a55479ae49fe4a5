"""The outbox: what waits for each queue, and the messages that were refused."""

from aiohttp import web

from queue_runtime.errors import MessageNotFound
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.page_request import (
    PAGE_ROWS,
    PageRequest,
    page,
    whole_number,
)
from queue_runtime_broker.frontends.console.paging import Query, neighbours
from queue_runtime_broker.frontends.console.rendering import PREFIX, redirect, url

_OUTBOX = f"{PREFIX}/outbox"


@page("GET", _OUTBOX)
async def outbox(request: PageRequest) -> web.Response:
    name = request.query.get("queue")
    counts = [each for each in await request.provider.outbox_health() if request.covers(each.queue)]
    refused = []
    if name in [each.queue for each in counts]:
        request.signed_in_key.require(Right.LISTEN, name)
        refused = await request.engine.refused_rows.page(
            name, request.number("from"), PAGE_ROWS + 1
        )
    after = refused[PAGE_ROWS - 1].id if len(refused) > PAGE_ROWS else None
    return request.render(
        "outbox",
        counts=counts,
        name=name,
        refused=refused[:PAGE_ROWS],
        pages=neighbours(request, after),
        place=_place(request, name),
    )


@page("POST", f"{_OUTBOX}/retry")
async def retry(request: PageRequest) -> web.Response:
    row_id, queue = await _chosen(request)
    count = await request.engine.refused_rows.retry([row_id])
    return redirect(url(_OUTBOX, **_place(request, queue), done="retried", count=count))


@page("POST", f"{_OUTBOX}/delete")
async def delete(request: PageRequest) -> web.Response:
    row_id, queue = await _chosen(request)
    rows = request.engine.refused_rows
    if "confirmed" not in request.form:
        return request.render(
            "confirm_refused", row=await rows.get(row_id), place=_place(request, queue)
        )
    count = await rows.delete([row_id])
    return redirect(url(_OUTBOX, **_place(request, queue), done="discarded", count=count))


def _place(request: PageRequest, queue: str | None) -> Query:
    return {"queue": queue} | {name: request.query.get(name) for name in ("from", "trail")}


async def _chosen(request: PageRequest) -> tuple[int, str]:
    """The id and queue of the row that the form names."""
    row_id = whole_number("id", request.form.get("id", ""))
    row = await request.engine.refused_rows.get(row_id)
    if row is None or not request.covers(row.queue):
        raise MessageNotFound(f"no refused message has the id {row_id}")
    request.signed_in_key.require(Right.MANAGE, row.queue)
    return row.id, row.queue
