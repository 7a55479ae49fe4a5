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
class _Doubt:
    unanswered: list[_Attempt] = field(default_factory=list)
    unwanted: list[list[ReceivedMessage]] = field(default_factory=list)
    """What earlier calls locked, until it is known to be released."""


class SessionReceives:
    """A receive that failed or was cancelled may have locked the session's next messages, or may
    do so yet. A new request would get those behind them. So the session's next receives repeat
    that request, until one of them brings messages.

    Only a retry of the same call keeps those. A later call releases them and asks afresh: it may
    want fewer, and its holder may have given back an earlier message since."""

    def __init__(
        self, receive: Receive, settle: Settle, requests: RequestPool | None = None
    ) -> None:
        self._receive = receive
        self._settle = settle
        self._requests = requests or RequestPool()
        self._doubts: dict[str, _Doubt] = {}

    async def receive(
        self, source: Source, max_messages: int, wait: float, call: Request
    ) -> list[ReceivedMessage]:
        assert source.session is not None
        token, now = source.session.token, asyncio.get_running_loop().time
        deadline = now() + wait
        while True:
            repeated = None
            if doubt := self._doubts.get(token):
                await self._release(source, doubt)
                repeated = doubt.unanswered.pop() if doubt.unanswered else None
                wait = max(0, min(wait, deadline - now()))
            attempt = repeated or self._fresh(call)
            try:
                messages = await self._receive(source, max_messages, wait, attempt.request)
            except PermanentError as error:
                if repeated and type(error) is LockLost:
                    continue  # What it locked has been purged, and it can lock nothing more.
                raise
            except BaseException:
                self._doubt(token).unanswered.append(attempt)
                raise
            if repeated and not messages:
                self._doubt(token).unanswered.append(repeated)
                return []
            attempt.slot.free()
            if attempt.call == call:
                return messages
            self._doubt(token).unwanted.append(messages)

    def forget(self, source: Source) -> None:
        """The session is closed, which freed whatever was locked in it."""
        if source.session and (doubt := self._doubts.pop(source.session.token, None)):
            for attempt in doubt.unanswered:
                attempt.slot.free()

    async def _release(self, source: Source, doubt: _Doubt) -> None:
        while doubt.unwanted:
            messages = doubt.unwanted[0]
            # The locks are gone if an unanswered release worked, or the session was lost.
            with suppress(LockLost), self._requests.borrow() as request:
                await self._settle(source, messages, _RELEASE, request)
            doubt.unwanted = [other for other in doubt.unwanted if other is not messages]

    def _fresh(self, call: Request) -> _Attempt:
        slot = self._requests.borrow()
        return _Attempt(slot, slot.next_request(), call)

    def _doubt(self, token: str) -> _Doubt:
        # Sessions whose locks expired are never closed, so the oldest make room.
        if token not in self._doubts and len(self._doubts) >= MAX_SESSIONS_IN_DOUBT:
            del self._doubts[next(iter(self._doubts))]
        return self._doubts.setdefault(token, _Doubt())
