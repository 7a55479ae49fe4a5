"""Finding, making and removing queues."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from queue_runtime._model.definitions import QueueDefinition, QueueStats, differences_from
from queue_runtime._model.limits import DEFAULT_QUEUE_MESSAGES
from queue_runtime._protocols.sqs import limits
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX, MAX_QUEUE_NAME_LENGTH
from queue_runtime._providers.sqs import capabilities, layout
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.failures import AccessDenied
from queue_runtime._providers.sqs.layout import Queue
from queue_runtime.errors import (
    InvalidArgument,
    QueueExists,
    QueueNotFound,
    Throttled,
    Unauthorized,
    Unsupported,
)

CACHE_SECONDS = 60
_COUNTS = [f"ApproximateNumberOfMessages{kind}" for kind in ("", "NotVisible", "Delayed")]

log = logging.getLogger("queue_runtime.sqs")


def require_possible_without_state(definition: QueueDefinition) -> None:
    window = definition.duplicate_window
    if window is not None and not (
        definition.sessions and window == limits.DUPLICATE_WINDOW_SECONDS
    ):
        capabilities.DIRECT.require("duplicate_window")


class Extras(NamedTuple):
    """What a migration gives a new queue, beyond its definition."""

    attributes: Mapping[str, str] = {}
    tags: Mapping[str, str] = {}
    dead_letter_url: str | None = None
    plain: bool = False
    """Whether to make it as boto3 would, without this library's tag and dead-letter queue."""


_NO_EXTRAS = Extras()


