"""One queue's state and its indexes. Only `evolve` calls the methods that change it."""

from copy import copy
from itertools import starmap
from typing import Any

from msgspec.structs import astuple, replace

from queue_runtime_broker.core.filters.router import Router
from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.halts import Halts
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
    PARTLY_LOCKED,
    QUEUED_AVAILABILITY,
    READY,
    READY_RANK,
    READY_RECORD,
    SESSION_TIMER,
    TIMER,
    UNLOCKED,
    Entry,
    Outcome,
    Reason,
    Session,
    Totals,
    deadline_of,
)
from queue_runtime_broker.core.state.table import Journal, Map, Table
from queue_runtime_broker.core.state.tenants import Tenants
from queue_runtime_broker.core.subscriptions import Subscription

_NEVER = 2**64

_pack_number = NUMBER.pack
_pack_ready = READY_RECORD.pack
_pack_timer = MESSAGE_DEADLINE.pack
_pack_entry = ENTRY.pack
_unpack_entry = ENTRY.unpack

Savepoint = tuple[int, Settings, Totals]


class QueueState:
    def __init__(self) -> None:
        self.settings = Settings()
        self.totals = Totals(statuses=[0] * (DEFERRED + 1))
        self._journal: Journal = []
        journal = self._journal

        self.messages = Table(ENTRY.size, 8, journal)
        self.dead = Table(ENTRY.size, 8, journal)
        self.ready_index = Table(READY_RECORD.size, READY_RECORD.size, journal)
        """The ready messages of every subqueue, and each session's locked and delayed ones."""
        self.timers = Table(TIMER.size, TIMER.size, journal)

        self.sessions: Map[bytes, Session] = Map(journal)
        self.session_index = Table(12, 12, journal)
        """Sessions with a holder, state, or messages other than dead letters."""
        self.session_messages = Table(20, 20, journal)
        """The messages of each session, in any status."""
        self.session_queue = Table(21, 21, journal)
        """The sessions that have a message to deliver and no holder, in the order of service."""
        self.halts = Halts(journal)

        self.duplicate_keys = Table(DUPLICATE_RECORD.size, 16, journal)
        self.duplicate_expiry = Table(24, 24, journal)
        self.outcomes: Map[bytes, Outcome] = Map(journal)
        self.outcome_expiry = Table(24, 24, journal)
        self.reasons: Map[int, Reason] = Map(journal)
        self.tenants = Tenants(journal)

        self.subscriptions: Map[str, Subscription] = Map(journal)
        """A topic's, by `subscription_id`."""
        self.rules: Map[str, tuple[Rule, ...]] = Map(journal)
        self._router: tuple[int, Router] | None = None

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
            "tenant_ranks": self.tenants.ranks,
            "tenants_by_rank": self.tenants.by_rank,
            "tenants_scheduled": self.tenants.scheduled,
            "halting_dead_letters": self.halts.dead_letters,
            "halted_sessions": self.halts.sessions,
        }

    def maps(self) -> dict[str, Map[Any, Any]]:
        """By the names under which snapshots store them, which must never change."""
        return {
            "sessions": self.sessions,
            "answers": self.outcomes,
            "reasons": self.reasons,
            "subscriptions": self.subscriptions,
            "rules": self.rules,
            "tenant_marks": self.tenants.marks,
        }

    def router(self) -> Router:
        """A topic's compiled rules. It is the same object until a subscription or rule changes."""
        version = self.subscriptions.version + self.rules.version
        if self._router is None or self._router[0] != version:
            by_id = sorted(self.rules.values.items())
            self._router = version, Router((key, rule) for key, own in by_id for rule in own)
        return self._router[1]

    def item_count(self) -> int:
        return (
            self.messages.count
            + self.dead.count
            + self.duplicate_keys.count
            + len(self.sessions.values)
        )

    def savepoint(self) -> Savepoint:
        """Mark a point that `rollback_to` can return to, until the next `commit`."""
        saved = len(self._journal), self.settings, self.totals
        self.totals = copy(self.totals)
        self.totals.statuses = self.totals.statuses.copy()
        return saved

    def commit(self) -> None:
        self._journal.clear()

    def rollback_to(self, savepoint: Savepoint) -> None:
        length, self.settings, self.totals = savepoint
        for undo, subject, previous in reversed(self._journal[length:]):
            undo(subject, previous)
        del self._journal[length:]

    def find(self, sequence: int) -> Entry | None:
        """Return a copy of the message's entry, which the caller may change."""
        key = _pack_number(sequence)
        record = self.messages.get(key) or self.dead.get(key)
        return None if record is None else Entry(*_unpack_entry(record))

    def entries(self, sequences: list[int], *, remove: bool = False) -> list[Entry]:
        """Return copies of the entries that exist, in the order of these distinct numbers."""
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
        return None if timer is None else deadline_of(timer)

    def is_overdue(self, now: int) -> bool:
        """Whether some deadline has lapsed and is not applied yet."""
        deadline = self.next_deadline()
        return deadline is not None and deadline <= now

    def first_rank(self, subqueue: bytes, status: int) -> int:
        """The rank of the subqueue's first message with that status, or more than any rank."""
        record = self.ready_index.first(subqueue + bytes((status,)))
        return _NEVER if record is None else int.from_bytes(record[READY_RANK])

    def barrier(self, subqueue: bytes) -> int:
        """The rank from which a delayed message or a halt holds a session's messages back."""
        delayed, halt = self.first_rank(subqueue, DELAYED), self.halts.first(subqueue)
        return delayed if halt is None else min(delayed, halt[0])

    def remove_entries(self, sequences: list[int]) -> list[Entry]:
        """Take messages out of the tables. Unless they are gone, insert them again once changed."""
        entries = self.entries(sequences, remove=True)
        if len(entries) != len(sequences):
            raise LookupError(f"not all of the messages {sequences} are in the queue")
        ready, timers = self._index(entries, -1)
        if ready:
            self.ready_index.select(ready, remove=True)
        if timers:
            self.timers.select(timers, remove=True)
        return entries

    def insert_entries(self, entries: list[Entry]) -> None:
        live: list[bytes] = []
        dead: list[bytes] = []
        for entry in entries:
            (dead if entry.dead else live).append(_pack_entry(*astuple(entry)))
        ready, timers = self._index(entries, 1)
        if live:
            self.messages.add(live)
        if dead:
            self.dead.add(dead)
        if ready:
            self.ready_index.add(ready)
        if timers:
            self.timers.add(timers)

    def _index(self, entries: list[Entry], change: int) -> tuple[list[bytes], list[bytes]]:
        """Count the entries by status, and return their ready and timer records."""
        statuses, ready, timers = self.totals.statuses, [], []
        for entry in entries:
            status, deadline = entry.status, entry.due
            if entry.dead:
                if status == READY:
                    ready.append(_pack_ready(DEAD_SUBQUEUE, READY, entry.rank, entry.sequence))
            else:
                statuses[status] += change
                if status == READY or (status <= DELAYED and entry.session != MAIN_SUBQUEUE):
                    ready.append(_pack_ready(entry.session, status, entry.rank, entry.sequence))
                # A topic's message expires in its subscriptions, which may dead-letter it.
                if entry.ttl and status != LOCKED and not self.settings.is_topic:
                    deadline = min(deadline or _NEVER, entry.enqueued_at + entry.ttl)
            if deadline:
                timers.append(_pack_timer(deadline, MESSAGE_TIMER, entry.sequence))
        return ready, timers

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
        if change < 0 and self.tenants.scheduled.count:
            for entry in entries:
                self.tenants.unschedule(entry)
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
        if self.settings.halt_sessions:
            self.halts.update(entry, change)

    def put_session(self, subqueue: bytes, session: Session | None) -> None:
        before = self.sessions.get(subqueue) or _NO_SESSION
        after = session or _NO_SESSION
        self.sessions.put(subqueue, session)
        if before.locked_until != after.locked_until:
            if before.locked_until:
                self.timers.put(TIMER.pack(before.locked_until, SESSION_TIMER, subqueue), None)
            if after.locked_until:
                self.timers.add([TIMER.pack(after.locked_until, SESSION_TIMER, subqueue)])
        if before.queue_record != after.queue_record:
            if before.queue_record:
                self.session_queue.put(before.queue_record, None)
            if after.queue_record:
                self.session_queue.add([after.queue_record])

    def reindex_session(self, subqueue: bytes) -> None:
        """After a change, add the session to `session_queue`, remove it from there, or delete it
        if it is empty. A session whose availability changes goes to the back."""
        session = self.sessions.get(subqueue)
        if session is None:
            return
        availability = b"" if session.lock else self._availability(subqueue)
        in_use = session.lock or availability or session.state_number
        exists = bool(in_use or self.session_messages.first(subqueue))
        if exists != (self.session_index.get(subqueue) is not None):
            self.session_index.put(subqueue, subqueue if exists else None)
        if not exists and not session.dead_letters:
            self.put_session(subqueue, None)
        elif availability != session.queue_record[QUEUED_AVAILABILITY]:
            rank = _pack_number(self.totals.next_session_rank)
            record = availability and availability + rank + subqueue
            self.totals.next_session_rank += 1
            self.put_session(subqueue, replace(session, queue_record=record))

    def _availability(self, subqueue: bytes) -> bytes:
        """Empty if the session's next message cannot be delivered now."""
        ready = self.first_rank(subqueue, READY)
        if ready == _NEVER or self.barrier(subqueue) <= ready:
            return b""
        locked = self.first_rank(subqueue, LOCKED)
        if locked == _NEVER:
            return UNLOCKED
        return PARTLY_LOCKED if ready < locked else b""


_NO_SESSION = Session("")
