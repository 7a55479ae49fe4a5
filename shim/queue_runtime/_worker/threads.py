"""The threads that run plain handlers.

Python waits at exit for every thread of a `ThreadPoolExecutor`, so one hung handler would keep the
process alive. These threads are daemons, and the process waits only for calls not given up on.
"""

import asyncio
import atexit
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue

Result = tuple[object, BaseException | None]
"""An asyncio future cannot carry some exceptions, such as `StopIteration`, so all go as values."""


class ThreadCall:
    def __init__(self, function: Callable[[], object]) -> None:
        self.future: Future[Result] = Future()
        self.thread_id: int | None = None
        self._function = function
        self._variables = contextvars.copy_context()

    def run(self) -> None:
        if self.future.set_running_or_notify_cancel():
            self.thread_id = threading.get_ident()
            try:
                result: Result = self._variables.run(self._function), None
            except BaseException as error:
                result = None, error
            self.future.set_result(result)

    async def result(self) -> object:
        value, error = await asyncio.wrap_future(self.future)
        if error is not None:
            raise error
        return value


class HandlerThreads:
    """Starts a thread whenever all are busy. Only the event loop's thread may call this."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[ThreadCall | None] = SimpleQueue()
        self._threads = 0
        self._awaited: set[ThreadCall] = set()
        self._given_up: list[ThreadCall] = []

    def start(self, function: Callable[[], object]) -> ThreadCall:
        call = ThreadCall(function)
        if len(self._awaited) + self.stuck() >= self._threads:
            threading.Thread(target=self._serve, name="queue-runtime-handler", daemon=True).start()
            self._threads += 1
        self._awaited.add(call)
        self._calls.put(call)
        return call

    def finished(self, call: ThreadCall) -> None:
        if call.future.done():
            self._awaited.discard(call)

    def give_up(self, call: ThreadCall) -> None:
        self._awaited.discard(call)
        self._given_up.append(call)

    def stuck(self) -> int:
        """How many of the calls that were given up on are still running."""
        self._given_up = [call for call in self._given_up if not call.future.done()]
        return len(self._given_up)

    def close(self) -> None:
        for _ in range(self._threads):
            self._calls.put(None)
        if running := [call.future for call in self._awaited if call.future.running()]:
            atexit.register(wait, running)

    def _serve(self) -> None:
        while call := self._calls.get():
            call.run()
