"""Lists that are read forwards from a cursor. An address carries the cursors of earlier pages."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from queue_runtime._model.limits import MIB
from queue_runtime_broker.core.commands import Peek
from queue_runtime_broker.engine.content import Delivery
from queue_runtime_broker.frontends.console.page_request import PAGE_ROWS, PageRequest

_LISTED_BYTES = 4 * MIB
"""A page ends with the message that reaches this."""
_REMEMBERED_PAGES = 100

Query = dict[str, str | None]
Search = Callable[[int, int], Awaitable[tuple[list[int], int | None]]]
"""From a start and a limit, to some sequence numbers and where to go on from."""


class Neighbours(NamedTuple):
    """The queries of the pages on either side."""

    previous: Query | None
    next: Query | None


def neighbours(request: PageRequest, following: int | None) -> Neighbours:
    current = request.query.get("from")
    trail = [each for each in request.query.get("trail", "").split("-") if each]

    def query(cursors: list[str]) -> Query:
        *earlier, start = cursors[-_REMEMBERED_PAGES:] or [""]
        return {"from": start or None, "trail": "-".join(earlier) or None}

    onward = [*trail, current, str(following)] if current else [str(following)]
    return Neighbours(query(trail) if current else None, query(onward) if following else None)


async def page_of_messages(
    request: PageRequest, search: Search, most_searches: int, *, dead: bool = False
) -> tuple[list[Delivery], Neighbours]:
    sequences: list[int] = []
    following: int | None = request.number("from")
    for _ in range(most_searches):
        if following is None or len(sequences) == PAGE_ROWS:
            break
        more, following = await search(following, PAGE_ROWS - len(sequences))
        sequences += more
    found = []
    if sequences:
        peek = Peek(PAGE_ROWS, dead=dead, sequences=sequences, max_bytes=_LISTED_BYTES)
        found = await request.handle.peek(peek)
    if found and found[-1].entry.sequence < sequences[-1]:
        following = found[-1].entry.sequence + 1
    return found, neighbours(request, following)
