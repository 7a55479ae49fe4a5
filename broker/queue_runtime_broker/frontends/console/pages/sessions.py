"""A queue's sessions, searched and sorted."""

import asyncio

from aiohttp import web

from queue_runtime.errors import MessageNotFound
from queue_runtime_broker.core.decisions.sessions import (
    DescribeSessions,
    SearchSessions,
    SessionOrder,
)
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.page_request import (
    PAGE_ROWS,
    QUEUE,
    PageRequest,
    page,
)
from queue_runtime_broker.frontends.console.rendering import attachment

MAX_SORTED = 50_000

_LIVE_SESSIONS = 2_000
"""With more, searching them all again every two seconds would cost too much."""
_SHOWN_STATE_BYTES = 4096
_ORDERS: dict[SessionOrder, str] = {
    "id": "By id",
    "messages": "Most messages",
    "oldest": "Oldest message",
}


@page("GET", f"{QUEUE}/sessions", Right.LISTEN)
async def sessions(request: PageRequest) -> web.Response:
    text, start = request.query.get("q", "").strip(), request.number("start")
    order = next((each for each in _ORDERS if each == request.query.get("order")), None)
    halted = "halted" in request.query
    ids, complete = await _search(request, text, order or "id", halted)
    found = await request.handle.run(DescribeSessions(ids[start : start + PAGE_ROWS]))
    small = [s.session_id for s in found if 0 < (s.state_size or 0) <= _SHOWN_STATE_BYTES]
    read = await asyncio.gather(*map(request.handle.session_state, small))
    summary = request.summary
    return request.render(
        "sessions",
        sessions=found,
        states=dict(zip(small, read, strict=True)),
        view={"q": text or None, "order": order, "halted": 1 if halted else None},
        orders=_ORDERS,
        start=start,
        step=PAGE_ROWS,
        total=len(ids),
        complete=complete,
        live=summary is not None and summary.sessions + summary.halted_sessions <= _LIVE_SESSIONS,
    )


async def _search(
    request: PageRequest, text: str, order: SessionOrder, halted: bool
) -> tuple[list[str], bool]:
    """The ids in order, and whether the search reached its end."""
    ranked: list[tuple[int, str]] = []
    following: bytes | None = b""
    while following is not None and len(ranked) < MAX_SORTED:
        more, following = await request.handle.run(SearchSessions(text, order, halted, following))
        ranked += more
    return [session_id for _, session_id in sorted(ranked)], following is None


@page("GET", f"{QUEUE}/state", Right.LISTEN)
async def session_state(request: PageRequest) -> web.Response:
    if (state := await request.handle.session_state(request.query.get("session", ""))) is None:
        raise MessageNotFound("that session has no state")
    return attachment("session-state.bin", state)
