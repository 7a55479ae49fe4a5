"""One call of a handler, which the worker can give up on."""

import asyncio
import sys
import traceback
from typing import Any

from queue_runtime._client.leases import Lease
from queue_runtime._model.clock import Timer
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._worker.context import Context
from queue_runtime._worker.threads import ThreadCall


class HandlerTimeout(Exception):
    """The failure of a handler that ran out of time."""


class Attempt:
    """Make this in the task that calls the handler."""

    __slots__ = ("context", "lease", "message", "overdue", "task", "thread_call", "timer")

    def __init__(self, message: ReceivedMessage, lease: Lease, context: Context | None) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.task = task
        self.message = message
        self.lease = lease
        self.context = context
        self.thread_call: ThreadCall | None = None
        self.timer: Timer | None = None
        self.overdue: HandlerTimeout | None = None
        """Why the worker gave up, if it did."""

    def give_up(self, why: str) -> None:
        self.overdue = HandlerTimeout(why)
        if self.context is not None:
            self.context.lock_lost._set()
        self.task.cancel()

    def end(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        if self.overdue is not None:
            self.task.uncancel()

    def stack(self) -> traceback.StackSummary:
        """Where the handler is now."""
        call = self.thread_call
        if call and (frame := sys._current_frames().get(call.thread_id or 0)):
            return traceback.extract_stack(frame)
        frames = []
        awaited: Any = self.task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            awaited = awaited.cr_await
        return traceback.StackSummary.extract(iter(frames))
