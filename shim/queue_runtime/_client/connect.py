"""`connect`, which opens a client."""

from __future__ import annotations

from collections.abc import Coroutine, Generator
from typing import TYPE_CHECKING, Any, Literal

from queue_runtime._client.client import Client
from queue_runtime._client.connection import Connection
from queue_runtime._client.options import Tls, resolve
from queue_runtime._model.clock import Clock
from queue_runtime._model.resilience import CircuitBreaker, RetryPolicy
from queue_runtime._model.validation import Duration
from queue_runtime._support.environment import own_variables
from queue_runtime.errors import InvalidArgument

if TYPE_CHECKING:
    from queue_runtime._crypto.config import CryptoConfig


class Connecting(Coroutine[Any, Any, Client]):
    """A coroutine that returns a client, and that `async with` also accepts."""

    def __init__(self, opening: Coroutine[Any, Any, Client]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, Client]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Client:
        self._client = await self._opening
        return self._client

    async def __aexit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        await self._client.__aexit__(kind)


def connect(
    url: str | None = None,
    *,
    prefix: str | None = None,
    state: str | None = None,
    crypto: CryptoConfig | Literal[False] | None = None,
    retry: RetryPolicy | Literal[False] | None = None,
    circuit_breaker: CircuitBreaker | Literal[False] | None = None,
    timeout: Duration | None = None,
    connect_timeout: Duration | None = None,
    tls: Tls | None = None,
    credential: Any = None,
) -> Connecting:
    """Open a client: use with `async with`, or await it and call `close()` later.

    With no `url`, QUEUE_RUNTIME_URL is used. An option left as None is taken from the URL's
    query, else from the environment, else its default; False turns one off.
    """
    return Connecting(
        open_client(
            url,
            prefix=prefix,
            state=state,
            crypto=crypto,
            retry=retry,
            circuit_breaker=circuit_breaker,
            timeout=timeout,
            connect_timeout=connect_timeout,
            tls=tls,
            credential=credential,
        )
    )


async def open_client(
    url: str | None = None,
    *,
    clock: Clock | None = None,
    crypto: CryptoConfig | Literal[False] | None = None,
    **options: Any,
) -> Client:
    """Like `connect`, but tests can also pass a clock."""
    from queue_runtime.telemetry import multiprocess, prometheus

    multiprocess.start_if_configured()
    prometheus.register()
    connection = Connection(resolve(url, clock=clock, **options), crypto_config(crypto))
    await connection.provider()
    return Client(connection)


def crypto_config(given: object) -> CryptoConfig | None:
    if given is False:
        return None
    if given is None and not any(
        name.startswith("QUEUE_RUNTIME_CRYPTO") for name in own_variables()
    ):
        return None
    from queue_runtime._crypto.config import CryptoConfig

    if given is None:
        return CryptoConfig.from_environment()
    if not isinstance(given, CryptoConfig):
        raise InvalidArgument(f"crypto must be a CryptoConfig or False, not {type(given).__name__}")
    return given
