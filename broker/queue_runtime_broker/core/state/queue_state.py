"""One queue's state and its indexes. Only `evolve` calls the methods that change it.

Decisions read messages one by one, as `Entry`s. Only this package and `evolve` know of runs.
"""

from collections.abc import Iterator
from itertools import repeat, takewhile
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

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
    MEMBER,
    MESSAGE_DEADLINE,
    MESSAGE_TIMER,
    NUMBER,
    PARTLY_LOCKED,
    QUEUED_AVAILABILITY,
    READY,
    READY_POSITION,
    READY_RANK,
    READY_RECORD,
    READY_SEQUENCE,
    SESSION_TIMER,
    TIMER,
    TIMER_SEQUENCE,
    UNLOCKED,
    Entry,
    Outcome,
    Reason,
    Session,
    Totals,
    deadline_of,
)
from queue_runtime_broker.core.state.run_table import RunTable, record_of
from queue_runtime_broker.core.state.runs import Run, joined, length_of, merged, size_of
from queue_runtime_broker.core.state.table import Journal, Map, Table
from queue_runtime_broker.core.state.tenants import Tenants
from queue_runtime_broker.core.subscriptions import Subscription

_NEVER = 2**64

_pack_number = NUMBER.pack
_pack_member = MEMBER.pack
_pack_ready = READY_RECORD.pack
_pack_timer = MESSAGE_DEADLINE.pack
_unpack_entry = ENTRY.unpack
_rank = attrgetter("rank")
_is_dead = attrgetter("dead")

Savepoint = tuple[int, Settings, Totals]


