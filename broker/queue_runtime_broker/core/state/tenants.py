"""Fair queuing: the ranks that keep one tenant's backlog from delaying the other tenants.

Messages are delivered by rank, and then by sequence number. A tenant's message gets the rank after
that tenant's previous one, or after the highest rank served so far if that is more. So a backlog
spreads over many ranks, a newcomer starts at the front, and tenants with a backlog take turns.
Messages without a tenant take their turns together, by `Totals.next_rank`, and keep their order.
"""

from queue_runtime_broker.core.state.records import NUMBER, Entry, Totals
from queue_runtime_broker.core.state.table import Journal, Map, Table

# Snapshots store these keys.
_SERVED = "served"
_HIGHEST = "highest"


class Tenants:
    """It stays empty until the queue gets a message with a tenant. Tenants are known by hash."""

    def __init__(self, journal: Journal) -> None:
        self.marks: Map[str, int] = Map(journal)
        """The highest rank that has been served, and the highest that a tenant has been given."""
        self.ranks = Table(20, 12, journal)
        """A tenant, and the rank of its latest message."""
        self.by_rank = Table(20, 20, journal)
        """The same with the rank first, to find the tenants that can be forgotten."""
        self.scheduled = Table(20, 8, journal)
        """The sequence number and tenant of each message that gets its rank when it is due."""

    @property
    def in_use(self) -> bool:
        return bool(self.marks.values)

    def note_served(self, rank: int) -> None:
        if rank > self.marks.get(_SERVED, -1):
            self.marks.put(_SERVED, rank)

    def catch_up(self, totals: Totals, first_ready: int | None) -> None:
        """Call before `next_rank`, so that purged or expired messages count against no tenant."""
        if first_ready is None:
            self.note_served(max(self.marks.get(_HIGHEST, 0), totals.next_rank - 1))
        else:
            self.note_served(first_ready - 1)
        totals.next_rank = max(totals.next_rank, self.marks.values[_SERVED] + 1)

    def next_rank(self, totals: Totals, tenant: bytes | None) -> int:
        if tenant is None:
            totals.next_rank += 1
            return totals.next_rank - 1
        rank = served = self.marks.values[_SERVED]
        self._forget_served(served)
        if known := self.ranks.put(tenant, None):
            self.by_rank.put(known[12:] + tenant, None)
            rank = max(rank, int.from_bytes(known[12:]))
        rank += 1
        self.ranks.add([tenant + NUMBER.pack(rank)])
        self.by_rank.add([NUMBER.pack(rank) + tenant])
        if rank > self.marks.get(_HIGHEST, 0):
            self.marks.put(_HIGHEST, rank)
        return rank

    def _forget_served(self, served: int) -> None:
        # Two are removed for each one added, so they need no timer and no event.
        for _ in range(2):
            oldest = self.by_rank.first()
            if oldest is None or int.from_bytes(oldest[:8]) > served:
                break
            self.by_rank.put(oldest, None)
            self.ranks.put(oldest[8:], None)

    def schedule(self, entry: Entry, tenant: bytes) -> None:
        self.scheduled.add([NUMBER.pack(entry.sequence) + tenant])

    def unschedule(self, entry: Entry) -> bytes | None:
        """Forget a scheduled message, and return its tenant if it has one."""
        record = self.scheduled.put(NUMBER.pack(entry.sequence), None)
        return None if record is None else record[8:]
