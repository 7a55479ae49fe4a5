"""A topic and a subscription's queue, as front ends use them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.engine.content import Delivery
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.topics.publisher import Publisher

R = TypeVar("R")

CatchUp = Callable[[str], Awaitable[None]]
"""Waits until the named topic has published the scheduled messages that are due."""


class TopicHandle(QueueHandle):
    """A `Send` publishes. Publishes that are under way together have no order."""

    __slots__ = ("_catch_up", "_publisher")

    def __init__(self, publisher: Publisher, catch_up: CatchUp, *parts: Any) -> None:
        super().__init__(*parts)
        self._publisher = publisher
        self._catch_up = catch_up

    async def run(self, command: cmd.Command[R]) -> R:
        if not isinstance(command, cmd.Send):
            return await super().run(command)
        with self._runtime.observer.call(self._actor, self.name, command):
            await self._catch_up(self.name)
            linked = cmd.Linked([cmd.Step(self.name, command)])
            reply: R = (await self._publisher.run_linked(linked, self._actor))[0]
        return reply


class SubscriptionHandle(QueueHandle):
    """Reading first loads the topic, because its scheduled messages may have fallen due."""

    __slots__ = ("_catch_up",)

    def __init__(self, catch_up: CatchUp, *parts: Any) -> None:
        super().__init__(*parts)
        self._catch_up = catch_up

    async def _catch_up_with_topic(self) -> None:
        if topic := (await self.settings()).topic:
            await self._catch_up(topic)

    async def receive(
        self, command: cmd.Receive, wait: float = 0, stop: asyncio.Future[Any] | None = None
    ) -> list[Delivery]:
        await self._catch_up_with_topic()
        return await super().receive(command, wait, stop)

    async def accept_session(
        self, command: cmd.AcceptSession, wait: float = 0, stop: asyncio.Future[Any] | None = None
    ) -> cmd.HeldSession | None:
        await self._catch_up_with_topic()
        return await super().accept_session(command, wait, stop)

    async def peek(self, command: cmd.Peek | cmd.PeekNext) -> list[Delivery]:
        if isinstance(command, cmd.Peek):
            await self._catch_up_with_topic()
        return await super().peek(command)
