"""Telling a topic from a queue, for the commands that are given a plain name."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from queue_runtime import Client, Queue, Topic
from queue_runtime.errors import QueueNotFound, Unauthorized, Unsupported
from queue_runtime_broker.cli.support.connection import with_client

T = TypeVar("T")


async def means_topic(client: Client, name: str) -> bool:
    """Whether a topic has this name, and no queue does."""
    if not await _has_topic(client, name):
        return False
    try:
        await client.get_queue(name)
    except QueueNotFound:
        return True
    return False


async def _has_topic(client: Client, name: str) -> bool:
    try:
        await client.get_topic(name)
    except (QueueNotFound, Unauthorized, Unsupported):
        return False
    return True


async def queue_or_topic(client: Client, name: str) -> Queue | Topic:
    return client.topic(name) if await means_topic(client, name) else client.queue(name)


@asynccontextmanager
async def refusing_topic(client: Client, name: str) -> AsyncIterator[None]:
    """If the queue is not found because the name is a topic's, say so."""
    try:
        yield
    except QueueNotFound:
        if await means_topic(client, name):
            raise QueueNotFound(
                f"{name!r} is a topic: name one of its subscriptions, as "
                f"{name}/subscriptions/NAME, or use `qrt topic`"
            ) from None
        raise


def with_queue(url: str | None, name: str, work: Callable[[Client], Awaitable[T]]) -> T:
    """Like `with_client`, for work on a queue or a subscription."""

    async def checked(client: Client) -> T:
        async with refusing_topic(client, name):
            return await work(client)

    return with_client(url, checked)
