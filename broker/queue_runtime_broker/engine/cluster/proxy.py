"""One queue's calls on a node that passes them on, kept in order while its owner changes or fails.

A proxy is *open* while it starts each call at its target at once. When the target is no longer the
owner, it holds new calls back and *moves*:

1. It waits for the calls at the old target, whose long polls it ends.
2. If the connection was lost instead, those calls are in doubt: each may have run, and a frozen
   owner may run it yet. So it logs a fence in the queue, after which no call of that connection
   can take effect.
3. It starts the calls in doubt again, and then the held ones. A call in doubt has a request, so
   if it did run, it gets its first outcome. One that did not run while a later one did must have
   failed there, and is not repeated, because it would now take effect out of order.
"""

import asyncio
from collections import deque
from typing import Any, Protocol

from queue_runtime.errors import (
    ConnectionFailed,
    InvalidArgument,
    OutcomeUnknown,
    QueueFull,
    TransientError,
)
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions.idempotency import Fence, slot_of
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.cluster.local import Local
from queue_runtime_broker.engine.cluster.operations import RUN
from queue_runtime_broker.engine.cluster.passed_call import PassedCall, Target
from queue_runtime_broker.engine.runtime import Runtime

_FENCE = RUN[Fence]
_ALWAYS_RECORDED = (cmd.Send, cmd.Settle, cmd.Consume, cmd.CancelScheduled, cmd.SetSessionState)
"""One of these has an outcome if and only if it has succeeded."""


class Routes(Protocol):
    local: Local

    def target_of(self, queue: str) -> Target: ...

    def finished(self, call: PassedCall) -> None: ...


