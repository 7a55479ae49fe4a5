"""Where the sessions of a queue with `halt_sessions` stop: at their first dead letter."""

from struct import Struct as Layout

from queue_runtime_broker.core.state.records import Entry
from queue_runtime_broker.core.state.table import Journal, Table

_DEAD_LETTER = Layout(">12sQQ")
"""A session's hash, and the rank and sequence number of one of its dead letters."""


class Halts:
    """Both tables are empty while the queue's `halt_sessions` is off."""

    def __init__(self, journal: Journal) -> None:
        self.dead_letters = Table(_DEAD_LETTER.size, _DEAD_LETTER.size, journal)
        self.sessions = Table(12, 12, journal)
        """The hash of each halted session."""

    def first(self, subqueue: bytes) -> tuple[int, int] | None:
        """The rank and sequence number of the dead letter at which the session stops."""
        record = self.dead_letters.first(subqueue) if self.sessions.count else None
        return None if record is None else _DEAD_LETTER.unpack(record)[1:]

    def holds_back(self, entry: Entry) -> bool:
        first = None if entry.dead else self.first(entry.session)
        return first is not None and entry.rank >= first[0]

    def update(self, dead_letter: Entry, change: int) -> None:
        """Note that a dead letter arrives (1) or leaves (-1)."""
        subqueue = dead_letter.session
        record = _DEAD_LETTER.pack(subqueue, dead_letter.rank, dead_letter.sequence)
        self.dead_letters.put(record, record if change > 0 else None)
        self.sessions.put(subqueue, subqueue if self.dead_letters.first(subqueue) else None)
