"""What a held session and its streams share, so that the session stays in order."""

from collections.abc import Callable

from queue_runtime._client.connection import Connection
from queue_runtime._client.prefetched import Prefetched
from queue_runtime._client.unawaited import Failures
from queue_runtime._model.arguments import Action, Settlement, Source
from queue_runtime.errors import SessionLockLost


class SessionProgress:
    def __init__(self, connection: Connection, source: Source) -> None:
        self.prefetched = Prefetched(connection.settle, source, connection.prefetched)
        self.failures = Failures()
        self.closing = False
        self.on_closing: list[Callable[[], None]] = []
        self._connection = connection
        self._source = source
        self._failures_raised = 0

    async def before_receiving(self) -> None:
        if not self._connection.on_broker:
            await self._connection.unawaited.flush(self._source)
        self.raise_failures()
        if self.prefetched.messages or self.prefetched.stale:
            await self.prefetched.release()

    async def before_settling(self) -> None:
        await self._connection.unawaited.flush(self._source)
        self.raise_failures()

    def after_settling(self, settlement: Settlement) -> None:
        # The message may be first in line again, or its session may have halted.
        if settlement.action is not Action.COMPLETE:
            self.prefetched.stale = True

    async def before_closing(self, *, failed: bool) -> None:
        await self._connection.unawaited.flush(self._source)
        self.closing = True
        for callback in self.on_closing:
            callback()
        if failed:  # Closing would use up a delivery of messages that nobody has seen.
            await self.prefetched.try_to_release()

    def raise_failures(self, *, again: bool = True) -> None:
        """After a failed completion it can only be closed, which puts that message first again."""
        count = self.failures.count
        if count > (0 if again else self._failures_raised):
            self._connection.unawaited.reported(count - self._failures_raised)
            self._failures_raised = count
            raise SessionLockLost(
                f"the session cannot go on, because {self.failures}"
            ) from self.failures.first
