"""A client's connection: it opens the provider, adds middleware, and reopens after a fork.

The project's own code reaches beneath a client with `connection_of(client)`:

    connection = connection_of(client)
    provider = await connection.unencrypted()
    with connection.requests.borrow() as request:
        await provider.send(connection.full_name("orders"), messages, request)
"""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, cast

from queue_runtime._client.options import Options, resolve
from queue_runtime._client.prefetched import Prefetched
from queue_runtime._client.unawaited import Unawaited
from queue_runtime._middleware.request_ids import RequestPool
from queue_runtime._middleware.retry import UNAVAILABLE, DeadlineProvider, RetryingProvider
from queue_runtime._model.arguments import Settlement, Source
from queue_runtime._model.capabilities import Capabilities
from queue_runtime._model.clock import Clock, SystemClock
from queue_runtime._model.definitions import checked_queue_name
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime._providers.protocol import OpenProvider, Provider
from queue_runtime._support.sdks import install_command
from queue_runtime.errors import InvalidArgument, Unsupported
from queue_runtime.telemetry import tracing_is_on

if TYPE_CHECKING:
    from queue_runtime._crypto.config import CryptoConfig
    from queue_runtime._crypto.provider import EncryptingProvider

# The broker keeps the whole contract itself. Ignoring `state` there lets a program that needs it
# on SQS run unchanged.
BROKER_SCHEMES = ("memory", "sqlite", "postgresql", "postgres", "http", "https")

_connections: weakref.WeakSet[Connection] = weakref.WeakSet()

# Finalising an inherited connection could close it for the parent too, so none is ever freed.
_inherited: list[object] = []


class Connection:
    capabilities: Capabilities

    def __init__(self, options: Options, crypto: CryptoConfig | None) -> None:
        self.options = options
        self.prefix = options.prefix
        self.crypto = crypto
        self.on_broker = options.scheme in BROKER_SCHEMES
        self.clock: Clock = options.provider.clock or SystemClock()
        self.closed = False
        self._reset()
        _connections.add(self)

    def _reset(self) -> None:
        self.requests = RequestPool()
        self.unawaited = Unawaited(self.settle, self.clock)
        self.prefetched: set[Prefetched] = set()
        self.retrying: RetryingProvider | None = None
        self._outermost: Provider | None = None
        self._traced: Provider | None = None
        self._opening = asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop that every call must run on, once one has been made."""
        return self._loop

    def full_name(self, queue: object) -> str:
        """The name that the provider knows the queue by."""
        name = checked_queue_name(queue)
        return checked_queue_name(self.prefix + name) if self.prefix else name

    async def provider(self) -> Provider:
        """The provider as the application uses it, with encryption and tracing if they are on."""
        if asyncio.get_running_loop() is not self._loop:
            self._bind_to_loop()
        provider = self._outermost or await self._open()
        if not tracing_is_on():
            return provider
        if self._traced is None:
            from queue_runtime._middleware.tracing import TracingProvider

            self._traced = TracingProvider(provider, self.options.scheme)
        return self._traced

    async def unencrypted(self) -> RetryingProvider:
        """The provider with retries but no encryption or tracing. Its `inner` has no retries."""
        await self.provider()
        assert self.retrying is not None
        return self.retrying

    async def settle(
        self, source: Source, messages: Sequence[ReceivedMessage], settlement: Settlement
    ) -> None:
        provider = await self.provider()
        with self.requests.borrow() as request:
            await provider.settle(source, messages, settlement, request)

    async def check_crypto(self) -> None:
        """Raise if encryption is on and its keys or nonces are unavailable."""
        if self.crypto is not None and self._outermost is not None:
            await cast("EncryptingProvider", self._outermost).check_stores()

    async def finish_settling(self) -> None:
        """Confirm unawaited completions and release prefetched messages. Failures are logged."""
        await self.unawaited.flush_before_exit()
        if self.prefetched:
            await asyncio.gather(*(each.try_to_release() for each in self.prefetched.copy()))

    async def close(self) -> None:
        self.closed = self.unawaited.closed = True
        try:
            await self.finish_settling()
        finally:
            async with self._opening:
                provider, self._outermost, self.retrying = self._outermost, None, None
                if provider is not None:
                    await provider.close()

    def _bind_to_loop(self) -> None:
        # A connection waits on the loop that opened it, so a call from another would never return.
        if self._loop is not None:
            raise InvalidArgument(
                "this client belongs to another event loop: connect in this one, or use qr.sync"
            )
        self._loop = asyncio.get_running_loop()

    async def _open(self) -> Provider:
        async with self._opening:
            if self.closed:
                raise InvalidArgument("the client is closed")
            if self._outermost is None:
                inner = await _open_with_retries(self.options)
                retrying = self._with_retries(inner)
                try:
                    self._outermost = self._with_encryption(retrying)
                except BaseException:
                    await inner.close()
                    raise
                self.retrying = retrying
                self.capabilities = self._outermost.capabilities
            return self._outermost

    def _with_retries(self, provider: Provider) -> RetryingProvider:
        options = self.options
        if options.deadline is None:
            return RetryingProvider(provider, options.retry, options.circuit_breaker)
        return DeadlineProvider(provider, options.retry, options.circuit_breaker, options.deadline)

    def _with_encryption(self, provider: Provider) -> Provider:
        if self.crypto is None:
            return provider
        from queue_runtime._crypto.provider import EncryptingProvider

        return EncryptingProvider(provider, self.crypto, self.clock)


async def _open_with_retries(options: Options) -> Provider:
    for failures in range(1, options.retry.max_attempts):
        try:
            return await _open_provider(options)
        except UNAVAILABLE:
            await asyncio.sleep(options.retry.delay(failures))
    return await _open_provider(options)


async def _open_provider(options: Options) -> Provider:
    open_provider = _opener(options.scheme)
    if options.state is None or options.scheme in BROKER_SCHEMES:
        return await open_provider(options.url, options.provider)
    state = await _open_state(options.state, options)
    try:
        return await open_provider(options.url, replace(options.provider, state=state))
    except BaseException:
        await state.close()
        raise


async def _open_state(url: str, main: Options) -> Provider:
    options = resolve(
        url,
        timeout=main.provider.operation_timeout,
        connect_timeout=main.provider.connect_timeout,
        clock=main.provider.clock,
    )
    if options.scheme not in BROKER_SCHEMES:
        raise InvalidArgument("state must be the URL of a broker: a database or a server")
    return await _opener(options.scheme)(options.url, options.provider)


@cache
def _opener(scheme: str) -> OpenProvider:
    from importlib.metadata import entry_points

    known = entry_points(group="queue_runtime.providers")
    if scheme not in known.names:
        schemes = ", ".join(sorted(known.names))
        raise InvalidArgument(f"no provider handles {scheme}:// URLs; the schemes are {schemes}")
    try:
        opener: OpenProvider = known[scheme].load()
    except ModuleNotFoundError as error:
        extra = {"sqs": "aws", "servicebus": "azure"}.get(scheme)
        hint = f": {install_command(extra)}" if extra else ""
        raise Unsupported(f"{scheme}:// needs the module {error.name}{hint}") from error
    return opener


def _forget_inherited_providers() -> None:
    for connection in _connections:
        _inherited.append((connection._outermost, connection.unawaited))
        connection._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited_providers)
