"""Runs the background tasks that move messages from one queue to another.

A *route* says which queues have something to move, and moves one batch at a time. Auto-forwarding
is a route, and a front end may add its own, as SQS does for message move tasks.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

from queue_runtime.errors import (
    InvalidArgument,
    MessageTooLarge,
    PermanentError,
    QueueError,
    QueueFull,
)
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.state.records import Entry
from queue_runtime_broker.engine.background.attempts import attempt, every, retry_until_done
from queue_runtime_broker.engine.catalog import Change, checked_settings, info_of
from queue_runtime_broker.engine.commit.scheduler import Scheduler
from queue_runtime_broker.engine.commit.stream import Stream
from queue_runtime_broker.engine.names import described
from queue_runtime_broker.engine.runtime import Runtime
from queue_runtime_broker.engine.topics.publisher import Publisher
from queue_runtime_broker.engine.turns import in_turns

logger = logging.getLogger("queue_runtime.broker")

T = TypeVar("T")

BATCH = 100
_RETRY_SECONDS = 2
_SEARCH_SECONDS = 60
_LONGEST_WAIT_SECONDS = 1

Moves = Sequence[tuple[Entry, cmd.NewMessage]]
"""Entries from a `PeekNext` of the source, each with the message to send in its place."""


class Route(Protocol):
    def applies_to(self, settings: Settings) -> bool: ...

    def has_work(self, state: QueueState) -> bool: ...

    async def move_batch(self, source: str) -> bool:
        """Return False, or raise a `QueueError`, to be called again after a pause."""


class Forwarder:
    def __init__(self, runtime: Runtime, scheduler: Scheduler, publisher: Publisher) -> None:
        self._runtime = runtime
        self._scheduler = scheduler
        self._publisher = publisher
        self._routes: list[Route] = []
        self._running: dict[tuple[str, Route], asyncio.Task[None]] = {}
        self._paused: set[tuple[str, Route]] = set()
        self._search_wanted = asyncio.Event()
        self.watched: set[str] = set()
        """A server keeps forwarding queues loaded, as another process may leave a backlog."""

    def add_route(self, route: Route) -> None:
        self._routes.append(route)
        self._search_wanted.set()

    def start(self) -> None:
        if (runtime := self._runtime).options.server:
            runtime.spawn(self._search_forever())
            runtime.spawn(every(runtime.options.poll_seconds, self._reload_watched))

    def owners_changed(self) -> None:
        self.watched -= {name for name in self.watched if not self._runtime.owns(name)}
        self._search_wanted.set()

    # Finding work

    async def _search_forever(self) -> None:
        while True:
            self._search_wanted.clear()
            await retry_until_done(self._load_all)
            with suppress(TimeoutError):
                async with asyncio.timeout(_SEARCH_SECONDS):
                    await self._search_wanted.wait()

    async def _load_all(self) -> None:
        async for row in in_turns(await self._runtime.store.list_queues()):
            if not self._runtime.owns(row.name):
                continue
            queue = info_of(row)
            if any(route.applies_to(queue.settings) for route in self._routes):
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
        """Start a task for each route that has something to move from the stream."""
        if stream.replica is None or not self._runtime.owns(stream.name):
            return
        name, settings = stream.name, stream.replica.state.settings
        self.watched.discard(name)
        for route in self._routes:
            if not route.applies_to(settings):
                continue
            if self._runtime.options.server:
                self.watched.add(name)
            busy = (name, route) in self._running or (name, route) in self._paused
            if not busy and self._has_work(name, route):
                self._running[name, route] = self._runtime.spawn(self._run(name, route))

    def _has_work(self, name: str, route: Route) -> bool:
        stream = self._runtime.streams.get(name)
        if self._runtime.closing or stream is None or stream.replica is None:
            return False
        return route.has_work(stream.replica.state) and self._runtime.owns(name)

    # Moving

    async def _run(self, name: str, route: Route) -> None:
        try:
            while self._has_work(name, route):
                if not await route.move_batch(name):
                    self._pause(name, route)
                    break
        except QueueError as error:
            logger.warning("%s keeps what it cannot forward: %s", described(name), error)
            self._pause(name, route)
        finally:
            del self._running[name, route]

    def _pause(self, name: str, route: Route) -> None:
        def resume() -> None:
            self._paused.discard((name, route))
            if stream := self._runtime.streams.get(name):
                # A queue with a backlog to forward is not idle, or nothing would bring it back.
                stream.mark_used(self._runtime.loop.time())
                self.consider(stream)

        self._paused.add((name, route))
        self._runtime.loop.call_later(_RETRY_SECONDS, resume)

    def under_way(self, routes: Sequence[Route], name: str) -> Awaitable[object] | None:
        """If one of the routes is moving from that queue, something to await for up to a second."""
        if not self._running:
            return None
        tasks = [task for route in routes if (task := self._running.get((name, route)))]
        return asyncio.wait(tasks, timeout=_LONGEST_WAIT_SECONDS) if tasks else None

    async def move(
        self, source: str, target: str, moves: Moves, actor: str = "", change: Change | None = None
    ) -> bool:
        """Move the messages and apply `change` to the source's settings, all or nothing.

        Returns False, having done nothing, if another caller got to one of the messages first.
        """
        steps = [
            cmd.Step(source, cmd.MoveOut([entry for entry, _ in moves], to=target)),
            cmd.Step(target, cmd.Send([message for _, message in moves])),
        ]
        if change is not None:
            reconfigure = cmd.Reconfigure(lambda old: checked_settings(source, change(old)))
            steps.append(cmd.Step(source, reconfigure))
        try:
            await self._publisher.run_linked(cmd.Linked(steps), actor)
        except cmd.Superseded:
            return False
        return True


async def move_what_fits(moves: list[T], move: Callable[[list[T]], Awaitable[object]]) -> None:
    """Move all of the messages, or as many of the first as the target takes.

    A topic's rules multiply a batch, so its copies may pass the limits of one call.
    """
    while len(moves) > 1:
        try:
            await move(moves)
            return
        except (QueueFull, MessageTooLarge, InvalidArgument):
            moves = moves[: len(moves) // 2]
    await move(moves)
