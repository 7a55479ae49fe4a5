"""The base of every provider that treats most operations alike."""

from collections.abc import Awaitable, Callable
from typing import Any

from queue_runtime._protocols.native.operation import OPERATIONS, Arguments, Operation
from queue_runtime._providers.protocol import Provider


class ForwardingProvider(Provider):
    """Hands each operation to `forward`, unless a subclass has a method for it."""

    def forward(self, operation: Operation, arguments: Arguments) -> Awaitable[Any]:
        raise NotImplementedError


def _forwarding_method(operation: Operation) -> Callable[..., Awaitable[Any]]:
    count = len(operation.parameters)

    def method(self: ForwardingProvider, *arguments: Any, **keywords: Any) -> Awaitable[Any]:
        if keywords or len(arguments) != count:
            bound = operation.signature.bind(self, *arguments, **keywords)
            bound.apply_defaults()
            arguments = bound.args[1:]
        return self.forward(operation, arguments)

    return method


for _operation in OPERATIONS.values():
    setattr(ForwardingProvider, _operation.name, _forwarding_method(_operation))