class Proxy:
    def __init__(self, runtime: Runtime, routes: Routes, queue: str, target: Target) -> None:
        self._runtime = runtime
        self._routes = routes
        self._queue = queue
        self._target = target
        self._started: dict[PassedCall, None] = {}
        self._held: deque[PassedCall] = deque()
        self._unfenced: dict[bytes, int] = {}
        """Lost connections, each with the time at which the last of its calls lapses."""
        self._moving = False
        self._drained: asyncio.Future[None] | None = None

    @property
    def is_needed(self) -> bool:
        """Otherwise this node owns the queue, and a direct call to it overtakes none."""
        return self._target is not self._routes.local or self._moving or bool(self._unfenced)

    @property
    def has_calls(self) -> bool:
        return self._moving or bool(self._started)

    def is_idle(self) -> bool:
        if self.has_calls:
            return False
        # A connection whose calls have all lapsed needs no fence.
        return max(self._unfenced.values(), default=0) < self._runtime.log_clock.now()

    def submit(self, call: PassedCall) -> None:
        if self._moving or self._unfenced:
            self._held.append(call)
            self._begin_moving()
        else:
            self._start(call, self._target)

    def follow_owner(self) -> None:
        if self._routes.target_of(self._queue) is not self._target:
            self._begin_moving()

    def end_waits(self) -> None:
        for call in [*self._started, *self._held]:
            call.stop_waiting()

    def close(self, error: Exception) -> None:
        self._held.extendleft(reversed(self._started))
        for call in self._started:
            call.in_doubt = call.operation.changes
        self._started.clear()
        self._fail_held(error)

    def _start(self, call: PassedCall, target: Target) -> None:
        self._started[call] = None
        call.target = target
        target.start(call)

    # What became of a call

    def answered(self, call: PassedCall, reply: Any, error: Exception | None) -> None:
        if call in self._started:
            self._take_back(call)
            self._finish(call, reply, error)

    def declined(self, call: PassedCall) -> None:
        if call.operation.command is cmd.Send:
            # Here it could succeed after later sends have.
            self.answered(call, None, InvalidArgument("a field of the message is out of range"))
        else:
            # The value is one that the queue refuses or bounds, so let it do that here.
            self._start(call, self._routes.local)

    def lost(self, calls: list[PassedCall], connection_id: bytes) -> None:
        for call in reversed(calls):
            if call not in self._started:
                continue
            self._take_back(call)
            if call.operation is _FENCE:
                call.future.set_result(None)
                continue
            if call.operation.changes:
                call.in_doubt = True
                lapses = max(call.deadline, self._unfenced.get(connection_id, 0))
                self._unfenced[connection_id] = lapses
            # A long poll comes back empty, and its handle waits again for the time that is left.
            call.wait = 0
            self._held.appendleft(call)
        self._begin_moving()

    def _take_back(self, call: PassedCall) -> None:
        del self._started[call]
        call.target = None
        if not self._started and self._drained is not None and not self._drained.done():
            self._drained.set_result(None)

    def _finish(self, call: PassedCall, reply: Any, error: Exception | None) -> None:
        self._routes.finished(call)
        if call.future.done():
            if reply and call.on_undelivered is not None:
                call.on_undelivered(reply)
        elif error is None:
            call.future.set_result(reply)
        else:
            call.future.set_exception(_in_doubt(error) if call.in_doubt else error)

    def _fail_held(self, error: Exception) -> None:
        while self._held:
            self._finish(self._held.popleft(), None, error)

    # Moving

    def _begin_moving(self) -> None:
        if not self._moving and not self._runtime.closing:
            self._moving = True
            self._runtime.spawn(self._move())

    async def _move(self) -> None:
        try:
            while True:
                if self._routes.target_of(self._queue) is not self._target:
                    await self._finish_at_old_target()
                    self._target = self._routes.target_of(self._queue)
                elif self._unfenced:
                    await self._fence()
                elif self._held:
                    await self._start_held()
                else:
                    return
        except TransientError as error:
            self._fail_held(ConnectionFailed(str(error)))
        finally:
            self._moving = False

    async def _finish_at_old_target(self) -> None:
        for call in list(self._started):
            call.stop_waiting()
        if self._started:
            self._drained = self._runtime.loop.create_future()
            await self._drained
        if self._target is self._routes.local:
            await self._routes.local.finish_calls(self._queue)

    async def _fence(self) -> None:
        connections = list(self._unfenced)
        in_doubt = {
            call: (slot_of(type(call.command), call.actor, request.slot), request.number)
            for call in self._held
            if call.in_doubt and self._is_ordered(call) and (request := call.command.request)
        }
        fence = Fence(connections, list(in_doubt.values()))
        future = self._runtime.loop.create_future()
        self._start(PassedCall(self, _FENCE, self._queue, "", fence, 0, future), self._target)
        try:
            if (has_run := await asyncio.shield(future)) is None:
                return
        except TransientError:
            raise
        except Exception:
            # The queue is gone or cannot load. No call can change it, and each will be told why.
            pass
        else:
            self._end_overtaken(list(zip(in_doubt, has_run, strict=True)))
        for connection in connections:
            del self._unfenced[connection]

    def _is_ordered(self, call: PassedCall) -> bool:
        """Publishes have no order, and neither has a receive that names its messages."""
        command = call.command
        if isinstance(command, cmd.Receive):
            return command.deferred is None
        return isinstance(command, _ALWAYS_RECORDED) and not names.is_topic(self._queue)

    def _end_overtaken(self, calls: list[tuple[PassedCall, bool]]) -> None:
        any_later = later_receive = False
        overtaken = set()
        for call, has_run in reversed(calls):
            is_receive = isinstance(call.command, cmd.Receive)
            if has_run:
                any_later, later_receive = True, later_receive or is_receive
            elif later_receive if is_receive else any_later:
                overtaken.add(call)
        held, self._held = self._held, deque()
        for call in held:
            if call not in overtaken:
                self._held.append(call)
            elif isinstance(call.command, cmd.Receive):
                # An empty receive leaves no outcome either, so this one need not have failed.
                self._finish(call, [], None)
            else:
                # Past its deadline, its outcome may merely have been forgotten.
                call.in_doubt = call.deadline < self._runtime.log_clock.now()
                self._finish(call, None, ConnectionFailed("the queue's owner did not run the call"))

    async def _start_held(self) -> None:
        while self._held:
            call = self._held.popleft()
            # A cancelled receive that is in doubt is repeated, to learn which locks to release.
            if call.future.done() and not (call.in_doubt and call.on_undelivered):
                self._finish(call, None, None)
            else:
                self._start(call, self._target)
        # Calls that run here begin on the next turn, and no direct call may come before them.
        await asyncio.sleep(0)


def _in_doubt(error: Exception) -> Exception:
    """These two errors come from the queue's state, which showed that the call had not run."""
    if isinstance(error, TransientError) and not isinstance(error, (QueueFull, cmd.Superseded)):
        return OutcomeUnknown(f"the queue's owner was lost during the call, and then: {error}")
    return error
