"""The shim on SQS against bare boto3 making the same calls: send, receive and delete.

The server is the broker's SQS front end, in memory and in a process of its own. It answers
sooner than moto or AWS would, so the shim's own cost shows more. boto3 checks parameters as
it does by default; the shim makes its own checks instead.
"""

import asyncio
import json
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import boto3

import queue_runtime as qr
from benchmarks.harness import BODY, Result, Step, main, rates, round_trip, run_async
from tests.support.moto import bare_client, sqs_url
from tests.support.server import ServerProcess

SHAPES = [(1, 1), (8, 1), (1, 10), (8, 10)]
"""Tasks, and messages in a batch."""

SESSION_TASKS = 8
TURNS = 15


def bare_round_trip(client: Any, url: str, batch: int, threads: ThreadPoolExecutor) -> Step:
    """All three calls block one thread, as in a program with no event loop."""

    def entry() -> dict[str, Any]:
        name = uuid.uuid4().hex
        label = {"DataType": "String", "StringValue": json.dumps({"v": 1, "id": name})}
        fields = {"MessageBody": BODY, "MessageAttributes": {"label": label}}
        if url.endswith(".fifo"):
            fields |= {"MessageGroupId": name, "MessageDeduplicationId": name}
        return fields

    def calls() -> int:
        if batch == 1:
            client.send_message(QueueUrl=url, **entry())
        else:
            entries = [{"Id": str(n), **entry()} for n in range(batch)]
            client.send_message_batch(QueueUrl=url, Entries=entries)
        received = client.receive_message(
            QueueUrl=url,
            MaxNumberOfMessages=batch,
            WaitTimeSeconds=0,
            VisibilityTimeout=30,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["All"],
        ).get("Messages", [])
        handles = [{"ReceiptHandle": message["ReceiptHandle"]} for message in received]
        if len(handles) == 1:
            client.delete_message(QueueUrl=url, **handles[0])
        elif handles:
            entries = [{"Id": str(n), **handle} for n, handle in enumerate(handles)]
            client.delete_message_batch(QueueUrl=url, Entries=entries)
        return len(received)

    return lambda: asyncio.wrap_future(threads.submit(calls))


def session_round_trip(queue: qr.Queue) -> Step:
    async def step() -> int:
        await queue.send(qr.Message(BODY, session_id=uuid.uuid4().hex))
        if (session := await queue.accept_session()) is None:
            return 0
        async with session:
            received = await session.receive()
            await session.complete_batch(received)
        return len(received)

    return step


async def new_queue(client: qr.Client, *, sessions: bool = False) -> qr.Queue:
    name = uuid.uuid4().hex
    await client.create_queue(qr.QueueDefinition(name, sessions=sessions))
    return client.queue(name)


async def measure(endpoint: str, state: str, seconds: float) -> list[Result]:
    session = boto3.Session("testing", "testing")
    boto = bare_client(endpoint)
    results = []
    with ThreadPoolExecutor(8) as threads:
        async with (
            qr.connect(sqs_url(endpoint, profile=None), credential=session) as alone,
            qr.connect(
                sqs_url(endpoint, profile=None), credential=session, state=state
            ) as stateful,
        ):

            async def bare(batch: int, *, sessions: bool = False) -> Step:
                name = (await new_queue(alone, sessions=sessions)).name + ".fifo" * sessions
                url = boto.get_queue_url(QueueName=name)["QueueUrl"]
                return bare_round_trip(boto, url, batch, threads)

            for tasks, batch in SHAPES:
                steps = [round_trip(await new_queue(alone), batch), await bare(batch)]
                ours, peer = await rates(steps, tasks, seconds, TURNS)
                results.append(Result(f"SQS, {tasks}x{batch}", ours, peer, "boto3", at_least=0.9))
            steps = [
                session_round_trip(await new_queue(alone, sessions=True)),
                session_round_trip(await new_queue(stateful, sessions=True)),
                await bare(1, sessions=True),
            ]
            *both, peer = await rates(steps, SESSION_TASKS, seconds, TURNS)
    for case, ours in zip(("SQS", "SQS with state on SQLite"), both, strict=True):
        results.append(Result(f"{case}, sessions, {SESSION_TASKS}x1", ours, peer, "boto3 FIFO"))
    return results


def run(seconds: float) -> list[Result]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(Path(folder), database="memory://") as server,
    ):
        return run_async(measure(server.url, f"sqlite:///{folder}/state.db", seconds))


if __name__ == "__main__":
    main(run)
