"""A message and a context with which to call a handler directly, with no broker or worker."""

import asyncio
from datetime import UTC, datetime
from typing import Any

from queue_runtime._client.receivers import state_bytes
from queue_runtime._client.transaction import BUFFERED, Destination
from queue_runtime._model import validation
from queue_runtime._model.messages import Message, ReceivedMessage, new_message_id
from queue_runtime._model.validation import Duration
from queue_runtime._worker.context import Context, LockLostEvent
from queue_runtime.errors import InvalidArgument

__all__ = ["FakeContext", "message"]


def message(body: bytes | str, *, delivery_count: int = 1, **fields: Any) -> ReceivedMessage:
    """A message as a handler is given it. `fields` are the arguments of `Message`."""
    sent = Message(body, **fields)
    sent.message_id = sent.message_id or new_message_id()
    return ReceivedMessage(
        **{name: getattr(sent, name) for name in Message.__dataclass_fields__},
        sequence_number=1,
        delivery_count=validation.whole_number("delivery_count", delivery_count, 1, 2**31),
        enqueued_at=datetime.now(UTC),
    )


def _result(value: object) -> Any:
    """Code on an event loop gets something to await, as an async handler does from a worker."""
    try:
        future = asyncio.get_running_loop().create_future()
    except RuntimeError:
        return value
    future.set_result(value)
    return future


class _FixedLock(LockLostEvent):
    def __init__(self, lost: bool) -> None:
        self._lost = lost

    def __bool__(self) -> bool:
        return self._lost

    def __repr__(self) -> str:
        return f"<lock_lost {self._lost}>"

    def is_set(self) -> bool:
        return self._lost

    def wait(self, timeout: Duration | None = None) -> Any:
        """Returns at once, as if the timeout had passed."""
        return _result(self._lost)


class FakeContext(Context):
    """A handler's context that records what the handler sends, and the session's `state`."""

    def __init__(
        self,
        *,
        session_id: str | None = None,
        state: bytes | str | None = None,
        lock_lost: bool = False,
        client: Any = None,
    ) -> None:
        self.state = state_bytes(state)
        self.lock_lost = _FixedLock(lock_lost)
        self._session_id = session_id
        self._client = client
        self._sent: dict[str, list[ReceivedMessage]] = {}

    @property
    def session_id(self) -> str | None:
        return self._session_id

    @property
    def client(self) -> Any:
        if self._client is None:
            raise InvalidArgument("the handler uses context.client: pass FakeContext(client=...)")
        return self._client

    def send(self, queue: Destination, message: Message | bytes | str) -> object:
        name = queue if isinstance(queue, str) else queue.name
        self._sent.setdefault(name, []).append(_as_received(message))
        return BUFFERED

    def sent(self, name: str) -> list[ReceivedMessage]:
        """What the handler has given `send` for that queue or topic."""
        return list(self._sent.get(name, ()))

    def get_state(self) -> Any:
        self._check_session()
        return _result(self.state)

    def set_state(self, state: bytes | str | None, *, with_completion: bool = False) -> Any:
        self._check_session()
        self.state = state_bytes(state)
        return _result(None)

    def _check_session(self) -> None:
        if self._session_id is None:
            raise InvalidArgument("only a session has state: pass FakeContext(session_id=...)")


def _as_received(given: Message | bytes | str) -> ReceivedMessage:
    if not isinstance(given, Message):
        return message(given)
    return message(**{name: getattr(given, name) for name in Message.__dataclass_fields__})