class Catalog:
    def __init__(self, api: Api, *, has_state: bool) -> None:
        self._api = api
        self._has_state = has_state
        self._cache: dict[str, tuple[float, Queue]] = {}
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._adopted: set[str] = set()
        """URLs of FIFO queues that this client has created or listed without their suffix."""
        api.on_missing_queue = self._forget

    async def find(self, name: str) -> Queue:
        """The queue as it was at most `CACHE_SECONDS` ago."""
        if queue := self._cached(name):
            return queue
        async with self._loading.setdefault(name, asyncio.Lock()):
            return self._cached(name) or await self._load(name)

    async def get(self, name: str) -> Queue:
        """The queue as it is now."""
        queue = await self._load(name)
        if not queue.described:
            raise Unauthorized(f"reading the definition of {name!r} needs sqs:GetQueueAttributes")
        return queue

    def require_meant(self, queue: Queue) -> Queue:
        """Let a destructive call reach `orders.fifo` as `orders` only if it is known as that."""
        name, sqs_name = queue.definition.name, layout.name_in(queue.url)
        made_so = queue.tag not in (None, layout.DEAD_LETTERS_TAG) and not queue.whole_name
        if name == sqs_name or made_so or queue.url in self._adopted:
            return queue
        raise QueueNotFound(
            f"there is no queue {name!r}; if you mean {sqs_name!r}, give its whole name"
        )

    async def find_to_change(self, name: str) -> Queue:
        return self.require_meant(await self._load(name))

    async def definitions(self) -> list[QueueDefinition]:
        urls = {layout.name_in(url): url for url in await self._all_urls()}

        async def describe(sqs_name: str) -> Queue | None:
            short = sqs_name.removesuffix(FIFO_SUFFIX)
            try:
                queue = await self._describe(sqs_name, urls[sqs_name])
            except (QueueNotFound, Unsupported) as error:
                log.warning("left %s out of the list: %s", sqs_name, error)
                return None
            if short in urls or queue.whole_name:
                return queue
            self._adopt(queue)
            return replace(queue, definition=replace(queue.definition, name=short))

        queues = [q for q in await asyncio.gather(*map(describe, urls)) if q and q.described]
        dead_letters = {queue.dead_letter_url for queue in queues}
        listed = [
            queue.definition
            for queue in queues
            if queue.url not in dead_letters and queue.tag != layout.DEAD_LETTERS_TAG
        ]
        return sorted(listed, key=lambda definition: definition.name)

    async def create(self, definition: QueueDefinition, extras: Extras = _NO_EXTRAS) -> None:
        self._require_possible(definition)
        sqs_name = layout.new_name(definition)
        try:
            existing = await self._load(definition.name)
        except QueueNotFound:
            try:
                await self._make(definition, sqs_name, extras)
                existing = await self._load(definition.name)
            except QueueNotFound as error:
                # SQS may take a second to show a new queue, and a repeat carries on from here.
                raise Throttled(f"SQS does not show the new queue yet: {error}") from error
        if not extras.plain:
            _require_same(existing, definition)
        if definition.name != sqs_name:
            self._adopt(existing)

    def _adopt(self, queue: Queue) -> None:
        if queue.tag is None or queue.whole_name:
            self._adopted.add(queue.url)

    async def update(self, definition: QueueDefinition) -> None:
        self._require_possible(definition)
        queue = await self.get(definition.name)
        # A definition with sessions can only mean the FIFO queue, whoever made it.
        if queue.whole_name:
            self.require_meant(queue)
        if queue.fifo != definition.sessions:
            raise InvalidArgument(f"sessions cannot be turned on or off for {definition.name!r}")
        dead_letter_url = queue.dead_letter_url or await self._make_dead_letters(
            layout.name_in(queue.url)
        )
        attributes, tags = await self._settings(definition, dead_letter_url)
        if queue.tag is None and definition.name.endswith(FIFO_SUFFIX):
            tags |= layout.WHOLE_NAME_TAG
        if definition.max_message_bytes > queue.wire_bytes:
            attributes["MaximumMessageSize"] = str(limits.MESSAGE_BYTES)
        try:
            await self._api.call("set_queue_attributes", QueueUrl=queue.url, Attributes=attributes)
            await self._api.call("tag_queue", QueueUrl=queue.url, Tags=tags)
        finally:
            self._forget(queue.url)

    async def delete(self, queue: Queue) -> None:
        """Also delete its dead-letter queue, unless someone else made it or it is shared."""
        await self._protect_namesake(queue)
        dead_letters = queue.dead_letter_url
        # The queue goes last, so that a retry still finds it.
        if (
            dead_letters is not None
            and await self._tag(dead_letters) == layout.DEAD_LETTERS_TAG
            and not await self.others_sharing_dead_letters(queue)
        ):
            await self._api.call("delete_queue", QueueUrl=dead_letters)
        await self._api.call("delete_queue", QueueUrl=queue.url)
        self._forget(queue.url)
        self._adopted.discard(queue.url)

    async def _protect_namesake(self, queue: Queue) -> None:
        """Tag `orders.fifo`, so that a repeated delete of `orders` does not delete it too."""
        for sqs_name in layout.possible_names(layout.name_in(queue.url))[1:]:
            # Credentials that may not see or tag the FIFO queue can still delete their own queue.
            with contextlib.suppress(AccessDenied, QueueNotFound):
                if url := await self._url(sqs_name):
                    self._adopted.discard(url)
                    await self._api.call("tag_queue", QueueUrl=url, Tags=layout.WHOLE_NAME_TAG)

    async def stats(self, name: str) -> QueueStats:
        queue = await self.find(name)
        active, locked, scheduled = await self.counts(queue.url)
        dead = sum(await self.counts(queue.dead_letter_url)) if queue.dead_letter_url else 0
        return QueueStats(active, locked, scheduled, 0, dead, None if queue.fifo else 0)

    async def counts(self, url: str) -> list[int]:
        """The numbers of visible, in-flight and delayed messages."""
        attributes = await self._attributes(url, _COUNTS)
        return [int(attributes.get(name, 0)) for name in _COUNTS]

    async def others_sharing_dead_letters(self, queue: Queue) -> list[str]:
        reply = await self._api.call(
            "list_dead_letter_source_queues", QueueUrl=queue.require_dead_letters()
        )
        names = {layout.name_in(url) for url in reply.get("queueUrls", ())}
        return sorted(names - {layout.name_in(queue.url)})

    def _require_possible(self, definition: QueueDefinition) -> None:
        if definition.max_bytes is not None or definition.max_messages != DEFAULT_QUEUE_MESSAGES:
            capabilities.DIRECT.require("queue_limits")
        if definition.halt_sessions:
            capabilities.DIRECT.require("halt_sessions")
        if definition.max_message_bytes > limits.MESSAGE_BYTES:
            raise Unsupported(
                f"max_message_bytes is at most {limits.MESSAGE_BYTES:,} on SQS: "
                "keep larger bodies elsewhere and send a reference, or use the broker"
            )
        if not self._has_state:
            require_possible_without_state(definition)

    async def _make(self, definition: QueueDefinition, sqs_name: str, extras: Extras) -> None:
        dead_letter_url = extras.dead_letter_url
        if dead_letter_url is None and not extras.plain:
            dead_letter_url = await self._make_dead_letters(sqs_name)
        attributes, tags = await self._settings(definition, dead_letter_url)
        attributes = {name: value for name, value in attributes.items() if value}
        attributes |= layout.dead_letter_attributes(definition.sessions)
        if definition.name.endswith(FIFO_SUFFIX):
            tags |= layout.WHOLE_NAME_TAG
        attributes |= extras.attributes
        tags = {**({} if extras.plain else tags), **extras.tags}
        # If another client got there first, the caller compares the two definitions.
        with contextlib.suppress(QueueExists):
            await self._api.call(
                "create_queue", QueueName=sqs_name, Attributes=attributes, tags=tags
            )

    async def _make_dead_letters(self, sqs_name: str) -> str:
        name = layout.dead_letter_name(sqs_name)
        if len(name) > MAX_QUEUE_NAME_LENGTH:
            raise InvalidArgument(
                f"the queue name is too long: its dead-letter queue {name!r} "
                f"would be over SQS's {MAX_QUEUE_NAME_LENGTH} characters"
            )
        if (url := await self._url(name)) is None:
            reply = await self._api.call(
                "create_queue",
                QueueName=name,
                Attributes=layout.dead_letter_attributes(name.endswith(FIFO_SUFFIX)),
                tags={layout.TAG: layout.DEAD_LETTERS_TAG},
            )
            return str(reply["QueueUrl"])
        if await self._tag(url) not in (None, layout.DEAD_LETTERS_TAG):
            raise QueueExists(f"{name!r} is a queue of its own, so it cannot hold dead letters")
        return url

    async def _settings(
        self, definition: QueueDefinition, dead_letter_url: str | None
    ) -> tuple[dict[str, str], dict[str, str]]:
        """The attributes and tags that store `definition`."""
        count = definition.max_delivery_count
        if count is not None and count > limits.MAX_RECEIVE_COUNT:
            count = None
        elif count is not None and self._has_state:
            # SQS counts moves to the state broker, which are not deliveries.
            count = limits.MAX_RECEIVE_COUNT
        arn = ""
        if dead_letter_url is not None:
            arn = (await self._attributes(dead_letter_url, ["QueueArn"]))["QueueArn"]
        tags = {layout.TAG: layout.tag_for(definition, count)}
        return layout.lock_attributes(definition, arn, count), tags

    def _cached(self, name: str) -> Queue | None:
        until, queue = self._cache.get(name, (0, None))
        return queue if time.monotonic() < until else None

    def _forget(self, url: str) -> None:
        for name, (_, queue) in list(self._cache.items()):
            if url in (queue.url, queue.dead_letter_url):
                del self._cache[name]

    async def _load(self, name: str) -> Queue:
        for sqs_name in layout.possible_names(name):
            if url := await self._url(sqs_name):
                queue = await self._describe(name, url)
                self._cache[name] = time.monotonic() + CACHE_SECONDS, queue
                return queue
        self._cache.pop(name, None)
        raise QueueNotFound(f"SQS has no queue named {name!r} that these credentials can see")

    async def _describe(self, name: str, url: str) -> Queue:
        sqs_name = layout.name_in(url)
        try:
            attributes = await self._attributes(url, ["All"])
        except AccessDenied:
            attributes = {}
        tags = await self._tags(url)
        tag = tags.get(layout.TAG)
        dead_letter_url = None
        target = layout.redrive_policy(attributes).get("deadLetterTargetArn")
        if target or tag not in (None, layout.DEAD_LETTERS_TAG):
            target = target.rpartition(":")[2] if target else layout.dead_letter_name(sqs_name)
            with contextlib.suppress(AccessDenied):
                dead_letter_url = await self._url(target)
        return Queue(
            layout.definition_of(name, sqs_name.endswith(FIFO_SUFFIX), attributes, tag),
            url,
            dead_letter_url,
            int(attributes.get("MaximumMessageSize", limits.MESSAGE_BYTES)),
            tag,
            described=bool(attributes),
            whole_name=layout.WHOLE_NAME_TAG.items() <= tags.items(),
            lifted_from=layout.lifted_from(tags),
        )

    async def _url(self, sqs_name: str) -> str | None:
        try:
            return str((await self._api.call("get_queue_url", QueueName=sqs_name))["QueueUrl"])
        except QueueNotFound:
            return None

    async def _all_urls(self) -> list[str]:
        urls: list[str] = []
        page: dict[str, str] = {}
        while True:
            reply = await self._api.call("list_queues", MaxResults=1000, **page)
            urls += reply.get("QueueUrls", ())
            if not reply.get("NextToken"):
                return urls
            page = {"NextToken": reply["NextToken"]}

    async def _attributes(self, url: str, names: list[str]) -> dict[str, str]:
        reply = await self._api.call("get_queue_attributes", QueueUrl=url, AttributeNames=names)
        return dict(reply.get("Attributes", {}))

    async def _tag(self, url: str) -> str | None:
        return (await self._tags(url)).get(layout.TAG)

    async def _tags(self, url: str) -> dict[str, str]:
        try:
            reply = await self._api.call("list_queue_tags", QueueUrl=url)
        except AccessDenied:
            log.warning(
                "without sqs:ListQueueTags, any ttl or duplicate_window of %s is not applied",
                layout.name_in(url),
            )
            return {}
        return dict(reply.get("Tags", {}))


def _require_same(existing: Queue, wanted: QueueDefinition) -> None:
    differences = differences_from(wanted, existing.unlifted)
    if existing.tag == layout.DEAD_LETTERS_TAG:
        raise QueueExists(f"{wanted.name!r} holds another queue's dead letters")
    if differences and (existing.tag is not None or existing.fifo != wanted.sessions):
        raise QueueExists(f"queue {wanted.name!r} exists with another definition: {differences}")
    if differences:
        log.warning("adopted %s as it is (%s); update_queue changes it", wanted.name, differences)
