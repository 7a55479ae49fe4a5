"""What encryption costs: send, receive and complete on SQLite, with keys and without."""

import os
import tempfile
from contextlib import AsyncExitStack

import queue_runtime as qr
from benchmarks import harness
from benchmarks.harness import Result

LOADS = ((1, 1), (8, 10))


async def _measure(folder: str, seconds: float) -> list[Result]:
    keys = qr.InMemoryKeyProvider({"k1": os.urandom(32)}, current="k1")
    cases = {
        "encrypted": qr.CryptoConfig(keys),
        "encrypted, nonces in memory": qr.CryptoConfig(keys, track_nonces=True),
        "encrypted, nonces in SQLite": qr.CryptoConfig(
            keys, track_nonces=f"sqlite:///{folder}/n.db"
        ),
    }
    async with AsyncExitStack() as stack:
        queues = []
        for number, crypto in enumerate([None, *cases.values()]):
            connecting = qr.connect(f"sqlite:///{folder}/{number}.db", crypto=crypto or False)
            client = await stack.enter_async_context(connecting)
            await client.create_queue(qr.QueueDefinition("bench"))
            queues.append(client.queue("bench"))
        results = []
        for tasks, batch in LOADS:
            steps = [harness.round_trip(queue, batch) for queue in queues]
            plain, *encrypted = await harness.rates(steps, tasks, seconds / 2)
            results += [
                Result(f"{case}, {tasks}x{batch}", rate, plain, "unencrypted")
                for case, rate in zip(cases, encrypted, strict=True)
            ]
        return results


def run(seconds: float) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        return harness.run_async(_measure(folder, seconds))


if __name__ == "__main__":
    harness.main(run)
