"""The shim on Service Bus against the bare SDK making the same calls: send, receive, complete.

The server is the broker's Service Bus front end, in memory and in a process of its own. The SDK's
links cannot be shared between tasks, so each of its tasks has a sender and a receiver of its own,
opened before the clock starts. Each task has its own queue, on both sides, so that no receive waits
for a message that another task took.
"""

import asyncio
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from azure.servicebus import NEXT_AVAILABLE_SESSION, ServiceBusMessage
from azure.servicebus.aio import ServiceBusClient

import queue_runtime as qr
from benchmarks.harness import BODY, Result, Step, main, rates, round_trip, run_async
from benchmarks.sqs_provider import new_queue, session_round_trip
from tests.support.server import ServerProcess
from tests.support.servicebus_frontend import connection_string

SHAPES = [(1, 1), (8, 1), (1, 10), (8, 10)]
"""Tasks, and messages in a batch."""

SESSION_TASKS = 8


def one_each(steps: Sequence[Step]) -> Step:
    """No two tasks are ever in the same step."""
    free = list(steps)

    async def step() -> int:
        mine = free.pop()
        try:
            return await mine()
        finally:
            free.append(mine)

    return step


async def bare_round_trip(
    sdk: ServiceBusClient, name: str, batch: int, stack: AsyncExitStack
) -> Step:
    sender = await stack.enter_async_context(sdk.get_queue_sender(name))
    receiver = await stack.enter_async_context(sdk.get_queue_receiver(name))

    async def step() -> int:
        messages = [ServiceBusMessage(BODY) for _ in range(batch)]
        await sender.send_messages(messages if batch > 1 else messages[0])
        received = await receiver.receive_messages(batch, max_wait_time=1)
        for message in received:
            await receiver.complete_message(message)
        return len(received)

    return step


async def bare_session_round_trip(sdk: ServiceBusClient, name: str, stack: AsyncExitStack) -> Step:
    sender = await stack.enter_async_context(sdk.get_queue_sender(name))

    async def step() -> int:
        await sender.send_messages(ServiceBusMessage(BODY, session_id=uuid.uuid4().hex))
        async with sdk.get_queue_receiver(name, session_id=NEXT_AVAILABLE_SESSION) as receiver:
            received = await receiver.receive_messages(max_wait_time=1)
            for message in received:
                await receiver.complete_message(message)
        return len(received)

    return step


async def compare(url: str, tasks: int, batch: int, seconds: float, sessions: bool) -> list[float]:
    async with qr.connect(url) as client, AsyncExitStack() as stack:
        sdk = ServiceBusClient.from_connection_string(url)

        async def ours() -> Step:
            queue = await new_queue(client, sessions=sessions)
            return session_round_trip(queue) if sessions else round_trip(queue, batch)

        async def bare() -> Step:
            name = (await new_queue(client, sessions=sessions)).name
            if sessions:
                return await bare_session_round_trip(sdk, name, stack)
            return await bare_round_trip(sdk, name, batch, stack)

        sides = [await asyncio.gather(*(side() for _ in range(tasks))) for side in (ours, bare)]
        return await rates(list(map(one_each, sides)), tasks, seconds)


async def measure(url: str, seconds: float) -> list[Result]:
    results = []
    for tasks, batch in SHAPES:
        ours, peer = await compare(url, tasks, batch, seconds, sessions=False)
        case = f"Service Bus, {tasks}x{batch}"
        results.append(Result(case, ours, peer, "azure-servicebus", at_least=0.85))
    ours, peer = await compare(url, SESSION_TASKS, 1, seconds, sessions=True)
    case = f"Service Bus, sessions, {SESSION_TASKS}x1"
    return [*results, Result(case, ours, peer, "azure-servicebus")]


def run(seconds: float) -> list[Result]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(Path(folder), database="memory://") as server,
    ):
        return run_async(measure(connection_string(server), seconds))


if __name__ == "__main__":
    main(run)
