"""What SQS does in the same way with and without `state`."""

import contextlib

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._model.queue_details import QueueDetails
from queue_runtime._protocols.sqs import limits
from queue_runtime._providers.outcomes import raise_failures
from queue_runtime._providers.protocol import Provider
from queue_runtime._providers.sqs import queue_details
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.catalog import Catalog
from queue_runtime._providers.sqs.failures import AccessDenied, PurgedRecently
from queue_runtime._providers.sqs.layout import Queue
from queue_runtime._providers.sqs.polling import Poller
from queue_runtime._providers.sqs.sending import Sender
from queue_runtime.errors import Unsupported

SEARCH_SECONDS = 5
"""How long past its `wait` a receive goes on while SQS hands over messages it cannot use."""


class SqsBase(Provider):
    def __init__(self, api: Api, *, has_state: bool) -> None:
        self._api = api
        self._now = api.clock.now
        self._uptime = api.clock.uptime
        self._catalog = Catalog(api, has_state=has_state)
        self._sender = Sender(api)
        self._poller = Poller(api, self._uptime)

    async def get_queue(self, queue: str) -> QueueDefinition:
        return (await self._catalog.get(queue)).definition

    async def get_queue_details(self, queue: str) -> QueueDetails:
        return await queue_details.read(self._api, self._catalog, queue)

    async def create_queue_with_details(
        self, definition: QueueDefinition, details: QueueDetails
    ) -> None:
        await queue_details.create(self._catalog, definition, details)

    async def list_queues(self) -> list[QueueDefinition]:
        return await self._catalog.definitions()

    async def ping(self) -> None:
        with contextlib.suppress(AccessDenied):
            await self._api.call("list_queues", MaxResults=1)

    async def close(self) -> None:
        try:
            await self._poller.close()
        finally:
            self._api.close()

    async def _own_dead_letters(self, queue: Queue) -> str:
        """For calls that take every dead letter, which must not take another queue's."""
        if others := await self._catalog.others_sharing_dead_letters(queue):
            raise Unsupported(
                f"queue {queue.definition.name!r} shares its dead-letter queue with {others[0]!r}: "
                "give it one of its own, or use that queue by its name"
            )
        return queue.require_dead_letters()

    async def _purge(self, url: str) -> None:
        try:
            await self._api.call("purge_queue", QueueUrl=url)
        except PurgedRecently:
            await self._delete_visible(url)
        self._poller.forget(url)

    async def _delete_visible(self, url: str) -> None:
        started = self._now()
        while arrivals := await self._poller.poll(url, limits.BATCH_ENTRIES, 1, 30):
            old = [arrival for arrival in arrivals if arrival.sent_at <= started]
            self._poller.put_back(url, [arrival for arrival in arrivals if arrival not in old])
            if not old:
                return
            replies = await self._api.each("delete_message", url, [a.handle for a in old])
            raise_failures([None if isinstance(r, dict) else r for r in replies], "purged")
