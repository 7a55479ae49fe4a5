"""`qrt work`: run a handler for each message of one queue or several."""

from __future__ import annotations

import asyncio
import importlib
import inspect
import logging
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Sequence
from enum import StrEnum
from functools import reduce
from typing import TYPE_CHECKING, Annotated, Any

import typer

from queue_runtime._support.paths import absolute_path
from queue_runtime.errors import TransientError
from queue_runtime_broker.cli.support import options, output
from queue_runtime_broker.cli.support.connection import given_url, with_client
from queue_runtime_broker.cli.support.output import Failure

if TYPE_CHECKING:
    from queue_runtime import Client, Worker

_RECONNECT_SECONDS = 1

_log = logging.getLogger("queue_runtime.worker")


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def work(
    handler: Annotated[
        str,
        typer.Argument(metavar="MODULE:HANDLER", help="An async or plain function to import."),
    ],
    queues: Annotated[
        list[str],
        typer.Option(
            "--queue",
            "-q",
            metavar="NAME[=MODULE:HANDLER]",
            help="A queue, and its own handler if it has one. Repeat it for more queues.",
        ),
    ],
    concurrency: Annotated[
        int,
        typer.Option(
            "--concurrency", "-c", min=1, help="Messages, or sessions, at once on each queue."
        ),
    ] = 1,
    backoff: Annotated[
        float | None,
        options.duration(
            "--backoff", help="The delay after a failure. Default: 1s, doubling up to 1m."
        ),
    ] = None,
    timeout: Annotated[
        float | None, options.duration("--timeout", help="Fail a handler that runs for longer.")
    ] = None,
    shutdown_timeout: Annotated[
        float | None,
        options.duration("--shutdown-timeout", help="How long handlers may run after a stop."),
    ] = None,
    on_start: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Call this before any handler.")
    ] = None,
    on_stop: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Call this after the last one.")
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve Prometheus metrics on this port.")
    ] = None,
    metrics_host: Annotated[str, typer.Option(help="Where to serve the metrics.")] = "127.0.0.1",
    log_format: Annotated[LogFormat, typer.Option(help="How to write logs.")] = LogFormat.TEXT,
    log_level: Annotated[LogLevel, typer.Option(help="The least to log.")] = LogLevel.INFO,
    url: options.Url = None,
) -> None:
    """Run a handler for each message of one or more queues, until SIGTERM or Ctrl-C."""
    from queue_runtime import Worker

    handlers = _handlers_by_queue(queues, _imported(handler))
    start_hook, stop_hook = _hook("--on-start", on_start), _hook("--on-stop", on_stop)
    _set_up_logging(log_format, log_level)
    if metrics_port is not None:
        _serve_metrics(metrics_host, metrics_port)

    async def work_with(client: Client) -> None:
        workers = [
            Worker(
                client.queue(queue),
                function,
                concurrency=concurrency,
                backoff=backoff,
                timeout=timeout,
                shutdown_timeout=shutdown_timeout,
            )
            for queue, function in handlers.items()
        ]
        await start_hook()
        try:
            await _run(workers)
        finally:
            await stop_hook()

    if given := given_url(url):
        asyncio.run(_once_connected(given, ", ".join(handlers), work_with))
    else:
        with_client(None, work_with)


def _handlers_by_queue(queues: Sequence[str], default: Any) -> dict[str, Any]:
    handlers = {}
    for given in queues:
        name, has_own, reference = given.partition("=")
        if name in handlers:
            raise Failure(f"the queue {name!r} is given twice")
        handlers[name] = _imported(reference) if has_own else default
    return handlers


def _hook(option: str, reference: str | None) -> Callable[[], Awaitable[None]]:
    function = (lambda: None) if reference is None else _imported(reference)
    if not callable(function):
        raise Failure(f"{option} needs a function, and {reference!r} is not one")

    async def call() -> None:
        try:
            if inspect.isawaitable(result := function()):
                await result
        except (Exception, SystemExit) as error:
            traceback.print_exception(error)
            raise Failure(f"{option} raised {type(error).__name__}: {error}") from None

    return call


