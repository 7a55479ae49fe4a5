"""Dead letters by reason, and redriving or deleting them."""

from array import array
from collections.abc import AsyncIterator

from aiohttp import web

from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import Peek
from queue_runtime_broker.core.decisions.administration import FindDeadLetters, Purge, Redrive
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.page_request import (
    PAGE_ROWS,
    QUEUE,
    PageRequest,
    page,
    whole_number,
)
from queue_runtime_broker.frontends.console.pages.messages import LISTED_BYTES

_SEARCHES_A_PAGE = 20


@page("GET", f"{QUEUE}/dead-letters", Right.LISTEN)
async def dead_letters(request: PageRequest) -> web.Response:
    reason = request.query.get("reason")
    sequences: list[int] = []
    following: int | None = request.number("from")
    for _ in range(_SEARCHES_A_PAGE):
        if following is None or len(sequences) == PAGE_ROWS:
            break
        search = FindDeadLetters(reason, following, PAGE_ROWS - len(sequences))
        more, following = await request.handle.run(search)
        sequences += more
    found = []
    if sequences:
        peek = Peek(PAGE_ROWS, dead=True, sequences=sequences, max_bytes=LISTED_BYTES)
        found = await request.handle.peek(peek)
    if found and found[-1].entry.sequence < sequences[-1]:
        following = found[-1].entry.sequence + 1
    return request.render("dead_letters", messages=found, following=following, reason=reason)


@page("POST", f"{QUEUE}/dead-letters/redrive", Right.MANAGE)
async def redrive(request: PageRequest) -> web.Response:
    chosen = _chosen(request)
    if chosen is None and "confirmed" not in request.form:
        return _confirmation_page(request, "redrive", chosen)
    count = 0
    async for sequences in _batches(request, chosen):
        count += len(await request.handle.run(Redrive(sequences=sequences)))
    return _back(request, "redriven", count)


@page("POST", f"{QUEUE}/dead-letters/delete", Right.MANAGE)
async def delete(request: PageRequest) -> web.Response:
    chosen = _chosen(request)
    if "confirmed" not in request.form:
        return _confirmation_page(request, "delete", chosen)
    batches = [array("q", sequences) async for sequences in _batches(request, chosen)]
    # A group can grow from three to thousands while the confirmation page is open.
    if chosen is None and sum(map(len, batches)) > whole_number(
        "count", request.form.get("count", "")
    ):
        return _confirmation_page(
            request, "delete", chosen, "The group has grown, so nothing was deleted."
        )
    count = 0
    for sequences in batches:
        count += await request.handle.run(Purge(dead=True, sequences=sequences))
    return _back(request, "deleted", count)


def _chosen(request: PageRequest) -> list[int] | None:
    """None means a whole group, which the form has to ask for explicitly."""
    if "group" in request.query:
        return None
    if not (ticked := request.form.getall("sequence", [])):
        raise InvalidArgument("no dead letter is selected, so nothing was changed")
    return sorted({whole_number("sequence", text) for text in ticked})


async def _batches(request: PageRequest, chosen: list[int] | None) -> AsyncIterator[list[int]]:
    if chosen is not None:
        yield chosen
        return
    # The user's confirmation does not cover messages that were sent after it was shown.
    below = whole_number("below", request.form.get("below", ""))
    start: int | None = 0
    while start is not None and start < below:
        search = FindDeadLetters(request.query.get("reason"), start, MAX_BATCH_MESSAGES)
        found, start = await request.handle.run(search)
        if agreed := [sequence for sequence in found if sequence < below]:
            yield agreed


def _confirmation_page(
    request: PageRequest, verb: str, chosen: list[int] | None, error: str = ""
) -> web.Response:
    if (summary := request.summary) is None:
        raise InvalidArgument("the queue is still loading; try again in a moment")
    reason = request.query.get("reason") if chosen is None else None
    in_group = summary.dead_lettered if reason is None else summary.reasons.get(reason, 0)
    count = in_group if chosen is None else len(chosen)
    status = 409 if error else 200
    return request.render(
        "confirm", status, verb=verb, chosen=chosen or [], reason=reason, count=count, error=error
    )


def _back(request: PageRequest, done: str, count: int) -> web.Response:
    if "timeline" in request.query and count == 1:
        return request.redirect_to(
            "message", sequence=request.form["sequence"], done=done, count=count
        )
    return request.redirect_to("dead-letters", done=done, count=count)
