"""The outbox: what waits for each queue, and the messages that were refused."""

from aiohttp import web

from queue_runtime.errors import MessageNotFound
from queue_runtime_broker.engine.outbox_health import outbox_health
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.page_request import (
    PAGE_ROWS,
    PageRequest,
    page,
    whole_number,
)
from queue_runtime_broker.frontends.console.rendering import PREFIX, redirect, url
from queue_runtime_broker.store.outbox import RefusedRow

_OUTBOX = f"{PREFIX}/outbox"


@page("GET", _OUTBOX)
async def outbox(request: PageRequest) -> web.Response:
    store, name = request.engine.store, request.query.get("queue")
    counts = [each for each in await outbox_health(store) if request.covers(each.queue)]
    refused: list[RefusedRow] = []
    if name in [each.queue for each in counts]:
        request.signed_in_key.require(Right.LISTEN, name)
        refused = await store.list_refused(name, request.number("after"), PAGE_ROWS + 1)
    after = refused[PAGE_ROWS - 1].id if len(refused) > PAGE_ROWS else None
    return request.render(
        "outbox", counts=counts, name=name, refused=refused[:PAGE_ROWS], after=after
    )


@page("POST", f"{_OUTBOX}/retry")
async def retry(request: PageRequest) -> web.Response:
    row = await _chosen(request)
    count = await request.engine.store.retry_refused([row.id])
    return redirect(url(_OUTBOX, queue=row.queue, done="retried", count=count))


@page("POST", f"{_OUTBOX}/delete")
async def delete(request: PageRequest) -> web.Response:
    row = await _chosen(request)
    if "confirmed" not in request.form:
        return request.render("confirm_refused", row=row)
    count = await request.engine.store.delete_refused([row.id])
    return redirect(url(_OUTBOX, queue=row.queue, done="discarded", count=count))


async def _chosen(request: PageRequest) -> RefusedRow:
    row_id = whole_number("id", request.form.get("id", ""))
    for row in await request.engine.store.list_refused(None, row_id - 1, 1):
        if row.id == row_id and request.covers(row.queue):
            request.signed_in_key.require(Right.MANAGE, row.queue)
            return row
    raise MessageNotFound(f"no refused message has the id {row_id}")
