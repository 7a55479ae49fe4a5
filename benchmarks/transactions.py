"""Completing a message and sending the next in one transaction, against the two separate calls."""

import tempfile

import queue_runtime as qr
from benchmarks.harness import Result, Step, main, next_body, rates, run_async
from tests.support.postgres import PostgresServer
from tests.support.server import ServerProcess

TASKS = 32


async def _stage(client: qr.Client, name: str, atomic: bool) -> Step:
    """A step passes one message from a first queue to a second, and one back."""
    queues = []
    for side in "ab":
        await client.create_queue(qr.QueueDefinition(f"{name}-{side}"))
        queues.append(client.queue(f"{name}-{side}"))
        await queues[-1].send_batch([next_body() for _ in range(TASKS)])

    async def step() -> int:
        moved = 0
        for source, target in (queues, queues[::-1]):
            for message in await source.receive():
                if atomic:
                    async with client.transaction() as tx:
                        tx.complete(source, message)
                        tx.send(target, next_body())
                else:
                    await target.send(next_body())
                    await source.complete(message)
                moved += 1
        return moved

    return step


async def _compare(label: str, url: str, seconds: float, target: float | None) -> Result:
    async with qr.connect(url) as client:
        steps = [await _stage(client, "atomic", True), await _stage(client, "separate", False)]
        atomic, separate = await rates(steps, TASKS, seconds)
    case = f"{label} complete and send as one, {TASKS}x1"
    return Result(case, atomic, separate, "as two calls", at_least=target)


def run(seconds: float) -> list[Result]:
    with (
        PostgresServer(fsync=True) as server,
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(folder) as broker,
    ):
        return [
            run_async(_compare("qrt serve", broker.url, seconds, 1.2)),
            run_async(_compare("PostgreSQL", server.create_database(), seconds, 1.2)),
            run_async(_compare("SQLite", f"sqlite:///{folder}/queues.db", seconds, None)),
        ]


if __name__ == "__main__":
    main(run)
