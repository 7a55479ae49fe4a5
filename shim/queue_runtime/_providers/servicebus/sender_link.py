"""One of the SDK's senders."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from queue_runtime._protocols.amqp.message import AmqpMessage
from queue_runtime._providers.servicebus.entity_connection import EntityConnection
from queue_runtime._providers.servicebus.sdk_message import ScheduledMessage, annotated

_UNUSED_TIME = datetime(1970, 1, 1, tzinfo=UTC)


class SenderLink(EntityConnection):
    max_message_bytes: int
    max_batch_bytes: int

    async def _open(self) -> None:
        await super()._open()
        self.max_batch_bytes = (await self._sdk.create_message_batch()).max_size_in_bytes
        self.max_message_bytes = self._internals.max_message_bytes or self.max_batch_bytes

    async def send(self, messages: Sequence[AmqpMessage]) -> None:
        one_or_batch = annotated(messages[0]) if len(messages) == 1 else [*map(annotated, messages)]
        await self.call(partial(self._sdk.send_messages, one_or_batch))

    async def schedule(self, messages: Sequence[AmqpMessage]) -> list[int]:
        scheduled = list(map(ScheduledMessage, messages))
        return list(await self.call(partial(self._sdk.schedule_messages, scheduled, _UNUSED_TIME)))

    async def cancel(self, numbers: Sequence[int]) -> None:
        await self.call(partial(self._sdk.cancel_scheduled_messages, list(numbers)))
