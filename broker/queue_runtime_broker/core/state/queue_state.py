"""One queue's state, and the upkeep of its indexes. Only `evolve` calls what changes it."""

from copy import copy
from itertools import starmap
from typing import Any

from msgspec.structs import astuple, replace

from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.records import (
    DEAD_SUBQUEUE,
    DEFERRED,
    DELAYED,
    DUPLICATE_RECORD,
    ENTRY,
    LOCKED,
    MAIN_SUBQUEUE,
    MESSAGE_DEADLINE,
    MESSAGE_TIMER,
    NUMBER,
    READY,
    READY_RECORD,
    SESSION_TIMER,
    TIMER,
    Entry,
    Outcome,
    Reason,
    Session,
    Totals,
)
from queue_runtime_broker.core.state.table import Journal, Map, Table

PARTLY_LOCKED = b"\0"
UNLOCKED = b"\1"
_NEVER = 2**64

_pack_number = NUMBER.pack
_pack_line = READY_RECORD.pack
_pack_timer = MESSAGE_DEADLINE.pack
_pack_entry = ENTRY.pack
_unpack_entry = ENTRY.unpack


class QueueState:
    def __init__(self) -> None:
        self.settings = Settings()
        self.totals = Totals(statuses=[0] * (DEFERRED + 1))
        self._journal: Journal = []
        self._saved = self.settings, self.totals
        journal = self._journal

        self.messages = Table(ENTRY.size, 8, journal)
        self.dead = Table(ENTRY.size, 8, journal)
        self.ready_index = Table(READY_RECORD.size, READY_RECORD.size, journal)
        """Ready messages of every lane, and a session's locked and delayed ones too."""
        self.timers = Table(TIMER.size, TIMER.size, journal)

        self.sessions: Map[bytes, Session] = Map(journal)
        self.session_index = Table(12, 12, journal)
        """Sessions with a holder, state, or messages other than dead letters."""
        self.session_messages = Table(20, 20, journal)
        """Session key, sequence number."""
        self.session_queue = Table(21, 21, journal)
        """Sessions with a message to give: `PARTLY_LOCKED` or `UNLOCKED`, turn number, key."""

        self.duplicate_keys = Table(DUPLICATE_RECORD.size, 16, journal)
        self.duplicate_expiry = Table(24, 24, journal)
        self.outcomes: Map[bytes, Outcome] = Map(journal)
        self.outcome_expiry = Table(24, 24, journal)
        self.reasons: Map[int, Reason] = Map(journal)

    def tables(self) -> dict[str, Table]:
        """By the names under which snapshots store them, which must never change."""
        return {
            "messages": self.messages,
            "dead": self.dead,
            "lines": self.ready_index,
            "timers": self.timers,
            "session_keys": self.session_index,
            "members": self.session_messages,
            "turns": self.session_queue,
            "keys": self.duplicate_keys,
            "key_expiry": self.duplicate_expiry,
            "answer_expiry": self.outcome_expiry,
        }

    def maps(self) -> dict[str, Map[Any, Any]]:
        """By the names under which snapshots store them, which must never change."""
        return {"sessions": self.sessions, "answers": self.outcomes, "reasons": self.reasons}

    def item_count(self) -> int:
        return (
            self.messages.count
            + self.dead.count
            + self.duplicate_keys.count
            + len(self.sessions.values)
        )

    def begin(self) -> None:
        """Mark the point that `rollback` returns to."""
        self._journal.clear()
        self._saved = self.settings, self.totals
        self.totals = copy(self.totals)
        self.totals.statuses = self.totals.statuses.copy()

    def commit(self) -> None:
        self._journal.clear()

    def rollback(self) -> None:
        for undo, subject, previous in self._journal[::-1]:
            undo(subject, previous)
        self._journal.clear()
        self.settings, self.totals = self._saved

    def find(self, sequence: int) -> Entry | None:
        """A private copy of the message's entry."""
        key = _pack_number(sequence)
        record = self.messages.get(key) or self.dead.get(key)
        return None if record is None else Entry(*_unpack_entry(record))

    def entries(self, sequences: list[int], *, remove: bool = False) -> list[Entry]:
        """Private copies of the entries that exist, in the order of these distinct numbers."""
        keys = list(map(_pack_number, sequences))
        records = self.messages.select(keys, remove=remove)
        if len(records) < len(keys):
            records += self.dead.select(keys, remove=remove)
        if len(records) == 1:
            return [Entry(*_unpack_entry(records[0]))]
        entries = list(starmap(Entry, map(_unpack_entry, records)))
        if [entry.sequence for entry in entries] == sequences:
            return entries
        found = {entry.sequence: entry for entry in entries}
        return [found[sequence] for sequence in sequences if sequence in found]

    def next_deadline(self) -> int | None:
        timer = self.timers.first()
        return None if timer is None else int.from_bytes(timer[:8])

    def is_overdue(self, now: int) -> bool:
        """Whether some deadline has lapsed and is not applied yet."""
        deadline = self.next_deadline()
        return deadline is not None and deadline <= now

    def first_rank(self, subqueue: bytes, status: int) -> int:
        """The rank of the lane's first message with that status, or more than any rank."""
        line = self.ready_index.first(subqueue + bytes((status,)))
        return _NEVER if line is None else int.from_bytes(line[13:21])

    def remove_entries(self, sequences: list[int]) -> list[Entry]:
        """Take messages out of the tables, to be changed and placed again, or counted out."""
        entries = self.entries(sequences, remove=True)
        if len(entries) != len(sequences):
            raise LookupError(f"not all of the messages {sequences} are in the queue")
        lines, timers = self._index(entries, -1)
        if lines:
            self.ready_index.select(lines, remove=True)
        if timers:
            self.timers.select(timers, remove=True)
        return entries

    def insert_entries(self, entries: list[Entry]) -> None:
        live: list[bytes] = []
        dead: list[bytes] = []
        for entry in entries:
            (dead if entry.dead else live).append(_pack_entry(*astuple(entry)))
        lines, timers = self._index(entries, 1)
        if live:
            self.messages.add(live)
        if dead:
            self.dead.add(dead)
        if lines:
            self.ready_index.add(lines)
        if timers:
            self.timers.add(timers)

    def _index(self, entries: list[Entry], change: int) -> tuple[list[bytes], list[bytes]]:
        """Count the entries by status, and give their records for `lines` and `timers`."""
        statuses, lines, timers = self.totals.statuses, [], []
        for entry in entries:
            status, deadline = entry.status, entry.due
            if entry.dead:
                if status == READY:
                    lines.append(_pack_line(DEAD_SUBQUEUE, READY, entry.rank, entry.sequence))
            else:
                statuses[status] += change
                if status == READY or (status <= DELAYED and entry.session != MAIN_SUBQUEUE):
                    lines.append(_pack_line(entry.session, status, entry.rank, entry.sequence))
                if entry.ttl and status != LOCKED:
                    deadline = min(deadline or _NEVER, entry.enqueued_at + entry.ttl)
            if deadline:
                timers.append(_pack_timer(deadline, MESSAGE_TIMER, entry.sequence))
        return lines, timers

    def update_totals(self, entries: list[Entry], change: int) -> None:
        """Note that messages arrive (1) or leave (-1), as live messages or as dead letters."""
        size, members = 0, []
        for entry in entries:
            size += entry.size
            if entry.dead:
                self._count_dead_letter(entry, change)
            elif entry.session != MAIN_SUBQUEUE:
                members.append(entry.session + _pack_number(entry.sequence))
        self.totals.size += change * size
        if members and change > 0:
            self.session_messages.add(members)
        elif members:
            self.session_messages.select(members, remove=True)

    def _count_dead_letter(self, entry: Entry, change: int) -> None:
        if reason := self.reasons.get(entry.reason):
            count = reason.count + change
            self.reasons.put(entry.reason, Reason(reason.label, count) if count else None)
        if session := self.sessions.get(entry.session):
            dead_letters = session.dead_letters + change
            self.sessions.put(entry.session, replace(session, dead_letters=dead_letters))

    def put_session(self, key: bytes, session: Session | None) -> None:
        before = self.sessions.get(key) or _NO_SESSION
        after = session or _NO_SESSION
        self.sessions.put(key, session)
        if before.locked_until != after.locked_until:
            if before.locked_until:
                self.timers.put(TIMER.pack(before.locked_until, SESSION_TIMER, key), None)
            if after.locked_until:
                self.timers.add([TIMER.pack(after.locked_until, SESSION_TIMER, key)])
        if before.turn != after.turn:
            if before.turn:
                self.session_queue.put(before.turn, None)
            if after.turn:
                self.session_queue.add([after.turn])

    def reindex_session(self, key: bytes) -> None:
        """After a change to a session or its messages: line it up, stand it down or forget it."""
        session = self.sessions.get(key)
        if session is None:
            return
        standing = b"" if session.lock else self._standing(key)
        exists = bool(
            session.lock or standing or session.state_number or self.session_messages.first(key)
        )
        if exists != (self.session_index.get(key) is not None):
            self.session_index.put(key, key if exists else None)
        if not exists and not session.dead_letters:
            self.put_session(key, None)
        elif standing != session.turn[:1]:
            turn = standing and standing + _pack_number(self.totals.next_turn) + key
            self.totals.next_turn += 1
            self.put_session(key, replace(session, turn=turn))

    def _standing(self, key: bytes) -> bytes:
        ready = self.first_rank(key, READY)
        if ready == _NEVER or self.first_rank(key, DELAYED) < ready:
            return b""
        locked = self.first_rank(key, LOCKED)
        if locked == _NEVER:
            return UNLOCKED
        return PARTLY_LOCKED if ready < locked else b""


_NO_SESSION = Session("")
