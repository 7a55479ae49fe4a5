import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

import pytest

from queue_runtime_broker.engine.task_pool import MAX_IDLE_TASKS, TaskPool


@pytest.fixture
async def pool() -> AsyncIterator[TaskPool]:
    pool = TaskPool()
    yield pool
    pool.close()
    await pool.wait_closed()


async def turns() -> None:
    for _ in range(5):
        await asyncio.sleep(0)


async def note(notes: list[Any], value: object = None) -> None:
    await asyncio.sleep(0)
    notes.append(asyncio.current_task() if value is None else value)


async def test_a_task_serves_one_job_after_another(pool: TaskPool) -> None:
    tasks: list[Any] = []
    for _ in range(3):
        pool.start(note(tasks))
        await turns()
    assert tasks == [tasks[0]] * 3


async def test_jobs_begin_in_order_on_kept_and_new_tasks(pool: TaskPool) -> None:
    for count in (3, 9):
        begun: list[int] = []
        for number in range(count):
            pool.start(note(begun, number))
        await turns()
        assert begun == list(range(count))


async def test_a_timeout_ends_only_its_own_job(pool: TaskPool) -> None:
    notes: list[str] = []

    async def times_out() -> None:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        notes.append("timed out")

    pool.start(times_out())
    await turns()
    pool.start(note(notes, "next"))
    await turns()
    assert notes == ["timed out", "next"]


@pytest.mark.parametrize("begun", [False, True])
async def test_a_cancelled_job_cleans_up(pool: TaskPool, begun: bool) -> None:
    notes: list[str] = []

    async def waits() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            notes.append("cleaned up")

    job = pool.start(waits())
    if begun:
        await turns()
    job.cancel()
    await turns()
    assert notes == ["cleaned up"]


async def test_cancelling_an_ended_job_spares_the_next(pool: TaskPool) -> None:
    notes: list[str] = []
    ended = pool.start(note(notes, "first"))
    await turns()
    pool.start(note(notes, "second"))
    await asyncio.sleep(0)
    ended.cancel()
    await turns()
    assert notes == ["first", "second"]


async def test_a_cancellation_that_a_job_never_met_spares_the_next(pool: TaskPool) -> None:
    notes: list[str] = []

    async def never_waits() -> None:
        notes.append("first")

    pool.start(never_waits()).cancel()
    await asyncio.sleep(0)
    pool.start(note(notes, "second"))
    await turns()
    assert notes == ["first", "second"]


async def test_an_error_is_reported(pool: TaskPool) -> None:
    reports: list[dict[str, Any]] = []
    loop = asyncio.get_running_loop()

    async def fails() -> None:
        raise KeyError("fault")

    with contextlib.ExitStack() as stack:
        stack.callback(loop.set_exception_handler, loop.get_exception_handler())
        loop.set_exception_handler(lambda _, report: reports.append(report))
        pool.start(fails())
        await turns()
    assert [type(report["exception"]) for report in reports] == [KeyError]


async def test_jobs_see_the_variables_of_their_connection(pool: TaskPool) -> None:
    connection: ContextVar[str] = ContextVar("connection")
    connection.set("one")
    seen: list[str] = []

    async def looks() -> None:
        seen.append(connection.get())

    for _ in range(2):
        pool.start(looks())
        await turns()
    assert seen == ["one", "one"]


async def test_few_idle_tasks_are_kept(pool: TaskPool) -> None:
    tasks: list[Any] = []
    for _ in range(MAX_IDLE_TASKS * 2):
        pool.start(note(tasks))
    await turns()
    assert sum(not task.done() for task in tasks) == MAX_IDLE_TASKS


async def test_closing_lets_jobs_finish(pool: TaskPool) -> None:
    tasks: list[Any] = []
    pool.start(note(tasks))
    pool.close()
    await pool.wait_closed()
    assert [task.done() for task in tasks] == [True]
