"""Runs a connection's requests on tasks that are kept, instead of on a new task for each.

A request has its task to itself until it ends, so `asyncio.timeout` and cancellation work as usual.
A task keeps the context variables of the `start` that made it. So a pool serves one connection, and
a request must reset any variable that it sets.
"""

import asyncio
from collections.abc import Coroutine, Set
from typing import Any

from msgspec import Struct

MAX_IDLE_TASKS = 64


class Job(Struct, eq=False):
    """One request that a pool has started."""

    work: Coroutine[Any, Any, object]
    cancelled: bool = False
    task: asyncio.Task[Any] | None = None
    """Set only while the job runs, so that a late `cancel` cannot reach the task's next job."""

    def cancel(self) -> None:
        """A job that has not begun runs up to its first wait, so its `finally` blocks do run."""
        self.cancelled = True
        if self.task is not None:
            self.task.cancel()


class TaskPool:
    """It sets no limit on the jobs under way; its owner does. The owner must call `close`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle: list[asyncio.Future[Job | None]] = []
        self._closed = False

    @property
    def tasks(self) -> Set[asyncio.Task[None]]:
        """Idle ones are included until the pool is closed."""
        return self._tasks

    def start(self, work: Coroutine[Any, Any, object]) -> Job:
        """Jobs begin on the event loop's next turn, in the order of these calls.

        An error that escapes from `work` goes to the loop's exception handler.
        """
        job = Job(work)
        while self._idle:
            if not (idle := self._idle.pop()).cancelled():
                idle.set_result(job)
                return job
        task = self._loop.create_task(self._serve(job))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return job

    def close(self) -> None:
        """End the idle tasks, and each of the others with its job. No job is cancelled."""
        self._closed = True
        while self._idle:
            if not (idle := self._idle.pop()).cancelled():
                idle.set_result(None)

    async def wait_closed(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def _serve(self, job: Job | None) -> None:
        task = asyncio.current_task()
        assert task is not None
        while job is not None:
            job.task = task
            if job.cancelled:
                task.cancel()
            try:
                await job.work
            except Exception as error:
                self._loop.call_exception_handler(
                    {"message": "A request failed unexpectedly", "exception": error}
                )
            finally:
                job.task = None
            # A cancellation that came too late for this job would be raised in the next one.
            if task.cancelling() or self._closed or len(self._idle) >= MAX_IDLE_TASKS:
                return
            self._idle.append(idle := self._loop.create_future())
            job = await idle
