"""The scheduler's state for one queue in one process, as a state machine.

A stream holds a queue's replica and the calls that wait for it. It has at most one owner at a
time, and only the owner changes the replica. The phase says who that is:

    Phase       Owner                       Next phase, by transition
    ----------  --------------------------  -----------------------------------------------
    IDLE        nobody                      QUEUED by `enqueue`, COMMITTING by `join_commit`,
                                            EXCLUSIVE by `make_exclusive` or `claim`
    QUEUED      the next group commit       COMMITTING by `join_commit`
    COMMITTING  one group commit            EXCLUSIVE by `make_exclusive`, or `release`
    EXCLUSIVE   one other task              `release`

`release` leads to EXCLUSIVE if a claim is waiting, and to IDLE otherwise. The replica has
uncommitted changes only while the stream is COMMITTING or EXCLUSIVE.

Anybody may record a need, in any phase: `submit`, `mark_stale`, `mark_due`, `mark_contended`, or
waking the waiters. Whenever a stream is IDLE, the scheduler asks `next_step` and starts it. There
is work if a call is pending, a deadline is due or the waiters are woken. The first row that
applies decides:

    Condition                        Step           Runs in
    -------------------------------  -------------  -------------------
    no replica, and work or waiters  LOAD           a task of its own
    work, and contended or refused   LOCKED_COMMIT  a task of its own
    stale                            CATCH_UP       a task of its own
    work                             GROUP_COMMIT   a committer
"""

import asyncio
from collections import deque
from enum import Enum, auto

from queue_runtime.errors import QueueError
from queue_runtime_broker.engine.commit.call import Call
from queue_runtime_broker.engine.commit.deadline_timer import DeadlineTimer
from queue_runtime_broker.engine.commit.waiters import Waiters
from queue_runtime_broker.engine.persistence.replica import Replica


class Phase(Enum):
    IDLE = auto()
    QUEUED = auto()
    COMMITTING = auto()
    EXCLUSIVE = auto()


class Step(Enum):
    LOAD = auto()
    LOCKED_COMMIT = auto()
    CATCH_UP = auto()
    GROUP_COMMIT = auto()


IDLE, QUEUED, COMMITTING, EXCLUSIVE = Phase
LOAD, LOCKED_COMMIT, CATCH_UP, GROUP_COMMIT = Step


class Stream:
    """Other modules read the public fields, and change them only through the methods."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.phase: Phase = IDLE
        self.replica: Replica | None = None
        self.pending: deque[Call] = deque()
        self.waiters = Waiters()
        self.timer = DeadlineTimer()
        self.used_at = 0.0
        self._claims: deque[asyncio.Future[None]] = deque()
        self._stale = False
        self._due = False
        self._contended_until = 0.0
        self.was_refused = False
        """Its last append was refused, so its next commit takes the lock first."""
        self._stopped: tuple[QueueError, float] | None = None
        self._closed: Exception | None = None

    def __repr__(self) -> str:
        return f"<stream {self.name!r}, {self.phase.name}>"

    # Ownership

    @property
    def owned(self) -> bool:
        return self.phase is not IDLE

    def enqueue(self) -> None:
        assert self.phase is IDLE, self
        self.phase = QUEUED

    def join_commit(self) -> None:
        assert self.phase is QUEUED or self.phase is IDLE, self
        self.phase = COMMITTING

    def make_exclusive(self) -> None:
        assert self.phase is IDLE or self.phase is COMMITTING, self
        self.phase = EXCLUSIVE

    def claim(self) -> asyncio.Future[None]:
        """Ask for ownership. The future is done once it is granted; cancel it to withdraw."""
        granted = asyncio.get_running_loop().create_future()
        if self._closed is not None:
            # An owner that was cancelled at the close never releases the stream.
            granted.set_exception(self._closed)
        elif self.owned:
            self._claims.append(granted)
        else:
            self.make_exclusive()
            granted.set_result(None)
        return granted

    def release(self) -> None:
        assert self.phase is COMMITTING or self.phase is EXCLUSIVE, self
        while self._claims:
            if not (claim := self._claims.popleft()).done():
                claim.set_result(None)
                self.phase = EXCLUSIVE
                return
        self.phase = IDLE

    # Needs. Every `now` and `until` here is the event loop's time.

    def submit(self, call: Call, now: float) -> None:
        self.used_at = now
        self.pending.append(call)

    def mark_used(self, now: float) -> None:
        self.used_at = now

    def mark_stale(self) -> None:
        """Another process has probably committed."""
        self._stale = True

    def mark_due(self) -> None:
        """A lock, TTL or schedule has reached its deadline."""
        self._due = True

    def mark_contended(self, until: float) -> None:
        """Another process writes too, so take the database's lock before deciding."""
        self._contended_until = until

    def is_contended(self, now: float) -> bool:
        return self.was_refused or self._contended_until > now

    def next_step(self, now: float) -> Step | None:
        work = self.pending or self._due or self.waiters.woken
        if self.replica is None:
            return LOAD if work or self.waiters else None
        if work and self.is_contended(now):
            return LOCKED_COMMIT
        if self._stale:
            return CATCH_UP
        return GROUP_COMMIT if work else None

    def begin_reading_log(self) -> None:
        """Call this before the read, so that a notification during the read is not lost."""
        self._stale = False

    def take_due(self) -> bool:
        due, self._due = self._due, False
        return due

    # The replica

    def attach(self, replica: Replica) -> None:
        self.replica, self._stopped = replica, None
        self.waiters.wake_all()

    def drop_replica(self) -> None:
        """Forget a replica that no longer matches the log. The next call loads the queue again."""
        self.replica = None

    def evict(self) -> None:
        """Free the memory of an idle queue. Its next deadline stays, and loads it again."""
        if self.replica is not None and self.replica.state.next_deadline() is None:
            self.timer.cancel()
        self.replica = self._stopped = None

    def is_unused(self) -> bool:
        return not (self.replica or self.owned or self.waiters or self.timer or self._stopped)

    # Failures

    def fail_pending(self, error: Exception) -> None:
        while self.pending:
            self.pending.popleft().fail(error)

    def fail(self, error: Exception) -> None:
        """Fail every call, parked ones included, and forget the replica."""
        self.replica, self._due = None, False
        self.timer.cancel()
        for call in self.waiters:
            self.waiters.unpark(call)
            call.fail(error)
        self.fail_pending(error)

    def stop(self, error: QueueError, until: float) -> None:
        """Remember why the queue cannot load, so that each new call does not try again."""
        self._stopped = error, until

    def why_stopped(self, now: float) -> QueueError | None:
        if self._stopped is not None and self._stopped[1] <= now:
            self._stopped = None
        return self._stopped[0] if self._stopped else None

    def close(self, error: Exception) -> None:
        self._closed = error
        self.fail(error)
        while self._claims:
            if not (claim := self._claims.popleft()).done():
                claim.set_exception(error)
