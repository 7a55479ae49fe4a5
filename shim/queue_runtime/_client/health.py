"""What `client.health()` reports."""

import asyncio
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from queue_runtime._client.connection import Connection
from queue_runtime._model.definitions import QueueStats
from queue_runtime._model.outbox_health import OutboxHealth
from queue_runtime._model.resilience import CircuitState
from queue_runtime._providers.protocol import Provider
from queue_runtime.errors import ConnectionFailed, QueueError, Unauthorized

MAX_LISTED_QUEUES = 100
_CHECKS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class QueueHealth:
    name: str
    stats: QueueStats | None
    error: str | None


@dataclass(frozen=True, slots=True)
class Resources:
    """What this process uses. Figures that the system does not offer are None."""

    memory_bytes: int | None
    cpu_seconds: float
    threads: int
    open_files: int | None
    calls_in_flight: int


@dataclass(frozen=True, slots=True)
class Health:
    """`healthy` means the provider and every checked queue answered, the breaker is not open,
    and there is no `crypto_error`.

    `latency` is the seconds the provider took to answer, and `error` says why it did not, or
    that the broker's disk is full.
    `crypto_error` says why messages cannot be sealed or verified now.
    `clock_warning` describes a step of the broker's clock in the last day. It is not a fault.
    `outbox` has the queues with messages in the outbox. Like dead letters, they are not a fault.
    """

    healthy: bool
    provider: str
    latency: float | None
    error: str | None
    circuit: CircuitState
    queues: list[QueueHealth]
    resources: Resources
    crypto_error: str | None = None
    clock_warning: str | None = None
    outbox: list[OutboxHealth] = field(default_factory=list)


async def check(connection: Connection, names: Sequence[str] | None) -> Health:
    latency = failure = clock_warning = None
    queues: list[QueueHealth] = []
    outbox: list[OutboxHealth] = []
    try:
        # The check bypasses retries and the breaker, so that it reports the present state at once.
        provider = (await connection.unencrypted()).inner
        started = time.monotonic()
        await asyncio.wait_for(provider.ping(), connection.options.provider.operation_timeout)
        latency = time.monotonic() - started
        async with asyncio.timeout(connection.options.provider.operation_timeout):
            clock_warning = await provider.clock_warning() or None
            outbox = await _outbox(provider, connection.prefix, names)
        if names is None:
            names = await _queue_names(provider, connection.prefix)
        semaphore = asyncio.Semaphore(_CHECKS_AT_ONCE)
        queues = await asyncio.gather(
            *(_check_queue(provider, connection.prefix, n, semaphore) for n in names)
        )
        await asyncio.wait_for(provider.check_room(), connection.options.provider.operation_timeout)
    except QueueError as error:
        failure = _describe(error)
    except TimeoutError:
        failure = _describe(ConnectionFailed("the provider did not answer in time"))
    circuit = connection.retrying.circuit.state if connection.retrying else CircuitState.CLOSED
    crypto_error = await _crypto_error(connection)
    faults = [failure, crypto_error, circuit is CircuitState.OPEN, *(q.error for q in queues)]
    return Health(
        healthy=not any(faults),
        provider=connection.capabilities.provider,
        latency=latency,
        error=failure,
        circuit=circuit,
        queues=queues,
        resources=_resources(connection),
        crypto_error=crypto_error,
        clock_warning=clock_warning,
        outbox=outbox,
    )


async def _crypto_error(connection: Connection) -> str | None:
    try:
        await connection.check_crypto()
    except QueueError as error:
        return _describe(error)
    return None


async def _outbox(
    provider: Provider, prefix: str, names: Sequence[str] | None
) -> list[OutboxHealth]:
    ours = [
        replace(each, queue=each.queue.removeprefix(prefix))
        for each in await provider.outbox_health()
        if each.queue.startswith(prefix)
    ]
    return [each for each in ours if names is None or each.queue in names]


async def _queue_names(provider: Provider, prefix: str) -> list[str]:
    try:
        names = sorted(definition.name for definition in await provider.list_queues())
    except Unauthorized:
        return []  # An access key that may only send or listen cannot list queues.
    ours = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return ours[:MAX_LISTED_QUEUES]


async def _check_queue(
    provider: Provider, prefix: str, name: str, semaphore: asyncio.Semaphore
) -> QueueHealth:
    async with semaphore:
        try:
            return QueueHealth(name, await provider.stats(prefix + name), None)
        except QueueError as error:
            return QueueHealth(name, None, _describe(error))


def _describe(error: QueueError) -> str:
    return f"{type(error).__name__}: {error}"


def _resources(connection: Connection) -> Resources:
    try:
        memory = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        memory = None
    try:
        open_files = len(os.listdir("/dev/fd"))
    except OSError:
        open_files = None
    return Resources(
        memory_bytes=memory,
        cpu_seconds=time.process_time(),
        threads=threading.active_count(),
        open_files=open_files,
        calls_in_flight=connection.retrying.calls_in_flight if connection.retrying else 0,
    )
