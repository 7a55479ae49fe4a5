"""An AMQP connection on a socket: flushing, timers, and backpressure in both directions."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, cast

from queue_runtime.errors import ConnectionFailed
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.engine.task_pool import TaskPool
from queue_runtime_broker.frontends.amqp.connection import Connection, Mechanisms, Phase
from queue_runtime_broker.frontends.amqp.limits import Limits
from queue_runtime_broker.frontends.amqp.link import Event
from queue_runtime_broker.frontends.servicebus.errors import amqp_error, log

MAX_PENDING_CALLS = 2_000
MAX_PENDING_BYTES = 32 * 1024 * 1024
"""Reading pauses while this much of what the peer sent awaits a commit."""
MAX_UNREAD_BYTES = 4 * 1024 * 1024
"""Reading also pauses once this much has been written since the peer stopped reading."""

_LINGER_SECONDS = 5


class AmqpTransport(asyncio.Protocol):
    """Subclasses supply the `on_…` methods."""

    def __init__(self, mechanisms: Mechanisms, limits: Limits) -> None:
        self.loop = asyncio.get_running_loop()
        self.amqp = Connection(
            "queue-runtime", mechanisms, limits, self.loop.time(), self._schedule_advance
        )
        self.writable = True
        self._tasks: set[asyncio.Task[Any]] = set()
        self._request_tasks = TaskPool()
        self.pending_calls = Quota(MAX_PENDING_CALLS)
        self._pending_bytes = Quota(MAX_PENDING_BYTES)
        self._transport: asyncio.Transport | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._advance_scheduled = False
        self._reading = True
        self._unread_bytes = 0

    def on_event(self, event: Event) -> None:
        raise NotImplementedError

    def on_writable_changed(self) -> None:
        raise NotImplementedError

    def on_tick(self) -> float:
        """Returns the most seconds that may pass before the next call."""
        raise NotImplementedError

    def on_finished(self) -> None:
        """The socket is closed, and the last work has ended."""
        raise NotImplementedError

    @property
    def tasks(self) -> set[asyncio.Task[Any]]:
        """After `end_idle_tasks`, these are the work under way."""
        return self._tasks | self._request_tasks.tasks

    def end_idle_tasks(self) -> None:
        self._request_tasks.close()

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """Work starts in the order of these calls and those of `spawn_request`, and so its
        commands are queued in that order."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)

    def spawn_request(self, work: Coroutine[Any, Any, object], size: int = 0) -> None:
        """Spawn work that the peer asked for. It is finished even if the peer leaves."""
        self.pending_calls.add(1)
        self._pending_bytes.add(size)
        self._request_tasks.start(self._run_request(work, size))

    async def _run_request(self, work: Coroutine[Any, Any, object], size: int) -> None:
        try:
            await work
        except Exception as error:
            self.amqp.close(amqp_error(error))
        finally:
            self.pending_calls.give()
            self._pending_bytes.give(size)
            self._after_work()

    def flush(self) -> None:
        output = self.amqp.take_output()
        if output and self._transport is not None and not self._transport.is_closing():
            self._unread_bytes += 0 if self.writable else len(output)
            self._transport.write(output)

    def tick(self) -> None:
        if self.amqp.closed:
            return
        now = self.loop.time()
        if self._over_quota:
            self.amqp.reset_read_timeouts(now)
        delay = min(self.amqp.tick(now) - now, self.on_tick())
        self._set_timer(max(delay, 0.01), self.tick)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.tick()

    def data_received(self, data: bytes) -> None:
        was_open = self.amqp.phase is Phase.OPEN
        self.amqp.feed(data, self.loop.time())
        self._advance()
        if not was_open:
            self.tick()  # The peer's open frame says how often it wants heartbeats.

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        if self._timer is not None:
            self._timer.cancel()
        self.amqp.close(amqp_error(ConnectionFailed("the connection was lost")))
        self._advance()
        self.end_idle_tasks()
        self._after_work()

    def pause_writing(self) -> None:
        self.writable = False
        self.on_writable_changed()

    def resume_writing(self) -> None:
        self.writable, self._unread_bytes = True, 0
        self.on_writable_changed()
        self._schedule_advance()

    @property
    def _over_quota(self) -> bool:
        return self.pending_calls.full or self._pending_bytes.full

    @property
    def _may_read(self) -> bool:
        return not self._over_quota and self._unread_bytes < MAX_UNREAD_BYTES

    def _schedule_advance(self) -> None:
        if not self._advance_scheduled:
            self._advance_scheduled = True
            self.loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._advance_scheduled = True
        while self.amqp.closed or self._may_read:
            try:
                if (event := self.amqp.next_event()) is None:
                    break
                self.on_event(event)
            except Exception as error:
                self.amqp.close(amqp_error(error))
        self._advance_scheduled = False
        self.flush()
        transport = self._transport
        if transport is None or transport.is_closing():
            return
        if self.amqp.closed:
            self._close_socket(transport)
        elif self._reading != self._may_read:
            self._reading = not self._reading
            self.amqp.reset_read_timeouts(self.loop.time())
            (transport.resume_reading if self._reading else transport.pause_reading)()

    def _close_socket(self, transport: asyncio.Transport) -> None:
        if self.amqp.error is not None:
            log.debug("Closed an AMQP connection: %r", str(self.amqp.error))
        transport.close()
        self._set_timer(_LINGER_SECONDS, transport.abort)

    def _set_timer(self, delay: float, callback: Callable[[], None]) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.loop.call_later(delay, callback)

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.amqp.close(amqp_error(error))
        self._after_work()

    def _after_work(self) -> None:
        if not self._reading:
            self._schedule_advance()
        if self._transport is None and not (self._tasks or self.pending_calls.used):
            self.on_finished()
