"""Keeping a session in order when a receive from a broker goes unanswered."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from queue_runtime._middleware.request_ids import RequestPool, Slot
from queue_runtime._model.arguments import Action, Request, Settlement, Source
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime.errors import LockLost, PermanentError

MAX_SESSIONS_IN_DOUBT = 10_000

Receive = Callable[[Source, int, float, Request], Awaitable[list[ReceivedMessage]]]
Settle = Callable[[Source, Sequence[ReceivedMessage], Settlement, Request], Awaitable[None]]

_RELEASE = Settlement(Action.RELEASE)


@dataclass(frozen=True, slots=True)
class _Attempt:
    slot: Slot
    request: Request
    call: Request
    """The caller's own request, by which its retries are known."""


@dataclass(slots=True)
class _Unresolved:
    unanswered: list[_Attempt] = field(default_factory=list)
    unwanted: list[list[ReceivedMessage]] = field(default_factory=list)
    """What earlier calls locked, until it is known to be released."""


class SessionReceives:
    """Receives in a session without skipping messages after an unanswered receive.

    A receive that failed or was cancelled may have locked the session's next messages, or may
    still do so, and a new request would get the messages behind them. So the session's next
    receives repeat the unanswered request until it returns messages.

    A retry of the same call keeps those messages. A later call releases them and makes a new
    request, because it may want fewer, or an earlier message may have been abandoned since.
    """

    def __init__(
        self, receive: Receive, settle: Settle, requests: RequestPool | None = None
    ) -> None:
        self._receive = receive
        self._settle = settle
        self._requests = requests or RequestPool()
        self._unresolved: dict[str, _Unresolved] = {}

    async def receive(
        self, source: Source, max_messages: int, wait: float, call: Request
    ) -> list[ReceivedMessage]:
        assert source.session is not None
        token, now = source.session.token, asyncio.get_running_loop().time
        deadline = now() + wait
        while True:
            repeated = None
            if unresolved := self._unresolved.get(token):
                await self._release(source, unresolved)
                repeated = unresolved.unanswered.pop() if unresolved.unanswered else None
                wait = max(0, min(wait, deadline - now()))
            attempt = repeated or self._new_attempt(call)
            try:
                messages = await self._receive(source, max_messages, wait, attempt.request)
            except PermanentError as error:
                if repeated and type(error) is LockLost:
                    continue  # Its messages were purged, and it cannot lock any more.
                raise
            except BaseException:
                self._unresolved_for(token).unanswered.append(attempt)
                raise
            if repeated and not messages:
                self._unresolved_for(token).unanswered.append(repeated)
                return []
            attempt.slot.free()
            if attempt.call == call:
                return messages
            self._unresolved_for(token).unwanted.append(messages)

    def forget(self, source: Source) -> None:
        """The session is closed, which freed whatever was locked in it."""
        if source.session and (unresolved := self._unresolved.pop(source.session.token, None)):
            for attempt in unresolved.unanswered:
                attempt.slot.free()

    async def _release(self, source: Source, unresolved: _Unresolved) -> None:
        while unresolved.unwanted:
            messages = unresolved.unwanted[0]
            # The locks are gone if an unanswered release worked, or the session was lost.
            with suppress(LockLost), self._requests.borrow() as request:
                await self._settle(source, messages, _RELEASE, request)
            unresolved.unwanted = [other for other in unresolved.unwanted if other is not messages]

    def _new_attempt(self, call: Request) -> _Attempt:
        slot = self._requests.borrow()
        return _Attempt(slot, slot.next_request(), call)

    def _unresolved_for(self, token: str) -> _Unresolved:
        # Sessions whose locks expired are never closed, so the oldest entry is dropped.
        if token not in self._unresolved and len(self._unresolved) >= MAX_SESSIONS_IN_DOUBT:
            del self._unresolved[next(iter(self._unresolved))]
        return self._unresolved.setdefault(token, _Unresolved())
