"""Dead letters by reason, and redriving or deleting them."""

from array import array
from collections.abc import AsyncIterator

from aiohttp import web

from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import FindDeadLetters, Peek, Purge, Redrive
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.page_request import (
    PAGE_ROWS,
    QUEUE,
    Visit,
    page,
    whole_number,
)
from queue_runtime_broker.frontends.console.pages.messages import LISTED_BYTES

_SEARCHES_A_PAGE = 20


@page("GET", f"{QUEUE}/dead-letters", Right.LISTEN)
async def dead_letters(visit: Visit) -> web.Response:
    reason = visit.query.get("reason")
    sequences: list[int] = []
    following: int | None = visit.number("from")
    for _ in range(_SEARCHES_A_PAGE):
        if following is None or len(sequences) == PAGE_ROWS:
            break
        search = FindDeadLetters(reason, following, PAGE_ROWS - len(sequences))
        more, following = await visit.handle.run(search)
        sequences += more
    found = []
    if sequences:
        peek = Peek(PAGE_ROWS, dead=True, sequences=sequences, max_bytes=LISTED_BYTES)
        found = await visit.handle.peek(peek)
    if found and found[-1].entry.sequence < sequences[-1]:
        following = found[-1].entry.sequence + 1
    return visit.render("dead_letters", messages=found, following=following, reason=reason)


@page("POST", f"{QUEUE}/dead-letters/redrive", Right.MANAGE)
async def redrive(visit: Visit) -> web.Response:
    chosen = _chosen(visit)
    if chosen is None and "confirmed" not in visit.form:
        return _ask(visit, "redrive", chosen)
    count = 0
    async for sequences in _batches(visit, chosen):
        count += len(await visit.handle.run(Redrive(sequences=sequences)))
    return _back(visit, "redriven", count)


@page("POST", f"{QUEUE}/dead-letters/delete", Right.MANAGE)
async def delete(visit: Visit) -> web.Response:
    chosen = _chosen(visit)
    if "confirmed" not in visit.form:
        return _ask(visit, "delete", chosen)
    batches = [array("q", sequences) async for sequences in _batches(visit, chosen)]
    # A backlog that is failing can swell a group of three to thousands while the question waits.
    if chosen is None and sum(map(len, batches)) > whole_number(
        "count", visit.form.get("count", "")
    ):
        return _ask(visit, "delete", chosen, "The group has grown, so nothing was deleted.")
    count = 0
    for sequences in batches:
        count += await visit.handle.run(Purge(dead=True, sequences=sequences))
    return _back(visit, "deleted", count)


def _chosen(visit: Visit) -> list[int] | None:
    """None stands for a whole group, which has to be asked for in so many words."""
    if "group" in visit.query:
        return None
    if not (ticked := visit.form.getall("sequence", [])):
        raise InvalidArgument("no dead letter is selected, so nothing was changed")
    return sorted({whole_number("sequence", text) for text in ticked})


async def _batches(visit: Visit, chosen: list[int] | None) -> AsyncIterator[list[int]]:
    if chosen is not None:
        yield chosen
        return
    # Messages sent after the question was asked are not what was agreed to.
    below = whole_number("below", visit.form.get("below", ""))
    start: int | None = 0
    while start is not None and start < below:
        search = FindDeadLetters(visit.query.get("reason"), start, MAX_BATCH_MESSAGES)
        found, start = await visit.handle.run(search)
        if agreed := [sequence for sequence in found if sequence < below]:
            yield agreed


def _ask(visit: Visit, verb: str, chosen: list[int] | None, error: str = "") -> web.Response:
    if (summary := visit.summary) is None:
        raise InvalidArgument("the queue is still loading; try again in a moment")
    reason = visit.query.get("reason") if chosen is None else None
    in_group = summary.dead_lettered if reason is None else summary.reasons.get(reason, 0)
    count = in_group if chosen is None else len(chosen)
    status = 409 if error else 200
    return visit.render(
        "confirm", status, verb=verb, chosen=chosen or [], reason=reason, count=count, error=error
    )


def _back(visit: Visit, done: str, count: int) -> web.Response:
    if "timeline" in visit.query and count == 1:
        return visit.go_to("message", sequence=visit.form["sequence"], done=done, count=count)
    return visit.go_to("dead-letters", done=done, count=count)
