"""Message move tasks, as a route for the engine's forwarder.

A task lives in its source queue's settings, and each batch moves in the same transaction that
counts it. So a task survives a crash, and any number of servers may run the same one.
"""

from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from queue_runtime._model.clock import sleep
from queue_runtime.errors import QueueError, TransientError, Unauthorized
from queue_runtime_broker.core.commands import Describe, NewMessage, PeekNext, Superseded
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.engine.aws import sqs_messages
from queue_runtime_broker.engine.aws.queue_data import MoveTask, data_of, with_data
from queue_runtime_broker.engine.background.forwarding import BATCH, move_what_fits
from queue_runtime_broker.engine.content import Delivery, encode_content
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.sqs import errors, mapping
from queue_runtime_broker.frontends.sqs.service import Service

_LONGEST_TASK_MS = 36 * 3600 * 1000


def running_task(settings: Settings) -> MoveTask | None:
    tasks = data_of(settings).tasks
    return tasks[0] if tasks and tasks[0].status == "RUNNING" else None


def with_task(settings: Settings, task: MoveTask, **changes: Any) -> Settings:
    """`settings` with these changes to its running task, which must still be `task`."""
    if running_task(settings) != task:
        raise Superseded("the task was cancelled, or another server has advanced it")
    return with_data(settings, tasks=(replace(task, **changes), *data_of(settings).tasks[1:]))


class MoveTaskRoute:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._engine = service.context.engine

    def applies_to(self, settings: Settings) -> bool:
        return running_task(settings) is not None

    def has_work(self, state: QueueState) -> bool:
        return self.applies_to(state.settings)

    async def move_batch(self, source: str) -> bool:
        summary = await self._engine.queue(source).run(Describe())
        if task := running_task(summary.settings):
            with suppress(Superseded):
                await self._step(source, task)
        return True

    async def _step(self, source: str, task: MoveTask) -> None:
        now = self._engine.log_clock.now()
        if now > task.started_at + _LONGEST_TASK_MS:
            return await self._end(source, task, "The task did not finish within 36 hours.")
        if now < task.next_at:
            return await sleep(self._service.context.clock, (task.next_at - now) / 1000)
        room = min(BATCH, task.rate or BATCH, task.to_move - task.moved)
        front = await self._engine.queue(source).peek(PeekNext(room)) if room else []
        if not front:
            return await self._end(source, task, None)
        target = _destination(task, front[0])
        if target is None:
            return await self._end(source, task, "CouldNotDetermineMessageSource")
        try:
            batch = [delivery for delivery in front if _destination(task, delivery) == target]
            await move_what_fits(batch, partial(self._move, source, task, target))
        except TransientError:
            raise
        except QueueError as error:
            await self._end(source, task, errors.translated(error).code)

    async def _move(self, source: str, task: MoveTask, target: str, batch: list[Delivery]) -> None:
        # A message's own source may be any queue, so the right is checked as each is met.
        key = self._service.context.access.find(task.key)
        if key is None:
            raise Unauthorized(f"key {task.key!r} no longer exists")
        key.require(Right.SEND, target)
        now, moved = self._engine.log_clock.now(), task.moved + len(batch)
        progress = {
            "moved": moved,
            "next_at": now + len(batch) * 1000 // task.rate if task.rate else 0,
            "status": "COMPLETED" if moved == task.to_move else "RUNNING",
        }
        await self._engine.forwarder.move(
            source,
            target,
            [(delivery.entry, self._as_new(delivery)) for delivery in batch],
            f"sqs:{task.key}",
            lambda settings: with_task(settings, task, **progress),
        )

    def _as_new(self, delivery: Delivery) -> NewMessage:
        content = sqs_messages.renamed(delivery.content, self._service.ids.next())
        content = replace(content, sent_at=self._engine.now(), origin=None, scheduled_for=0)
        new_message = encode_content(content, size=delivery.entry.size, detect_duplicates=False)
        new_message.tenant = self._service.tenant_of(content.session_id)
        return new_message

    async def _end(self, source: str, task: MoveTask, failure: str | None) -> None:
        status = "FAILED" if failure else "COMPLETED"
        await self._engine.update_queue(
            source,
            lambda settings: with_task(settings, task, status=status, failure=failure),
            f"sqs:{task.key}",
        )


def _destination(task: MoveTask, delivery: Delivery) -> str | None:
    return task.destination or mapping.dead_letter_source(delivery.content)
