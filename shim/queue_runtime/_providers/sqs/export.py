"""Reading a queue in order to move its messages elsewhere.

A receiver is shown one message of a session at a time, and none that is not due, has expired or
is out of deliveries. A move takes all of them, ten at a time.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from queue_runtime._model.definitions import QueueDefinition
from queue_runtime._providers.outcomes import raise_failures
from queue_runtime._providers.sqs import layout, limits
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.arrivals import Arrival
from queue_runtime._providers.sqs.catalog import Catalog
from queue_runtime._providers.sqs.layout import Queue
from queue_runtime._providers.sqs.polling import Poller
from queue_runtime.errors import QueueError

LIMIT_TAG = "queue-runtime-max-receive-count"
"""Holds the redrive policy's own count while a move has lifted it."""

SHORTEST_HIDE_SECONDS = 2
LONGEST_HIDE_SECONDS = 30


class Outlet:
    def __init__(
        self, api: Api, catalog: Catalog, poller: Poller, ticks: Callable[[], float], queue: Queue
    ) -> None:
        self._api = api
        self._catalog = catalog
        self._poller = poller
        self._ticks = ticks
        self.queue = queue
        lock = queue.definition.lock_duration
        self.hide_seconds = min(max(lock, SHORTEST_HIDE_SECONDS), LONGEST_HIDE_SECONDS)

    async def definition(self) -> QueueDefinition:
        """As it is when no move has lifted its limit."""
        definition = self.queue.definition
        own = await self._own_limit(await self._policy())
        if own is None or definition.max_delivery_count != limits.MAX_RECEIVE_COUNT:
            return definition
        return replace(definition, max_delivery_count=own)

    async def was_made_with_state(self) -> bool:
        """Only then does the tag hold a lower limit than the redrive policy."""
        count = int((await self._policy()).get("maxReceiveCount", 0))
        return count == limits.MAX_RECEIVE_COUNT != self.queue.definition.max_delivery_count

    async def others_sharing_dead_letters(self) -> list[str]:
        if self.queue.dead_letter_url is None:
            return []
        return await self._catalog.others_sharing_dead_letters(self.queue)

    async def lift_limit(self) -> None:
        policy = await self._policy()
        if policy and (count := int(policy["maxReceiveCount"])) < limits.MAX_RECEIVE_COUNT:
            await self._call("tag_queue", Tags={LIMIT_TAG: str(count)})
            await self._set_limit(policy, limits.MAX_RECEIVE_COUNT)

    async def restore_limit(self) -> None:
        policy = await self._policy()
        if (own := await self._own_limit(policy)) is not None:
            await self._set_limit(policy, own)
            await self._call("untag_queue", TagKeys=[LIMIT_TAG])

    async def take(self, url: str, most: int, wait: float) -> list[Arrival]:
        return await self._poller.poll(url, most, wait, self.hide_seconds)

    async def delete(self, url: str, arrivals: Sequence[Arrival]) -> None:
        await self._each("delete_message", url, [a.handle for a in arrivals], "deleted")

    async def keep_hidden(self, url: str, arrivals: Sequence[Arrival]) -> None:
        started = self._ticks()
        entries = [arrival.hide_for(self.hide_seconds) for arrival in arrivals]
        await self._each("change_message_visibility", url, entries, "renewed")
        for arrival in arrivals:
            arrival.deadline = started + self.hide_seconds

    async def give_back(self, url: str, arrivals: Sequence[Arrival]) -> None:
        await self._poller.give_back(url, arrivals)

    async def _each(self, action: str, url: str, entries: list[dict[str, Any]], verb: str) -> None:
        replies = await self._api.each(action, url, entries)
        raise_failures([r if isinstance(r, QueueError) else None for r in replies], verb)

    async def _policy(self) -> dict[str, Any]:
        reply = await self._call("get_queue_attributes", AttributeNames=["All"])
        return layout.redrive_policy(reply.get("Attributes", {}))

    async def _own_limit(self, policy: dict[str, Any]) -> int | None:
        if int(policy.get("maxReceiveCount", 0)) != limits.MAX_RECEIVE_COUNT:
            return None
        text = (await self._call("list_queue_tags")).get("Tags", {}).get(LIMIT_TAG, "")
        return int(text) if text.isdecimal() and 0 < int(text) < limits.MAX_RECEIVE_COUNT else None

    async def _set_limit(self, policy: dict[str, Any], count: int) -> None:
        text = json.dumps(policy | {"maxReceiveCount": count})
        await self._call("set_queue_attributes", Attributes={"RedrivePolicy": text})
        await self._catalog.get(self.queue.definition.name)

    async def _call(self, action: str, **parameters: Any) -> dict[str, Any]:
        return await self._api.call(action, QueueUrl=self.queue.url, **parameters)