async def _once_connected(
    url: str, queue: str, work_with: Callable[[Client], Awaitable[None]]
) -> None:
    """Wait out an outage at the start, as the worker does a later one. SIGTERM ends the wait."""
    loop, connecting = asyncio.get_running_loop(), asyncio.create_task(_connect(url, queue))
    stopped = False

    def stop(*_: object) -> None:
        nonlocal stopped
        stopped = True
        loop.call_soon_threadsafe(connecting.cancel)

    # The handler's module may have installed its own signal handler, which then stays.
    previous = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, stop if previous == signal.SIG_DFL else previous)
    try:
        client = await connecting
    except asyncio.CancelledError:
        if stopped:
            return
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    async with client:
        if not stopped:
            await work_with(client)


async def _connect(url: str, queue: str) -> Client:
    from queue_runtime import connect

    failed = False
    while True:
        try:
            client = await connect(url)
        except TransientError as error:
            level = logging.DEBUG if failed else logging.WARNING
            about = {"event": "worker_waiting", "queue": queue}
            text = "cannot receive from %r, and keeps trying: %s"
            _log.log(level, text, queue, error, extra=about)
            failed = True
            await asyncio.sleep(_RECONNECT_SECONDS)
        else:
            if failed:
                about = {"event": "worker_resumed", "queue": queue}
                _log.info("receiving from %r again", queue, extra=about)
            return client


async def _run(workers: Sequence[Worker]) -> None:
    """When one worker ends the others stop too, so that no queue goes unserved unnoticed."""
    failures: list[BaseException] = []

    def stop() -> None:
        for worker in workers:
            worker.stop()

    async def run(worker: Worker) -> None:
        try:
            await worker.run()
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            failures.append(error)
        stop()

    def on_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, previous)
        stop()
        _log.warning(
            "finishing the running handlers; press Ctrl-C again to cancel them",
            extra={"event": "worker_stopping"},
        )

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        async with asyncio.TaskGroup() as tasks:
            for worker in workers:
                tasks.create_task(run(worker))
    finally:
        signal.signal(signal.SIGINT, previous)
    if failures:
        raise failures[0]


def _imported(reference: str) -> Any:
    name, _, attribute = reference.partition(":")
    if not all(part.isidentifier() for part in (*name.split("."), *attribute.split("."))):
        raise Failure(f"{reference!r} is not of the form module:handler")
    sys.path.insert(0, str(absolute_path(".")))
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            hint = "; leave out the .py" if name.endswith(".py") else ""
            raise Failure(f"there is no module {name!r} here or on the path{hint}") from None
        # This is a fault in the user's own code, so they need to see where.
        traceback.print_exception(error)
        raise Failure(f"importing {name!r} raised {type(error).__name__}: {error}") from None
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise Failure(f"the module {name!r} has no {attribute!r}") from None


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return output.printable(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        # Indented, so that a message quoted in an exception cannot pass for a log line.
        lines = super().formatException(ei).split("\n")
        return "\n".join(f"  {output.printable(line)}" for line in lines)


def _set_up_logging(log_format: LogFormat, level: LogLevel) -> None:
    """Does nothing if the handler's module has set up logging itself."""
    from queue_runtime.telemetry import JsonFormatter

    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JsonFormatter() if log_format is LogFormat.JSON else text)
    logging.basicConfig(level=level.upper(), handlers=[handler])
    # Below WARNING, these libraries log each request with its headers.
    for name in ("azure", "botocore", "boto3", "urllib3", "aiosqlite", "alembic"):
        if logging.getLogger(name).level == logging.NOTSET:
            logging.getLogger(name).setLevel(logging.WARNING)


def _serve_metrics(host: str, port: int) -> None:
    from prometheus_client import start_http_server

    try:
        start_http_server(port, host)
    except OSError as error:
        raise Failure(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
