import queue_runtime as qr
from queue_runtime._worker.run import WorkerRun
from tests.support.client_faults import eventually
from tests.support.workers import drained, new_queue, working


async def test_a_worker_handles_nothing_that_it_fetched_behind_a_dead_letter(
    queue_client, monkeypatch
):
    monkeypatch.setattr(WorkerRun, "prefetch", lambda self, handlers: 10)
    queue = await new_queue(queue_client, sessions=True, halt_sessions=True)
    await queue.send_batch([qr.Message(t, session_id="o") for t in ("placed", "paid", "shipped")])
    seen = []

    async def handle(message):
        seen.append(message.text)
        if seen == ["placed", "paid"]:
            raise qr.Reject("Declined")

    async def is_halted():
        return (await queue.stats()).halted_sessions

    async with working(queue, handle):
        await eventually(is_halted)
        await queue.dead_letters.redrive()
        await drained(queue)
    assert seen == ["placed", "paid", "paid", "shipped"]
