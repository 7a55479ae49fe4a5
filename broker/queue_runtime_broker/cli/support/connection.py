"""Chooses the URL that a command connects to, and runs the command with a client."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

from queue_runtime import Client, QueueDefinition, connect
from queue_runtime._support.environment import own_variables
from queue_runtime.errors import ConnectionFailed, InvalidArgument, Unauthorized
from queue_runtime_broker.cli.support.output import Failure, sentence

if TYPE_CHECKING:
    from queue_runtime._testing.controls import ToolControls

T = TypeVar("T")

LOCAL_SERVER = "127.0.0.1:9672"


def given_url(url: str | None) -> str | None:
    """`--url`, or else QUEUE_RUNTIME_URL."""
    if url == "":
        # A script's unset variable must not send a command to some other broker.
        raise InvalidArgument("--url is empty")
    return url or own_variables().get("QUEUE_RUNTIME_URL") or None


def resolve_url(url: str | None) -> str:
    return given_url(url) or _local_server_url()


def _local_server_url() -> str:
    if not (key := own_variables().get("QUEUE_RUNTIME_KEY")):
        return f"http://{LOCAL_SERVER}"
    name, _, secret = key.partition(":")
    if not name or not secret:
        raise InvalidArgument("QUEUE_RUNTIME_KEY must have the form name:secret")
    return f"http://{quote(name, safe='')}:{quote(secret, safe='')}@{LOCAL_SERVER}"


def with_client(url: str | None, work: Callable[[Client], Awaitable[T]]) -> T:
    """Connect to `--url` or its default, await `work(client)`, and close."""

    async def connected() -> T:
        async with connect(resolve_url(url)) as client:
            return await work(client)

    try:
        return asyncio.run(connected())
    except ConnectionFailed as error:
        if given_url(url):
            raise
        raise Failure(
            f"{sentence(error)} Start a broker with `qrt serve`, or pass --url."
        ) from error


def controls_at(url: str | None) -> "ToolControls":
    """The test controls of the server at `--url` or its default."""
    from queue_runtime._testing.controls import ToolControls

    return ToolControls(resolve_url(url), own_variables().get("QUEUE_RUNTIME_CA_FILE") or None)


def with_prefix(queue: str) -> str:
    """The broker's name for a queue, for the commands that use no client."""
    return own_variables().get("QUEUE_RUNTIME_PREFIX", "") + queue


async def definition_if_readable(client: Client, queue: str) -> QueueDefinition | None:
    """None if the credentials may use the queue but not read its settings."""
    try:
        return await client.get_queue(queue)
    except Unauthorized:
        return None


async def uninterrupted(step: Coroutine[Any, Any, T]) -> T:
    """Finish `step` even after one Ctrl-C, so that its outcome is known. A second one ends it."""
    task = asyncio.create_task(step)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


async def in_daemon_thread(function: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`, but a call stuck on a pipe does not keep the process alive."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def call() -> None:
        try:
            outcome.set_result(function(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(outcome)
