"""The same client for code without an event loop: `qr.sync.connect`.

Each member runs its async namesake on a background thread. Everything here is safe to share
between threads, and a forked child opens connections of its own.
"""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 (see the end of this file)
import functools
import logging
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, ParamSpec

from queue_runtime._client import client, loop_thread
from queue_runtime._client import connect as connecting
from queue_runtime._client.blocking import (
    Client,
    DeadLetters,
    Queue,
    Receiver,
    Session,
    Topic,
    Transaction,
    open_clients,
)
from queue_runtime._model.validation import Duration
from queue_runtime._worker import worker
from queue_runtime._worker.handlers import Handler, WorkerBackoff
from queue_runtime._worker.signals import stop_on_sigterm
from queue_runtime.errors import InvalidArgument

__all__ = [
    "Client",
    "DeadLetters",
    "Queue",
    "Receiver",
    "Session",
    "Topic",
    "Transaction",
    "Worker",
    "connect",
]

log = logging.getLogger("queue_runtime.client")

P = ParamSpec("P")

_EXIT_SECONDS = 2
_SETTLING_AT_EXIT_SECONDS = 30


class Worker:
    """`qr.Worker` on a sync client's queue; `run()` blocks."""

    def __init__(
        self,
        queue: Queue,
        handler: Handler,
        *,
        concurrency: int = 1,
        backoff: WorkerBackoff | None = None,
        timeout: Duration | None = None,
        shutdown_timeout: Duration | None = None,
    ) -> None:
        if not isinstance(queue, Queue):
            raise InvalidArgument("queue must come from a sync client's queue(name)")
        self._async = worker.Worker(
            queue._async,
            handler,
            concurrency=concurrency,
            backoff=backoff,
            timeout=timeout,
            shutdown_timeout=shutdown_timeout,
        )

    def run(self) -> None:
        """Work until `stop()` or SIGTERM. Ctrl-C also lets running handlers finish first."""
        with stop_on_sigterm(self._async._terminate):
            running = loop_thread.submit(self._async.run())
            try:
                running.result()
            except KeyboardInterrupt:
                self.stop()
                try:
                    running.result()
                finally:
                    running.cancel()
                raise

    def stop(self) -> None:
        self._async.stop()


def _connecting(
    open_client: Callable[P, Coroutine[Any, Any, client.Client]],
) -> Callable[P, Client]:
    def connect(*arguments: P.args, **keywords: P.kwargs) -> Client:
        """Open a client with the arguments of `qr.connect`. Use `with`, or call `close()`."""
        opened = loop_thread.wait_for(open_client(*arguments, **keywords))
        open_clients.add(opened)
        return Client(opened)

    return functools.update_wrapper(connect, open_client, assigned=())


connect = _connecting(connecting.connect)


def _finish_settling() -> None:
    for opened in open_clients.copy():
        connection = opened._connection
        if connection.unawaited.count or connection.prefetched:
            with suppress(Exception):
                loop_thread.submit(connection.finish_settling()).result(_SETTLING_AT_EXIT_SECONDS)


# The AWS SDK runs in thread pools, which Python shuts down before it calls `atexit` functions, and
# a child of `multiprocessing` calls none. This hook, which has no public name, runs in both cases.
# It runs before that of the pools, because they were imported first.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_finish_settling)  # type: ignore[attr-defined]


@atexit.register
def _close_open_clients() -> None:
    _finish_settling()
    for opened in open_clients.copy():
        if opened._connection.retrying is not None:
            if unconfirmed := opened._connection.unawaited.count:
                log.error(
                    "exiting with %d unconfirmed completions, whose messages may come again",
                    unconfirmed,
                    extra={"event": "completion_failed"},
                )
            # Whatever else returned is durable already, so a failure here loses nothing.
            with suppress(Exception):
                loop_thread.submit(opened.close()).result(_EXIT_SECONDS)
