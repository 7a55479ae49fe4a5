"""The base of every provider that wraps another."""

from collections.abc import Awaitable
from typing import Any

from queue_runtime._model.capabilities import Capabilities
from queue_runtime._protocols.native.operation import Arguments, Operation
from queue_runtime._providers.forwarding import ForwardingProvider
from queue_runtime._providers.migration import MigrationTraits
from queue_runtime._providers.protocol import Provider


class ProviderWrapper(ForwardingProvider):
    """Passes every operation on to `inner`. A subclass overrides those that it adds to."""

    def __init__(self, inner: Provider) -> None:
        self.inner = inner

    @property
    def capabilities(self) -> Capabilities:
        return self.inner.capabilities

    @property
    def migration_traits(self) -> MigrationTraits:
        return self.inner.migration_traits

    def forward(self, operation: Operation, arguments: Arguments) -> Awaitable[Any]:
        result: Awaitable[Any] = getattr(self.inner, operation.name)(*arguments)
        return result

    async def close(self) -> None:
        await self.inner.close()
