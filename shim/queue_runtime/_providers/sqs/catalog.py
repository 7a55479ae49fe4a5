"""Finding, making and removing queues."""

import contextlib
import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from queue_runtime._model.definitions import QueueDefinition, QueueStats, differences_from
from queue_runtime._model.limits import DEFAULT_QUEUE_MESSAGES
from queue_runtime._model.topics import split_subscription_path
from queue_runtime._protocols.sqs import limits
from queue_runtime._protocols.sqs.names import FIFO_SUFFIX, MAX_QUEUE_NAME_LENGTH
from queue_runtime._providers.sqs import capabilities, layout
from queue_runtime._providers.sqs.api import Api
from queue_runtime._providers.sqs.caching import Cache, TagCalls, describe_all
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

_TAG_CALLS_A_SECOND = 30
_COUNTS = [f"ApproximateNumberOfMessages{kind}" for kind in ("", "NotVisible", "Delayed")]

log = logging.getLogger("queue_runtime.sqs")


def require_possible_without_state(definition: QueueDefinition) -> None:
    window = definition.duplicate_window
    if window is not None and not (
        definition.sessions and window == limits.DUPLICATE_WINDOW_SECONDS
    ):
        capabilities.DIRECT.require("duplicate_window")


class Extras(NamedTuple):
    """What a migration or a subscription gives a new queue, beyond its definition."""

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
        self._cache = Cache(self._look_up)
        self._load = self._cache.load
        self.tag_calls = TagCalls(api, _TAG_CALLS_A_SECOND)
        self._adopted: set[str] = set()
        """URLs of FIFO queues that this client has created or listed without their suffix."""
        self._statements: dict[str, list[dict[str, Any]]] = {}
        """Those added to the policies of queues that several topics can share, by URL."""
        api.on_missing.append(self._forget)

    async def find(self, name: str) -> Queue:
        """The queue as it was about a minute ago at most."""
        return await self._cache.find(name)

    async def get(self, name: str) -> Queue:
        """The queue as it is now."""
        queue = await self._load(name)
        if not queue.described:
            raise Unauthorized(f"reading the definition of {name!r} needs sqs:GetQueueAttributes")
        return queue

    async def get_if_allowed(self, name: str) -> Queue | None:
        with contextlib.suppress(Unauthorized):
            return await self.get(name)
        return None

    async def add_to_policy(self, queue: Queue, statement: dict[str, Any]) -> None:
        """SQS may show a policy that is a minute old, so the last one written here counts too."""
        policy = json.loads(queue.attributes.get("Policy") or '{"Version": "2012-10-17"}')
        shown = policy.get("Statement", [])
        statements = shown if isinstance(shown, list) else [shown]
        for each in (*self._statements.get(queue.url, ()), statement):
            if each not in statements:
                statements.append(each)
        attributes = {"Policy": json.dumps(policy | {"Statement": statements})}
        await self._api.call("set_queue_attributes", QueueUrl=queue.url, Attributes=attributes)
        if queue.tag != layout.DEAD_LETTERS_TAG and layout.SUBSCRIPTION_TAG not in queue.tags:
            self._statements.setdefault(queue.url, []).append(statement)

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
        await self._api.require_own_account("list the queues")
        every_url = await self._api.pages("list_queues", "QueueUrls", MaxResults=1000)
        urls = {layout.name_in(url): url for url in every_url}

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

        queues = [q for q in await describe_all(describe, list(urls)) if q and q.described]
        dead_letters = {queue.dead_letter_url for queue in queues}
        listed = [
            queue.definition
            for queue in queues
            if queue.url not in dead_letters
            and queue.tag != layout.DEAD_LETTERS_TAG
            and layout.SUBSCRIPTION_TAG not in queue.tags
        ]
        return sorted(listed, key=lambda definition: definition.name)

    async def create(self, definition: QueueDefinition, extras: Extras = _NO_EXTRAS) -> None:
        self._require_possible(definition)
        sqs_name, name = layout.new_name(definition), layout.plain_name(definition.name)
        owner = extras.tags.get(layout.SUBSCRIPTION_TAG)
        if name != definition.name and owner is None:
            raise InvalidArgument(
                f"on SQS, {definition.name!r} can only be a subscription: use create_subscription"
            )
        try:
            existing = await self._load(name)
        except QueueNotFound:
            await self._api.require_own_account("create the queues")
            try:
                await self._make(definition, sqs_name, extras)
                existing = await self._load(name)
            except QueueNotFound as error:
                # SQS may take a second to show a new queue, and a repeat carries on from here.
                raise Throttled(f"SQS does not show the new queue yet: {error}") from error
        if existing.tags.get(layout.SUBSCRIPTION_TAG) != owner:
            use = "serves something else" if owner else "belongs to a subscription"
            raise QueueExists(f"SQS's queue {name!r} {use}: choose another name")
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
            layout.name_in(queue.url), queue.attributes
        )
        attributes, tags = await self._settings(definition, dead_letter_url)
        if queue.tag is None and definition.name.endswith(FIFO_SUFFIX):
            tags |= layout.WHOLE_NAME_TAG
        # A queue keeps its mode unless duplicate detection is turned on or off.
        throughput = layout.throughput_attributes(definition)
        if throughput != layout.throughput_attributes(queue.definition):
            attributes |= throughput
        if definition.max_message_bytes > queue.wire_bytes:
            attributes["MaximumMessageSize"] = str(limits.MESSAGE_BYTES)
        try:
            await self._api.call("set_queue_attributes", QueueUrl=queue.url, Attributes=attributes)
            await self.tag_calls.call("tag_queue", QueueUrl=queue.url, Tags=tags)
        finally:
            self._forget(queue.url)

    async def delete(self, queue: Queue) -> None:
        """Also delete its dead-letter queue, unless someone else made it or it is shared."""
        if layout.SUBSCRIPTION_TAG not in queue.tags:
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
        self._statements.pop(queue.url, None)

    async def _protect_namesake(self, queue: Queue) -> None:
        """Tag `orders.fifo`, so that a repeated delete of `orders` does not delete it too."""
        for sqs_name in layout.possible_names(layout.name_in(queue.url))[1:]:
            # Credentials that may not see or tag the FIFO queue can still delete their own queue.
            with contextlib.suppress(AccessDenied, QueueNotFound):
                if url := await self._url(sqs_name):
                    self._adopted.discard(url)
                    await self.tag_calls.call("tag_queue", QueueUrl=url, Tags=layout.WHOLE_NAME_TAG)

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
            dead_letter_url = await self._make_dead_letters(sqs_name, extras.attributes)
        attributes, tags = await self._settings(definition, dead_letter_url)
        attributes = {name: value for name, value in attributes.items() if value}
        attributes |= layout.base_attributes(definition.sessions)
        # Plain producers that rely on SQS's deduplication keep its scope.
        if not (extras.plain or "ContentBasedDeduplication" in extras.attributes):
            attributes |= layout.throughput_attributes(definition)
        if definition.name == sqs_name and definition.sessions:
            tags |= layout.WHOLE_NAME_TAG
        attributes |= extras.attributes
        tags = {**({} if extras.plain else tags), **extras.tags}
        # If another client got there first, the caller compares the two definitions.
        with contextlib.suppress(QueueExists):
            await self._api.call(
                "create_queue", QueueName=sqs_name, Attributes=attributes, tags=tags
            )

    async def _make_dead_letters(self, sqs_name: str, source: Mapping[str, str]) -> str:
        """`source` has the attributes of the queue whose dead letters it will hold."""
        name = layout.dead_letter_name(sqs_name)
        if len(name) > MAX_QUEUE_NAME_LENGTH:
            raise InvalidArgument(
                f"the queue name is too long: its dead-letter queue {name!r} "
                f"would be over SQS's {MAX_QUEUE_NAME_LENGTH} characters"
            )
        if (url := await self._url(name)) is None:
            await self._api.require_own_account("create the queues")
            fifo = name.endswith(FIFO_SUFFIX)
            attributes = layout.base_attributes(fifo) | layout.key_attributes(source)
            reply = await self._api.call(
                "create_queue",
                QueueName=name,
                Attributes=attributes | (layout.HIGH_THROUGHPUT if fifo else {}),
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

    def _forget(self, url: str) -> None:
        self._cache.forget(lambda _, queue: url in (queue.url, queue.dead_letter_url))

    async def _look_up(self, name: str, patient: bool) -> Queue:
        path = split_subscription_path(name)
        for sqs_name in layout.possible_names(name):
            if url := await self._url(sqs_name):
                queue = await self._describe(name, url, patient)
                if path is None or queue.may_be_subscription:
                    return queue
        self._cache.forget(lambda cached, _: cached == name)
        if path is not None:
            raise QueueNotFound(f"topic {path[0]!r} has no subscription named {path[1]!r}")
        raise QueueNotFound(f"SQS has no queue named {name!r} that these credentials can see")

    async def _describe(self, name: str, url: str, patient: bool = True) -> Queue:
        sqs_name = layout.name_in(url)
        try:
            attributes = await self._attributes(url, ["All"])
        except AccessDenied:
            attributes = {}
        readable = await self._tags(url, patient)
        tags = readable or {}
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
            attributes=attributes,
            tags=tags,
            may_be_subscription=readable is None or layout.SUBSCRIPTION_TAG in tags,
        )

    async def _url(self, sqs_name: str) -> str | None:
        owner = {"QueueOwnerAWSAccountId": self._api.owner} if self._api.owner else {}
        try:
            reply = await self._api.call("get_queue_url", QueueName=sqs_name, **owner)
            return str(reply["QueueUrl"])
        except QueueNotFound:
            return None

    async def _attributes(self, url: str, names: list[str]) -> dict[str, str]:
        reply = await self._api.call("get_queue_attributes", QueueUrl=url, AttributeNames=names)
        return dict(reply.get("Attributes", {}))

    async def _tag(self, url: str) -> str | None:
        return (await self._tags(url) or {}).get(layout.TAG)

    async def _tags(self, url: str, patient: bool = True) -> dict[str, str] | None:
        try:
            reply = await self.tag_calls.call("list_queue_tags", patient=patient, QueueUrl=url)
        except AccessDenied:
            log.warning(
                "without sqs:ListQueueTags, any ttl or duplicate_window of %s is not applied",
                layout.name_in(url),
            )
            return None
        return dict(reply.get("Tags", {}))


def _require_same(existing: Queue, wanted: QueueDefinition) -> None:
    differences = differences_from(wanted, existing.unlifted)
    if existing.tag == layout.DEAD_LETTERS_TAG:
        raise QueueExists(f"{wanted.name!r} holds another queue's dead letters")
    if differences and (existing.tag is not None or existing.fifo != wanted.sessions):
        raise QueueExists(f"queue {wanted.name!r} exists with another definition: {differences}")
    if differences:
        log.warning("adopted %s as it is (%s); update_queue changes it", wanted.name, differences)
