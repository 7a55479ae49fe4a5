"""Finding the outbox's waiting rows on PostgreSQL.

While any snapshot is held open, vacuum cannot remove the rows that were sent, and a search from
the start of the table passes over all of them. So each poll remembers its snapshot, and the first
waiting id of each queue. The next looks only from those ids on, and at the rows of transactions
that have ended since that snapshot. A long transaction's rows are found when it commits, however
low their ids are.

Each process keeps this in its own memory. Losing it costs one search of the whole table.
"""

from collections.abc import Collection, Sequence
from typing import Any

from queue_runtime._model.uptime import uptime
from queue_runtime_broker.store.postgres.pool import Pool

FULL_SEARCH_SECONDS = 30.0
"""Rows loaded by a data-only restore or by logical replication keep another server's transaction
ids, so only a search of the whole table finds them."""

POLL = "SELECT * FROM qrt_poll_outbox_v2($1, $2, $3, $4, $5, $6)"
_NOTHING_KNOWN = (None, None, None, None)


class OutboxPoller:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._known: Sequence[Any] = _NOTHING_KNOWN
        self._full_search_at = 0.0

    async def poll(self, max_rows: int, held_back: Collection[str]) -> list[tuple[int, int]]:
        """The id and size of each queue's first rows."""
        known, full_search = self._known, uptime() >= self._full_search_at
        if full_search:
            known = _NOTHING_KNOWN
        ((*self._known, ids, sizes),) = await self._pool.read(
            POLL, *known, list(held_back), max_rows
        )
        if full_search:
            self._full_search_at = uptime() + FULL_SEARCH_SECONDS
        return list(zip(ids or (), sizes or (), strict=True))
