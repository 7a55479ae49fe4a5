"""The body of a `$management` request, with each value's type checked as it is read."""

from typing import Any, TypeVar
from uuid import UUID

from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.types import Array
from queue_runtime_broker.frontends.servicebus.errors import ARGUMENT_ERROR

T = TypeVar("T")


class Arguments:
    def __init__(self, given: Any) -> None:
        if not isinstance(given, dict):
            raise AmqpError(ARGUMENT_ERROR, "a request's body must be a map")
        self._given = given

    def optional(self, name: str, kind: type[T]) -> T | None:
        value = self._given.get(name)
        return None if value is None else self._checked(name, value, kind)

    def required(self, name: str, kind: type[T]) -> T:
        return self._checked(name, self._given.get(name), kind)

    def several(self, name: str, kind: type[T]) -> list[T]:
        value = self._given.get(name)
        items = value.items if isinstance(value, Array) else self._checked(name, value, list)
        return [self._checked(name, item, kind) for item in items]

    def lock_tokens(self) -> list[bytes]:
        return [token.bytes_le for token in self.several("lock-tokens", UUID)]

    def _checked(self, name: str, value: Any, kind: type[T]) -> T:
        if not isinstance(value, kind):
            raise AmqpError(ARGUMENT_ERROR, f"{name!r} is missing, or has the wrong type")
        # The engine takes plain values, not the subclasses that stand for AMQP's types.
        plain: Any = int(value) if isinstance(value, int) else value
        return str(plain) if kind is str else plain  # type: ignore[return-value]
