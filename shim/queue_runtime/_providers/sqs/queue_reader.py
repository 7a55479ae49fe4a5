"""Reading a queue in order to migrate its messages.

An ordinary receiver gets one message of a session at a time, and none that is not due, has
expired or has used up its deliveries. This reader gets all of them, ten at a time.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, Self

from queue_runtime._protocols.sqs import limits
from queue_runtime._providers.migration import LockedMessage
from queue_runtime._providers.outcomes import raise_failures
from queue_runtime._providers.sqs import layout
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.arrivals import Arrival, transfer_lock_seconds
from queue_runtime._providers.sqs.catalog import Catalog
from queue_runtime._providers.sqs.failures import AccessDenied
from queue_runtime._providers.sqs.layout import LIMIT_TAG, Queue
from queue_runtime._providers.sqs.polling import Poller
from queue_runtime.errors import QueueError


class SqsQueueReader:
    """A `QueueReader`. The receipt of each message is its queue's URL and its `Arrival`."""

    def __init__(self, api: Api, catalog: Catalog, poller: Poller, queue: Queue) -> None:
        self._api = api
        self._catalog = catalog
        self._poller = poller
        self._queue = queue
        self.definition = queue.unlifted
        self.limit_was_lifted = queue.lifted_from is not None
        self.lock_seconds = transfer_lock_seconds(queue.definition.lock_duration)
        self.shares_dead_letters_with: Sequence[str] = ()
        self.dead_letter_queue = queue.dead_letter_url and layout.name_in(queue.dead_letter_url)
        self.lacks_its_state = False
        self._holds_dead_letters = False
        self._lifted_from: int | None = queue.lifted_from
        self._is_marked = False

    @classmethod
    async def open(cls, api: Api, catalog: Catalog, poller: Poller, name: str) -> Self:
        queue = await catalog.get(name)
        reader = cls(api, catalog, poller, queue)
        policy = await reader._policy()
        at_maximum = queue.definition.max_delivery_count == limits.MAX_RECEIVE_COUNT
        with contextlib.suppress(AccessDenied):
            sources = await reader._call("list_dead_letter_source_queues")
            reader._holds_dead_letters = bool(sources.get("queueUrls"))
        # Only a queue made with `state` has a lower limit in its tag than in its redrive policy.
        count = int(policy.get("maxReceiveCount", 0))
        reader.lacks_its_state = count == limits.MAX_RECEIVE_COUNT and not at_maximum
        if queue.dead_letter_url is not None:
            reader.shares_dead_letters_with = await catalog.others_sharing_dead_letters(queue)
        return reader

    async def mark(self) -> None:
        """SQS redrives a message only when it is next received, so a later lift still saves it."""
        if own := self._liftable_limit():
            await self._call("tag_queue", Tags={LIMIT_TAG: str(own)})
            self._is_marked = True

    async def lift_limit(self) -> None:
        if (own := self._liftable_limit()) and (policy := await self._policy()):
            await self._call("tag_queue", Tags={LIMIT_TAG: str(own)})
            self._lifted_from = own
            await self._set_limit(policy, limits.MAX_RECEIVE_COUNT)

    async def restore_limit(self) -> None:
        """The attributes that are read can be a minute old, so the tag says whether to write."""
        if (own := self._lifted_from) is not None:
            policy = await self._policy()
            # Any other count is one that the queue's owner has set since.
            if int(policy.get("maxReceiveCount", 0)) in (own, limits.MAX_RECEIVE_COUNT):
                await self._set_limit(policy, own)
        if own is not None or self._is_marked:
            await self._call("untag_queue", TagKeys=[LIMIT_TAG])
        self._lifted_from, self._is_marked = None, False

    async def receive(self, most: int, wait: float, dead_letters: bool) -> list[LockedMessage]:
        url = self._queue.dead_letter_url if dead_letters else self._queue.url
        if url is None:
            return []
        arrivals = await self._poller.poll(url, most, wait, self.lock_seconds)
        return [self._locked(url, arrival, dead_letters) for arrival in arrivals]

    async def complete(self, batch: Sequence[LockedMessage]) -> None:
        url, arrivals = _receipts(batch)
        await self._each("delete_message", url, [a.handle for a in arrivals], "deleted")

    async def renew(self, batch: Sequence[LockedMessage]) -> None:
        url, arrivals = _receipts(batch)
        started = self._api.clock.uptime()
        entries = [arrival.hide_for(self.lock_seconds) for arrival in arrivals]
        await self._each("change_message_visibility", url, entries, "renewed")
        for arrival in arrivals:
            arrival.deadline = started + self.lock_seconds

    async def release(self, batch: Sequence[LockedMessage]) -> None:
        await self._poller.give_back(*_receipts(batch))

    def _liftable_limit(self) -> int | None:
        """A queue made with `state` has the highest count already, and must keep it."""
        own = self.definition.max_delivery_count
        return own if own and own < limits.MAX_RECEIVE_COUNT and not self.lacks_its_state else None

    def _locked(self, url: str, arrival: Arrival, dead: bool) -> LockedMessage:
        dead = dead or not arrival.readable
        if not dead:
            arrival.reset_if_redriven()
        message = arrival.whole(self.definition, dead=dead)
        if self._holds_dead_letters and not dead:
            message.dead_letter_reason = arrival.fields.reason
            message.dead_letter_description = arrival.fields.description
        return LockedMessage(
            message,
            stored_id=arrival.fields.relay or arrival.sqs_id,
            dead_letter=dead,
            due=0 if self._queue.fifo else arrival.fields.due or 0,
            receipt=(url, arrival),
        )

    async def _each(self, action: str, url: str, entries: list[dict[str, Any]], verb: str) -> None:
        replies = await self._api.each(action, url, entries)
        raise_failures([r if isinstance(r, QueueError) else None for r in replies], verb)

    async def _policy(self) -> dict[str, Any]:
        reply = await self._call("get_queue_attributes", AttributeNames=["All"])
        return layout.redrive_policy(reply.get("Attributes", {}))

    async def _set_limit(self, policy: dict[str, Any], count: int) -> None:
        text = json.dumps(policy | {"maxReceiveCount": count})
        await self._call("set_queue_attributes", Attributes={"RedrivePolicy": text})
        await self._catalog.get(self._queue.definition.name)

    async def _call(self, action: str, **parameters: Any) -> dict[str, Any]:
        return await self._api.call(action, QueueUrl=self._queue.url, **parameters)


def _receipts(batch: Sequence[LockedMessage]) -> tuple[str, list[Arrival]]:
    urls, arrivals = zip(*(locked.receipt for locked in batch), strict=True)
    return urls[0], list(arrivals)
