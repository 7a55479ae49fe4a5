"""Dead letters by reason, and redriving or deleting them."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from urllib.parse import parse_qsl

from aiohttp import web
from multidict import MultiDict

from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import Describe, Peek
from queue_runtime_broker.core.decisions.administration import Purge, Redrive
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.dead_letter_groups import Group, find, members_below
from queue_runtime_broker.frontends.console.page_request import (
    PAGE_ROWS,
    QUEUE,
    PageRequest,
    page,
    whole_number,
)
from queue_runtime_broker.frontends.console.paging import Query, page_of_messages
from queue_runtime_broker.frontends.console.rendering import queue_url, redirect, url

_SEARCHES_A_PAGE = 20


@page("GET", f"{QUEUE}/dead-letters", Right.LISTEN)
async def dead_letters(request: PageRequest) -> web.Response:
    group = Group.in_query(request.query)
    search = partial(find, request.handle, group)
    found, pages = await page_of_messages(request, search, _SEARCHES_A_PAGE, dead=True)
    ticked = [*request.query.get("ticked", "").split("-"), *request.form.getall("sequence", [])]
    return request.render(
        "dead_letters",
        messages=found,
        pages=pages,
        ticked=ticked,
        group=group,
        place=_place(request),
        left=request.number("left"),
    )


@page("POST", f"{QUEUE}/dead-letters/redrive", Right.MANAGE)
async def redrive(request: PageRequest) -> web.Response:
    if "group" in request.query and not request.is_confirmed():
        return await _question(request, "redrive")
    chosen, count = await _chosen(request), 0
    for sequences in _batches(chosen):
        count += len(await request.handle.run(Redrive(sequences=sequences)))
    return _back(request, "redriven", count, len(chosen) - count)


@page("POST", f"{QUEUE}/dead-letters/delete", Right.MANAGE)
async def delete(request: PageRequest) -> web.Response:
    if not request.is_confirmed():
        return await _question(request, "delete")
    chosen, count = await _chosen(request), 0
    # Even with the same count, a group may have other members than when the user was asked.
    if _digest(chosen) != request.form.get("members"):
        return await _question(request, "delete", "The group has changed, so nothing was deleted.")
    for sequences in _batches(chosen):
        count += await request.handle.run(Purge(dead=True, sequences=sequences))
    return _back(request, "deleted", count)


async def _chosen(request: PageRequest, below: int | None = None) -> Sequence[int]:
    """The ticked dead letters, or a whole group, which the form has to ask for explicitly."""
    if "group" not in request.query:
        if not (ticked := request.form.getall("sequence", [])):
            raise InvalidArgument("no dead letter is selected, so nothing was changed")
        return sorted({whole_number("sequence", text) for text in ticked})
    if (group := Group.in_query(request.query)).is_mixed:
        raise InvalidArgument("these dead letters may have different reasons; choose one of them")
    if below is None:
        # The user's confirmation does not cover messages that were sent after it was shown.
        below = whole_number("below", request.form.get("below", ""))
    return await members_below(request.handle, group, below)


def _batches(chosen: Sequence[int]) -> Iterator[list[int]]:
    for start in range(0, len(chosen), MAX_BATCH_MESSAGES):
        yield list(chosen[start : start + MAX_BATCH_MESSAGES])


def _digest(chosen: Sequence[int]) -> str:
    digest = hashlib.sha256()
    for sequences in _batches(chosen):
        digest.update(repr(sequences).encode())
    return digest.hexdigest()


async def _question(request: PageRequest, verb: str, error: str = "") -> web.Response:
    below = (await request.handle.run(Describe())).next_sequence
    chosen, whole = await _chosen(request, below), "group" in request.query
    group = Group.in_query(request.query) if whole else Group()
    reason = group.reason
    if group.is_cut and chosen:
        for first in await request.handle.peek(Peek(dead=True, sequences=[chosen[0]])):
            reason = first.dead_letter_reason
    return request.render(
        "confirm",
        409 if error else 200,
        verb=verb,
        ticked=request.form.getall("sequence", []),
        reason=reason,
        count=len(chosen),
        below=below,
        members=_digest(chosen),
        place=_place(request) | _ticks(request),
        error=error,
    )


def _place(request: PageRequest) -> Query:
    """The query of the list that the user is on. An action on a group has it under `list`."""
    query = request.query
    if "list" in query:
        query = MultiDict(parse_qsl(query["list"], keep_blank_values=True))
    return Group.in_query(query).query | {name: query.get(name) for name in ("from", "trail")}


def _ticks(request: PageRequest) -> Query:
    return {"ticked": "-".join(request.form.getall("sequence", [])[:PAGE_ROWS]) or None}


def _back(request: PageRequest, done: str, count: int, left: int = 0) -> web.Response:
    if "timeline" in request.query and count == 1:
        return request.redirect_to(
            "message", sequence=request.form["sequence"], done=done, count=count
        )
    place, whole = _place(request), "group" in request.query
    if whole and not left and Group.in_query(request.query).query.items() <= place.items():
        place = {}  # The list that the user was on is gone.
    if whole or left:
        place |= _ticks(request)
    outcome = {"done": done, "count": count} if count or not left else {}
    query: dict[str, object] = {**place, **outcome, "left": left or None}
    return redirect(url(queue_url(request.queue.name, "dead-letters"), **query))
