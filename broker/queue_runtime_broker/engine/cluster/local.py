"""Running passed calls on this node, whether another node passed them or this one held them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from typing import Any

from queue_runtime.errors import Throttled
from queue_runtime_broker.core.commands import Command, Describe
from queue_runtime_broker.core.decisions.idempotency import PassedRequest
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.engine.cluster.operations import Invocation, Operation, Runner
from queue_runtime_broker.engine.cluster.passed_call import PassedCall
from queue_runtime_broker.engine.commit.admission import Admission
from queue_runtime_broker.engine.runtime import Runtime

_OVERLOAD_PAUSE_SECONDS = 0.01


class Local:
    """It is also the `Target` that stands for this node."""

    def __init__(self, runtime: Runtime, admission: Admission, runner: Runner) -> None:
        self._runtime = runtime
        self._admission = admission
        self._runner = runner
        self._stops: dict[PassedCall, asyncio.Future[None]] = {}

    def run(
        self,
        operation: Operation,
        queue: str,
        actor: str,
        command: Command[Any],
        connection_id: bytes,
        deadline: int,
        wait: float,
        stop: asyncio.Future[None] | None,
    ) -> Awaitable[Any]:
        if (request := command.request) is not None:
            stream = self._runtime.streams.get(queue)
            if stream is not None and stream.replica is not None:
                deadline += self._runtime.log_clock.lead(stream.replica.stream_id)
            command.request = PassedRequest(request.slot, request.number, connection_id, deadline)
        return operation.run(Invocation(self._runner, queue, actor, command, wait, stop))

    def start(self, call: PassedCall) -> None:
        if call.wait:
            self._stops[call] = self._runtime.loop.create_future()
        self._runtime.spawn(self._run_held(call, call.wait))

    async def _run_held(self, call: PassedCall, wait: float) -> None:
        # `run` changes the command, which may be the caller's own.
        what = call.operation, call.queue, call.actor, copy(call.command)
        try:
            reply = await self.run(*what, b"", call.deadline, wait, self._stops.get(call))
        except Exception as error:
            call.sender.answered(call, None, error)
        else:
            call.sender.answered(call, reply, None)
        finally:
            self._stops.pop(call, None)

    def stop(self, call: PassedCall) -> None:
        if (stop := self._stops.get(call)) is not None and not stop.done():
            stop.set_result(None)

    # The queues in this node's memory

    def settings(self, queue: str) -> Settings | None:
        stream = self._runtime.streams.get(queue)
        return None if stream is None or stream.replica is None else stream.replica.state.settings

    def is_busy(self, queue: str) -> bool:
        """Whether a call that was started here may still take effect, other than a parked one."""
        stream = self._runtime.streams.get(queue)
        return stream is not None and (stream.owned or bool(stream.pending))

    async def finish_calls(self, queue: str) -> None:
        """Wait until the calls that were started here have taken effect, or have failed."""
        while self.is_busy(queue):
            try:
                call = self._admission.submit(queue, Describe(), "")
            except Throttled:
                await asyncio.sleep(_OVERLOAD_PAUSE_SECONDS)
                continue
            try:
                with suppress(Exception):
                    await call.future
                return
            finally:
                self._admission.finish(call)

    def end_waits(self, is_elsewhere: Callable[[str], bool]) -> None:
        for stream in list(self._runtime.streams.values()):
            if (stream.waiters or stream.pending) and is_elsewhere(stream.name):
                for call in [*stream.pending, *stream.waiters]:
                    self._admission.stop_waiting(stream.name, call)
