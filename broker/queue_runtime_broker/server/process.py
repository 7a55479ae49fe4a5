"""A server as a process: its event loop, its log and its signals."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, cast

from queue_runtime_broker.server.config import empty_location_variables, misspelled_variables
from queue_runtime_broker.server.extension import Extension
from queue_runtime_broker.server.log import start_logging
from queue_runtime_broker.server.records import remove_server_record, write_server_record
from queue_runtime_broker.server.server import Server, serving
from queue_runtime_broker.server.settings import ServerSettings

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_STDERR = 2
# At the default threshold of 700, the garbage collector would run during every group commit.
_GC_THRESHOLD = 10_000

_log = logging.getLogger("queue_runtime.server")


def new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        # Windows' default loop cannot watch a socket, which the listener needs to do.
        return asyncio.SelectorEventLoop()
    return uvloop.new_event_loop()


def run(
    settings: ServerSettings,
    started: Callable[[Server], Awaitable[None]],
    extension: Extension | None = None,
    config_file: Path | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. `started` runs once the port answers, and need not end."""
    prepare_log(settings)
    servers: list[Server] = []

    async def serve() -> None:
        async with serving(settings, extension=extension, config_file=config_file) as server:
            servers.append(server)
            write_server_record(settings, server.context.endpoint)
            try:
                await until_cancelled(server, started)
            finally:
                _log.info("Shutting down")
                remove_server_record(settings, server.context.endpoint)

    def reload() -> None:
        for server in servers:
            server.credentials.reload_soon()

    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(until_signalled(serve(), reload))


def prepare_log(settings: ServerSettings) -> None:
    start_logging(settings.log_level)
    for name, near in misspelled_variables(os.environ).items():
        _log.warning("%r is not a setting; did you mean %s?", name, near)
    for name in empty_location_variables(os.environ):
        _log.warning("%s is empty, so it counts as unset", name)


async def until_signalled(serve: Coroutine[Any, Any, None], reload: Callable[[], None]) -> None:
    """Run `serve`, and cancel it on SIGTERM or SIGINT. SIGHUP calls `reload`."""
    loop = asyncio.get_running_loop()
    work = loop.create_task(serve)
    signalled = False

    def stop(number: int) -> None:
        nonlocal signalled
        if not signalled:
            signalled = True
            work.cancel()
        elif number == signal.SIGINT:
            # A second Ctrl-C exits at once. Everything acknowledged is already durable.
            os._exit(128 + number)

    def hang_up() -> None:
        # The same signal says that the server's terminal has closed.
        if had_terminal and not os.isatty(_STDERR):
            return stop(signal.SIGTERM)
        reload()

    if sys.platform != "win32":
        # Under nohup the signal is ignored, and the server is meant to outlive its terminal.
        had_terminal = os.isatty(_STDERR) and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
        loop.add_signal_handler(signal.SIGHUP, hang_up)
    for number in _SIGNALS:
        if sys.platform == "win32":
            signal.signal(number, lambda got, _: loop.call_soon_threadsafe(stop, got))
        else:
            loop.add_signal_handler(number, stop, number)
    await asyncio.wait([work])
    if not work.cancelled():
        work.result()


async def until_cancelled(
    server: Server, started: Callable[[Server], Awaitable[None]] | None
) -> None:
    # The objects created so far live as long as the process, so the collector can skip them.
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        if started is not None:
            await started(server)
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        # Clear the cancellation, so that the timeouts used in shutdown work normally.
        cast(asyncio.Task[None], asyncio.current_task()).uncancel()
