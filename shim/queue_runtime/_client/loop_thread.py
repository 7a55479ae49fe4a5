"""An event loop on a thread of its own, for code that has none."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from queue_runtime._client import greenlets
from queue_runtime.errors import InvalidArgument

T = TypeVar("T")

# Finalising an inherited loop would take the parent's sockets out of the selector they share.
_inherited: list[object] = []


def is_running(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


class _LoopThread:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def forget_inherited_loop(self) -> None:
        if self._loop is not None:
            _inherited.append((self._loop, asyncio.all_tasks(self._loop)))
            if greenlets.threads_are_greenlets():
                self._loop.stop()  # Unlike a thread, a greenlet lives on in the child.
        self._loop = self._thread = None
        self._starting = threading.Lock()

    def submit(
        self, call: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None
    ) -> Future[T]:
        on_other_loop = loop is not None and loop is not self._loop and is_running(loop)
        if on_other_loop or threading.current_thread() is self._thread:
            call.close()
            raise InvalidArgument(
                "an async handler cannot use qr.sync: make the handler a plain function"
            )
        return asyncio.run_coroutine_threadsafe(call, loop or self._loop or self._start())

    def _start(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                if greenlets.threads_are_greenlets():
                    greenlets.keep_loops_to_their_greenlets()
                loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=_run_forever, args=[loop], name="queue-runtime", daemon=True
                )
                self._thread.start()
                self._loop = loop
            return self._loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    process = os.getpid()
    while os.getpid() == process:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            continue  # A handler's exit reaches its caller; other clients still need the loop.
    # Only a greenlet in a forked child gets here. `threading` has forgotten it, so it cannot end.
    threading.Event().wait()


_loop_thread = _LoopThread()
submit = _loop_thread.submit

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loop_thread.forget_inherited_loop)


def wait_for(call: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Run `call` on `loop`, by default the background one. An interrupt cancels it."""
    future = submit(call, loop)
    try:
        return future.result()
    except BaseException:
        future.cancel()
        raise
