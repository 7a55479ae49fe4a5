"""The long polls that are parked on one queue."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from queue_runtime_broker.core.commands import AcceptSession, Command, Receive
from queue_runtime_broker.core.tokens import session_hash
from queue_runtime_broker.engine.commit.call import Call

# Dead letters come last, because serving the other two can make some.
_SHARED_LANES = ("messages", "sessions", "dead")


def _lane_of(command: Command[Any]) -> bytes | str:
    """A session's key, or the name of a lane in which whatever serves one call would serve any."""
    if isinstance(command, Receive):
        if command.session is not None:
            return session_hash(command.session.session_id)
        return "dead" if command.dead else "messages"
    if isinstance(command, AcceptSession) and command.session_id is not None:
        return session_hash(command.session_id)
    return "sessions"


class Waiters:
    """Parked calls by lane, oldest first, and which lanes are worth another try."""

    __slots__ = ("_touched_sessions", "lanes", "woken")

    def __init__(self) -> None:
        self.lanes: dict[bytes | str, OrderedDict[Call, None]] = {}
        self.woken = False
        """Whether the state has changed since the parked calls were last tried."""
        self._touched_sessions: set[bytes] = set()

    def __bool__(self) -> bool:
        return bool(self.lanes)

    def __iter__(self) -> Iterator[Call]:
        return iter([call for lane in self.lanes.values() for call in lane])

    def park(self, call: Call, *, first: bool = False) -> None:
        call.lane = _lane_of(call.command)
        lane = self.lanes.setdefault(call.lane, OrderedDict())
        lane[call] = None
        if first:
            lane.move_to_end(call, last=False)

    def unpark(self, call: Call) -> None:
        if call.lane is None:
            return
        lane = self.lanes[call.lane]
        del lane[call]
        if not lane:
            del self.lanes[call.lane]
            self._touched_sessions.discard(call.lane)
            self.woken = self.woken and bool(self.lanes)
        call.lane = None

    def wake(self, touched_sessions: Iterable[bytes]) -> None:
        """Note a change of state. Only sessions that have a waiter are remembered."""
        if self.lanes:
            self.woken = True
            self._touched_sessions.update(filter(self.lanes.__contains__, touched_sessions))

    def wake_all(self) -> None:
        self.wake([lane for lane in self.lanes if isinstance(lane, bytes)])

    def to_retry(self) -> Iterator[Call]:
        """Yield the calls that are worth another try. The consumer unparks those that it serves.

        If the consumer stops early, the remaining calls stay woken.
        """
        # A call that names a session goes before the calls that any session would serve.
        for session in sorted(self._touched_sessions):
            yield from list(self.lanes.get(session, ()))
            self._touched_sessions.discard(session)
        for name in _SHARED_LANES:
            while lane := self.lanes.get(name):
                yield (oldest := next(iter(lane)))
                if oldest.lane is not None:
                    break
        self.woken = bool(self._touched_sessions)
