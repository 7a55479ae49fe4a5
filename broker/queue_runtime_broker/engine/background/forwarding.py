"""Moves messages, or dead letters, on to the queue that the settings name."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from queue_runtime.errors import PermanentError, QueueError, QueueFull
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.commands import NewMessage
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.records import DEAD_SUBQUEUE, READY
from queue_runtime_broker.engine.background.attempts import attempt, every, retry_until_done
from queue_runtime_broker.engine.catalog import Catalog, info_of
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.content import Delivery, Origin, encode_amendment, encode_content
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.runtime import Runtime

logger = logging.getLogger("queue_runtime.broker")

T = TypeVar("T")

_BATCH = 100
_MAX_HOPS = 4
_MAX_DEAD_LETTER_HOPS = 16
_RETRY_SECONDS = 2
_LONGEST_WAIT_SECONDS = 1


class Forwarder:
    def __init__(
        self,
        runtime: Runtime,
        scheduler: Scheduler,
        catalog: Catalog,
        queue: Callable[[str], QueueHandle],
    ) -> None:
        self._runtime = runtime
        self._scheduler = scheduler
        self._catalog = catalog
        self._queue = queue
        self._running: dict[str, asyncio.Task[None]] = {}
        self._paused: set[str] = set()
        self.watched: set[str] = set()
        """A server keeps forwarding queues loaded, as another process may leave a backlog."""

    def start(self) -> None:
        if (runtime := self._runtime).options.server:
            runtime.spawn(retry_until_done(self._load_all))
            runtime.spawn(every(runtime.options.poll_seconds, self._reload_watched))

    async def _load_all(self) -> None:
        for queue in map(info_of, await self._runtime.store.list_queues()):
            if queue.settings.forwards:
                await retry_until_done(partial(self._scheduler.load, queue.name))

    async def _reload_watched(self) -> None:
        for name in sorted(self.watched):
            stream = self._runtime.streams.get(name)
            if stream is None or not (stream.replica or stream.owned):
                await attempt(partial(self._reload, name))

    async def _reload(self, name: str) -> None:
        try:
            await self._scheduler.load(name)
        except PermanentError:
            self.watched.discard(name)
            raise

    def consider(self, stream: Stream) -> None:
        """Start forwarding, if the stream has something to forward."""
        name = stream.name
        if stream.replica is None or not stream.replica.state.settings.forwards:
            self.watched.discard(name)
            return
        if self._runtime.options.server:
            self.watched.add(name)
        if name in self._running or name in self._paused or self._runtime.closing:
            return
        if self._backlog(name) is not None:
            self._running[name] = self._runtime.spawn(self._forward_all(name))

    def under_way(self, name: str) -> Awaitable[None] | None:
        """A receive that dead-lettered messages awaits this, so that they arrive first."""
        task = self._running.get(name)
        return None if task is None else self._wait_for(task)

    async def _wait_for(self, task: asyncio.Task[None]) -> None:
        await asyncio.wait([task], timeout=_LONGEST_WAIT_SECONDS)

    def _backlog(self, name: str) -> tuple[str, bool] | None:
        """The queue to forward to now, if any, and whether it is dead letters that go there."""
        stream = self._runtime.streams.get(name)
        if stream is None or stream.replica is None:
            return None
        state = stream.replica.state
        settings = state.settings
        ready = state.session_queue.count if settings.sessions else state.totals.statuses[READY]
        if settings.forward_to and ready:
            return settings.forward_to, False
        if (
            settings.forward_dead_letters_to
            and state.dead.count
            and state.ready_index.first(DEAD_SUBQUEUE)
        ):
            return settings.forward_dead_letters_to, True
        return None

    async def _forward_all(self, name: str) -> None:
        try:
            while backlog := self._backlog(name):
                if not await self._forward_some(name, *backlog):
                    self._pause(name)
                    break
        except QueueError as error:
            logger.warning("queue %r keeps what it cannot forward: %s", name, error)
            self._pause(name)
        finally:
            del self._running[name]

    def _pause(self, name: str) -> None:
        def resume() -> None:
            self._paused.discard(name)
            if stream := self._runtime.streams.get(name):
                # A queue with a backlog to forward is not idle, or nothing would bring it back.
                stream.mark_used(self._runtime.loop.time())
                self.consider(stream)

        self._paused.add(name)
        self._runtime.loop.call_later(_RETRY_SECONDS, resume)

    async def _forward_some(self, name: str, target: str, dead: bool) -> bool:
        """False if nothing at the front can go anywhere."""
        source, settings = self._queue(name), await self._queue(target).settings()
        room = min(_BATCH, settings.max_messages)
        front = await source.peek(cmd.PeekNext(room, dead))
        moves = []
        for delivery in front:
            if dead:
                if _hops(delivery) < _MAX_DEAD_LETTER_HOPS:
                    moves.append((delivery.entry, _onward(name, delivery, settings)))
            elif refusal := _refusal(delivery, settings):
                await source.run(cmd.MoveOut([delivery.entry], note=encode_amendment(*refusal)))
            else:
                moves.append((delivery.entry, _onward(name, delivery, settings)))
        if moves:
            await move_what_fits(
                moves, partial(self._catalog.transfer, name, target, actor="", change=None)
            )
        return bool(moves) or not (front and dead)


async def move_what_fits(moves: list[T], move: Callable[[list[T]], Awaitable[object]]) -> None:
    """Move the first messages, or as many of them as the target has room for, but at least one."""
    while len(moves) > 1:
        try:
            await move(moves)
            return
        except QueueFull:
            moves = moves[: len(moves) // 2]
    await move(moves)


def _hops(delivery: Delivery) -> int:
    return delivery.content.origin.hops if delivery.content.origin else 0


def _largest_message(target: Settings) -> int:
    return min(target.max_message_bytes, target.max_bytes or target.max_message_bytes)


def _refusal(delivery: Delivery, target: Settings) -> tuple[str, str] | None:
    if _hops(delivery) >= _MAX_HOPS:
        return "MaxTransferHopCountExceeded", f"Already forwarded {_MAX_HOPS} times."
    if target.sessions and delivery.content.session_id is None:
        return "SessionIdMissing", "The queue it is forwarded to needs a session id."
    if delivery.entry.size > _largest_message(target):
        return "MessageTooLarge", "Too large for the queue it is forwarded to."
    return None


def _onward(source: str, delivery: Delivery, target: Settings) -> NewMessage:
    entry, content = delivery.entry, delivery.content
    reason = delivery.dead_letter_reason, delivery.dead_letter_description
    origin = Origin(source, entry.sequence, _hops(delivery) + 1, *reason)
    content = replace(content, origin=origin, scheduled_for=0)
    if not entry.dead:
        return encode_content(content, size=entry.size)
    # A dead letter has nowhere else to go, so none of the target's rules may drop or refuse it.
    content.ttl_ms = None
    if target.sessions and content.session_id is None:
        content.session_id = ""
    size = min(entry.size, _largest_message(target))
    new_message = encode_content(content, size=size, detect_duplicates=False)
    new_message.deliveries = entry.deliveries if target.max_delivery_count is None else 0
    return new_message
