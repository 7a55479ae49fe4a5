"""A queue or topic as front ends use it on a node, whichever node owns it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from queue_runtime.errors import SessionLocked
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.cluster import operations
from queue_runtime_broker.engine.cluster.operations import Operation, Release
from queue_runtime_broker.engine.cluster.proxy import Proxy
from queue_runtime_broker.engine.cluster.router import Router
from queue_runtime_broker.engine.content import Delivery
from queue_runtime_broker.engine.handle import QueueHandle, session_locked

R = TypeVar("R")
C = TypeVar("C")

Stop = asyncio.Future[Any] | None

_CONSUME_LOCK_MS = 60_000
_SHORTEST_WAIT_SECONDS = 0.002
"""A timer may fire this much early."""


class ClusterHandle(QueueHandle):
    """It overrides each method that submits a command. The others are built on those."""

    __slots__ = ("_here", "_router")

    def __init__(self, router: Router, here: QueueHandle) -> None:
        self._router = router
        self._here = here
        self._runtime = here._runtime
        self._actor = here._actor
        self._reply_quota = here._reply_quota
        self.name = here.name

    def _pass(self, proxy: Proxy, operation: Operation, command: cmd.Command[Any]) -> Any:
        return self._router.submit(proxy, operation, self.name, self._actor, command).future

    async def run(self, command: cmd.Command[R]) -> R:
        proxy = self._router.proxy(self.name)
        if proxy is None or (operation := operations.RUN.get(type(command))) is None:
            return await self._here.run(command)
        reply: R = await self._pass(proxy, operation, command)
        return reply

    async def settings(self) -> Settings:
        return self._router.settings(self.name) or (await self.run(cmd.Describe())).settings

    async def stream_id(self) -> int:
        if (proxy := self._router.proxy(self.name)) is None:
            return await self._here.stream_id()
        stream_id: int = await self._pass(proxy, operations.FIND_STREAM, operations.FindStream())
        return stream_id

    async def peek(self, command: cmd.Peek | cmd.PeekNext) -> list[Delivery]:
        if (proxy := self._router.proxy(self.name)) is None:
            return await self._here.peek(command)
        found: list[Delivery] = await self._pass(proxy, operations.PEEK[type(command)], command)
        self._check_reply(sum([delivery.entry.size for delivery in found]))
        return found

    async def session_state(self, session: cmd.SessionLock | str) -> bytes | None:
        if (proxy := self._router.proxy(self.name)) is None:
            return await self._here.session_state(session)
        command = cmd.FindSessionState(session)
        state: bytes | None = await self._pass(proxy, operations.SESSION_STATE, command)
        self._check_reply(len(state or b""))
        return state

    # Calls that may wait

    async def receive(
        self, command: cmd.Receive, wait: float = 0, stop: Stop = None
    ) -> list[Delivery]:
        if wait > 0:
            return await self._waiting(self._receive_once, command, wait, stop)
        return await self._receive_once(command, 0, stop)

    async def accept_session(
        self, command: cmd.AcceptSession, wait: float = 0, stop: Stop = None
    ) -> cmd.HeldSession | None:
        held = await self._waiting(self._accept_once, command, wait, stop)
        if held is None and command.session_id is not None:
            raise session_locked(command.session_id)
        return held

    async def _waiting(
        self, once: Callable[[C, float, Stop], Awaitable[R]], command: C, wait: float, stop: Stop
    ) -> R:
        """A change of owner ends a wait early. It then goes on at the new owner."""
        router = self._router
        until, times_ended = router.loop.time() + wait, router.times_waits_ended
        while not (reply := await once(command, wait, stop)):
            wait = until - router.loop.time()
            stopped = router.times_waits_ended != times_ended or (stop is not None and stop.done())
            if stopped or wait < _SHORTEST_WAIT_SECONDS:
                break
        return reply

    def _receive_once(
        self, command: cmd.Receive, wait: float, stop: Stop
    ) -> Awaitable[list[Delivery]]:
        if (proxy := self._router.proxy(self.name)) is None:
            return self._here.receive(command, wait, stop)
        return self._receive_from_owner(proxy, command, wait, stop)

    async def _receive_from_owner(
        self, proxy: Proxy, command: cmd.Receive, wait: float, stop: Stop
    ) -> list[Delivery]:
        consumes = command.consume
        if consumes and command.session is None:
            # Only a plain receive can be repeated. In a session, the next takes what one has left.
            command = replace(command, consume=False, lock_ms=_CONSUME_LOCK_MS, request=None)
        release = partial(self._release_deliveries, command)
        deliveries: list[Delivery] = await self._take_locks(
            proxy, operations.RECEIVE, command, wait, stop, release
        )
        if deliveries:
            try:
                self._check_reply(sum([delivery.entry.size for delivery in deliveries]))
                if consumes:
                    await self._consume(deliveries)
            except BaseException:
                release(deliveries)
                raise
        return deliveries

    async def _accept_once(
        self, command: cmd.AcceptSession, wait: float, stop: Stop
    ) -> cmd.HeldSession | None:
        if (proxy := self._router.proxy(self.name)) is None:
            try:
                return await self._here.accept_session(command, wait, stop)
            except SessionLocked:
                return None
        release = partial(self._release_held, command)
        held: cmd.HeldSession | None = await self._take_locks(
            proxy, operations.ACCEPT_SESSION, command, wait, stop, release
        )
        return held

    async def _take_locks(
        self,
        proxy: Proxy,
        operation: Operation,
        command: cmd.Command[Any],
        wait: float,
        stop: Stop,
        release: Callable[[Any], None],
    ) -> Any:
        router = self._router
        wait = min(wait, router.longest_wait)
        call = router.submit(proxy, operation, self.name, self._actor, command, wait)
        call.on_undelivered = release
        if stop is not None:
            stop.add_done_callback(call.stop_waiting)
        try:
            return await call.future
        except asyncio.CancelledError:
            call.stop_waiting()
            future = call.future
            if not future.cancelled() and future.exception() is None and future.result():
                release(future.result())
            raise
        finally:
            if stop is not None:
                stop.remove_done_callback(call.stop_waiting)

    def _release_deliveries(self, command: cmd.Receive, deliveries: list[Delivery]) -> None:
        tokens = [delivery.token for delivery in deliveries]
        self._router.release(self.name, self._actor, Release(command.request, tokens))

    def _release_held(self, command: cmd.AcceptSession, held: cmd.HeldSession) -> None:
        self._router.release(self.name, self._actor, Release(command.request, [], held.key))
