"""The long polls that are parked on one queue.

A *waiter* is a call that found nothing and may wait. Waking it only marks it to be decided again
in the stream's next round; its caller hears nothing until a round with an answer is committed.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from queue_runtime_broker.core.commands import AcceptSession, Command, Receive
from queue_runtime_broker.core.tokens import session_hash
from queue_runtime_broker.engine.commit.call import Call

# Dead letters come last, because serving the other two can make some.
_SHARED_LISTS = ("messages", "sessions", "dead")


def _wait_list_of(command: Command[Any]) -> bytes | str:
    """A session's hash, or the name of a list in which whatever serves one call would serve any."""
    if isinstance(command, Receive):
        if command.session is not None:
            return session_hash(command.session.session_id)
        return "dead" if command.dead else "messages"
    if isinstance(command, AcceptSession) and command.session_id is not None:
        return session_hash(command.session_id)
    return "sessions"


class Waiters:
    """Parked calls in wait lists, oldest first, and which lists are worth another try."""

    __slots__ = ("_touched_sessions", "lists", "woken")

    def __init__(self) -> None:
        self.lists: dict[bytes | str, OrderedDict[Call, None]] = {}
        self.woken = False
        """Whether the state has changed since the parked calls were last tried."""
        self._touched_sessions: set[bytes] = set()

    def __bool__(self) -> bool:
        return bool(self.lists)

    def __iter__(self) -> Iterator[Call]:
        return iter([call for wait_list in self.lists.values() for call in wait_list])

    def park(self, call: Call, *, first: bool = False) -> None:
        call.wait_list = _wait_list_of(call.command)
        wait_list = self.lists.setdefault(call.wait_list, OrderedDict())
        wait_list[call] = None
        if first:
            wait_list.move_to_end(call, last=False)

    def unpark(self, call: Call) -> None:
        if call.wait_list is None:
            return
        wait_list = self.lists[call.wait_list]
        del wait_list[call]
        if not wait_list:
            del self.lists[call.wait_list]
            self._touched_sessions.discard(call.wait_list)
            self.woken = self.woken and bool(self.lists)
        call.wait_list = None

    def wake(self, touched_sessions: Iterable[bytes]) -> None:
        """Note a change of state. Only sessions that have a waiter are remembered."""
        if self.lists:
            self.woken = True
            self._touched_sessions.update(filter(self.lists.__contains__, touched_sessions))

    def wake_all(self) -> None:
        self.wake([wait_list for wait_list in self.lists if isinstance(wait_list, bytes)])

    def to_retry(self) -> Iterator[Call]:
        """Yield the calls that are worth another try. The consumer unparks those that it serves.

        If the consumer stops early, the remaining calls stay woken.
        """
        # A call that names a session goes before the calls that any session would serve.
        for session in sorted(self._touched_sessions):
            yield from list(self.lists.get(session, ()))
            self._touched_sessions.discard(session)
        for name in _SHARED_LISTS:
            while wait_list := self.lists.get(name):
                yield (oldest := next(iter(wait_list)))
                if oldest.wait_list is not None:
                    break
        self.woken = bool(self._touched_sessions)
