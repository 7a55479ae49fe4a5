"""The faults that can hit any call: a refusal, a cut connection and latency."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from queue_runtime._model.arguments import Action
from queue_runtime.errors import ConnectionFailed, QueueError, Throttled
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.testing.connections import current_connection
from queue_runtime_broker.testing.faults import Faults, Operation

R = TypeVar("R")
C = TypeVar("C", bound=cmd.Command[Any])

_CLIENT_PROTOCOLS = ("native", "servicebus", "sqs", "sns")


def is_client(actor: str) -> bool:
    """False for the console and for the broker's own work, which faults leave alone."""
    return cmd.Actor(actor).protocol in _CLIENT_PROTOCOLS


def client_connection(actor: str) -> asyncio.Transport | None:
    return current_connection.get() if is_client(actor) else None


def operation_of(command: cmd.Command[Any]) -> Operation | None:
    if isinstance(command, cmd.Send):
        return "send"
    # Front ends release messages of their own accord, which must not use up a fault.
    settles = isinstance(command, cmd.Settle) and command.action is not Action.RELEASE
    return "settle" if settles or isinstance(command, cmd.Renew) else None


def since_reset(faults: Faults, command: C) -> C:
    """Rename the request, so that an idempotency key from before a reset matches nothing."""
    if (request := command.request) is None:
        return command
    return replace(command, request=replace(request, slot=f"{faults.resets} {request.slot}"))


def cut(connection: asyncio.Transport) -> NoReturn:
    connection.abort()
    raise ConnectionFailed("the connection was cut by an injected fault")


def refusal(
    faults: Faults, queue: str, operation: Operation, actor: str, connection: asyncio.Transport
) -> QueueError | None:
    """The error that the caller's front end turns into its cloud's. A disconnect is raised."""
    fault = faults.take(queue, operation, "throttle", "error", "disconnect")
    if fault is None:
        return None
    if fault.kind == "disconnect":
        cut(connection)
    if fault.kind == "throttle":
        return Throttled("the request was throttled by an injected fault")
    # Service Bus shows every transient error as server-busy, which is how it throttles.
    kind = QueueError if cmd.Actor(actor).protocol == "servicebus" else ConnectionFailed
    return kind("the request failed because of an injected fault")


async def with_faults(
    faults: Faults,
    targets: list[tuple[str, cmd.Command[Any]]],
    actor: str,
    run: Callable[[], Awaitable[R]],
) -> R:
    """Run a call that gives these commands to these queues."""
    if (connection := client_connection(actor)) is None:
        return await run()
    hit = dict.fromkeys((queue, op) for queue, each in targets if (op := operation_of(each)))
    for queue, operation in hit:
        if error := refusal(faults, queue, operation, actor, connection):
            raise error
    reply = await run()
    for queue, operation in hit:
        # The reply is what is delayed, so that later calls on the connection cannot overtake.
        await faults.delay(queue, operation)
        if faults.take(queue, operation, "lose_reply"):
            cut(connection)
    return reply