class QueueState:
    def __init__(self) -> None:
        self.settings = Settings()
        self.totals = Totals(statuses=[0] * (DEFERRED + 1))
        self._journal: Journal = []
        journal = self._journal

        self.messages = RunTable(journal)
        self.dead = Table(ENTRY.size, 8, journal)
        self.ready_index = Table(READY_RECORD.size, READY_RECORD.size, journal)
        """The ready runs of every subqueue, and each session's locked and delayed ones."""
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
            "messages": self.messages.heads,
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
            "followers": self.messages.followers,
        }

    def router(self) -> Router:
        """A topic's compiled rules. It is the same object until a subscription or rule changes."""
        version = self.subscriptions.version + self.rules.version
        if self._router is None or self._router[0] != version:
            by_id = sorted(self.rules.values.items())
            self._router = version, Router((key, rule) for key, own in by_id for rule in own)
        return self._router[1]

    def message_count(self) -> int:
        """Dead letters included."""
        return sum(self.totals.statuses) + self.dead.count

    def item_count(self) -> int:
        return self.message_count() + self.duplicate_keys.count + len(self.sessions.values)

    def savepoint(self) -> Savepoint:
        """Mark a point that `rollback_to` can return to, until the next `commit`."""
        totals = self.totals
        self.totals = replace(totals, statuses=totals.statuses.copy())
        return len(self._journal), self.settings, totals

    def commit(self) -> None:
        self._journal.clear()

    def rollback_to(self, savepoint: Savepoint) -> None:
        length, self.settings, self.totals = savepoint
        for undo, subject, previous in reversed(self._journal[length:]):
            undo(subject, previous)
        del self._journal[length:]

    def find(self, sequence: int) -> Entry | None:
        """Return a copy of the message's entry, which the caller may change."""
        if (entry := self.messages.find(sequence)) is not None:
            return entry
        record = self.dead.get(_pack_number(sequence))
        return None if record is None else Entry(*_unpack_entry(record))

    def entries(self, sequences: list[int]) -> list[Entry]:
        """Return copies of the entries that exist, in the order of these distinct numbers."""
        if len(sequences) <= 1:
            entry = self.find(sequences[0]) if sequences else None
            return [] if entry is None else [entry]
        entries = self.messages.entries(sequences)
        if len(entries) < len(sequences):
            records = self.dead.select(list(map(_pack_number, sequences)))
            entries += [Entry(*_unpack_entry(record)) for record in records]
        elif sequences == sorted(sequences):
            return entries
        found = {entry.sequence: entry for entry in entries}
        return [found[sequence] for sequence in sequences if sequence in found]

    def scan(self, start: int = 0, *, dead: bool = False) -> Iterator[Entry]:
        """The messages, or the dead letters, from this sequence number on."""
        if not dead:
            return self.messages.scan(start)
        records = self.dead.scan(start=_pack_number(start))
        return (Entry(*_unpack_entry(record)) for record in records)

    def in_order(
        self, subqueue: bytes, status: int, step: int = 16, before: int = _NEVER
    ) -> Iterator[Entry]:
        """A subqueue's messages in order, up to the rank `before`, looked up `step` at a time."""
        entries = self._runs_in_order(subqueue, status, step)
        if self.messages.followers.values:
            entries = merged(entries, _rank)
        return entries if before == _NEVER else takewhile(lambda e: e.rank < before, entries)

    def _runs_in_order(self, subqueue: bytes, status: int, step: int) -> Iterator[Entry]:
        prefix, start = subqueue + bytes((status,)), b""
        while records := self.ready_index.following(prefix, start, step):
            for record in records:
                yield self._run_at(record[READY_SEQUENCE])
            start = records[-1][READY_POSITION] + b"\0"

    def by_deadline(self, timers: list[bytes]) -> Iterator[Entry]:
        """The messages that these message timers stand for, with the earliest deadlines first."""
        runs = (self._run_at(timer[TIMER_SEQUENCE]) for timer in timers)
        return merged(runs, self.deadline)

    def _run_at(self, key: bytes) -> Entry:
        if self.dead.count and (record := self.dead.get(key)):
            return Entry(*_unpack_entry(record))
        return self.messages.starting_at(key)

    def deadline(self, entry: Entry) -> int:
        """When time next changes the message, or zero."""
        # A topic's message expires in its subscriptions, which may dead-letter it.
        if not entry.ttl or entry.dead or entry.status == LOCKED or self.settings.is_topic:
            return entry.due
        return min(entry.due or _NEVER, entry.enqueued_at + entry.ttl)

    def next_deadline(self) -> int | None:
        timer = self.timers.first() if self.timers.count else None
        return None if timer is None else deadline_of(timer)

    def is_overdue(self, now: int) -> bool:
        """Whether some deadline has lapsed and is not applied yet."""
        return self.timers.count > 0 and self.timers.has_before(_pack_number(now + 1))

    def first_rank(self, subqueue: bytes, status: int) -> int:
        """The rank of the subqueue's first message with that status, or more than any rank."""
        record = self.ready_index.first(subqueue + bytes((status,)))
        return _NEVER if record is None else int.from_bytes(record[READY_RANK])

    def barrier(self, subqueue: bytes) -> int:
        """The rank from which a delayed message or a halt holds a session's messages back."""
        delayed = self.first_rank(subqueue, DELAYED) if self.totals.statuses[DELAYED] else _NEVER
        halt = self.halts.first(subqueue)
        return delayed if halt is None else min(delayed, halt[0])

    def remove_runs(self, sequences: list[int]) -> list[Run]:
        """Take messages out of the tables. Unless they are gone, insert them again once changed.

        The runs hold just these messages, in this order.
        """
        stored, runs, others = self.messages.remove(sequences)
        missing = len(sequences) - self._index(stored, -1)
        if others:
            self.messages.add(others)
            missing += self._index(others, 1)
        if missing:
            records = self.dead.select(list(map(_pack_number, sequences)), remove=True)
            if len(records) != missing:
                raise LookupError(f"not all of the messages {sequences} are in the queue")
            dead = [Run(*_unpack_entry(record)) for record in records]
            self._index(dead, -1)
            runs += dead
        if len(runs) > 1 and (missing or sequences != sorted(sequences)):
            places = {sequence: place for place, sequence in enumerate(sequences)}
            runs.sort(key=lambda run: places[run.sequence])
        return runs

    def insert_runs(self, runs: list[Run]) -> None:
        if len(runs) > 1 and self.totals.uses_runs:
            runs = joined(runs)
        self._index(runs, 1)
        if any(map(_is_dead, runs)):
            self.dead.add([record_of(run) for run in runs if run.dead])
            runs = [run for run in runs if not run.dead]
        if runs:
            self.messages.add(runs)

    def append_runs(self, runs: list[Run]) -> None:
        """Insert new messages. They continue the run of the latest ones if they can."""
        statuses = self.totals.statuses
        if self.totals.uses_runs and statuses[READY] and self.messages.append(runs[0]):
            statuses[READY] += length_of(runs[0])
            runs = runs[1:]
        if runs:
            self.insert_runs(runs)

    def _index(self, runs: list[Run], change: int) -> int:
        """Add the runs to the counts and indexes (1), or remove them (-1). Count their messages."""
        statuses, ready, timers, total = self.totals.statuses, [], [], 0
        for run in runs:
            status, length = run.status, length_of(run) if run.followers else 1
            total += length
            if run.dead:
                if status == READY:
                    ready.append(_pack_ready(DEAD_SUBQUEUE, READY, run.rank, run.sequence))
            else:
                statuses[status] += change * length
                if status == READY or (status <= DELAYED and run.session != MAIN_SUBQUEUE):
                    ready.append(_pack_ready(run.session, status, run.rank, run.sequence))
            if deadline := self.deadline(run) if run.ttl else run.due:
                timers.append(_pack_timer(deadline, MESSAGE_TIMER, run.sequence))
        if ready:
            self.ready_index.change(ready, change)
        if timers:
            self.timers.change(timers, change)
        return total

    def update_totals(self, runs: list[Run], change: int) -> None:
        """Note that messages arrive (1) or leave (-1), as live messages or as dead letters."""
        size = 0
        members: list[bytes] = []
        for run in runs:
            size += size_of(run) if run.followers else run.size
            if run.dead:
                self._count_dead_letter(run, change)
            elif run.session != MAIN_SUBQUEUE:
                sequences = range(run.sequence, run.sequence + length_of(run))
                members += map(_pack_member, repeat(run.session), sequences)
        self.totals.size += change * size
        if change < 0 and self.tenants.scheduled.count:
            for run in runs:
                self.tenants.unschedule(run)
        if members:
            self.session_messages.change(members, change)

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
