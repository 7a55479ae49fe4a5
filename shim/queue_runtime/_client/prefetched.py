"""Messages that the client has locked, and that the application has not seen."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable

from queue_runtime._client.settling import RELEASE, Settle, settle_each
from queue_runtime._model.arguments import Source
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime._model.messages import ReceivedMessage
from queue_runtime.errors import LockLost, QueueError

log = logging.getLogger("queue_runtime.client")


class Prefetched:
    """It is among `holders` while it has any, so that closing the client can release them."""

    def __init__(self, settle: Settle, source: Source, holders: set["Prefetched"]) -> None:
        self.messages: deque[ReceivedMessage] = deque()
        self.stale = False
        """Whether they must be released, and not handed out."""
        self._settle = settle
        self._holders = holders
        self._source = source
        self._releasing = asyncio.Lock()

    def add(self, messages: Iterable[ReceivedMessage]) -> None:
        self.messages.extend(messages)
        if self.messages:
            self._holders.add(self)

    def take(self) -> ReceivedMessage:
        message = self.messages.popleft()
        if not self.messages:
            self._holders.discard(self)
        return message

    def forget(self) -> None:
        self.messages.clear()
        self.stale = False
        self._holders.discard(self)

    async def release(self) -> None:
        """If this raises in a session, they are kept, because another receive would skip them."""
        async with self._releasing:
            while batch := list(self.messages)[:MAX_BATCH_MESSAGES]:
                self.stale = True
                unsettled = await settle_each(self._settle, self._source, batch, RELEASE)
                for _, error in unsettled:
                    if not isinstance(error, LockLost):
                        if self._source.session is None:
                            self.forget()
                        raise error
                for _ in range(min(len(batch), len(self.messages))):
                    self.take()
            self.stale = False

    async def try_to_release(self) -> None:
        try:
            await self.release()
        except QueueError as error:
            log.warning(
                "could not release what was prefetched from %r, so it stays locked for now: %s",
                self._source.queue,
                error,
                extra={"event": "release_failed", "queue": self._source.queue},
            )
