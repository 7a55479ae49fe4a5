"""The ATOM administration API."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from email.utils import formatdate
from typing import TypeVar
from xml.etree.ElementTree import Element

from aiohttp import web

from queue_runtime._model.definitions import checked_queue_name
from queue_runtime.errors import InvalidArgument, QueueNotFound, Unauthorized
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.core.filters.rules import Rule
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.engine import QueueInfo
from queue_runtime_broker.engine.names import Dialect
from queue_runtime_broker.frontends.common.access import ANYONE, Right, redacted
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.common.http import read_body
from queue_runtime_broker.frontends.servicebus import (
    atom,
    authorization_rules,
    entities,
    rule_xml,
    tokens,
)
from queue_runtime_broker.frontends.servicebus.addresses import TopicPath, azure_path, path_of
from queue_runtime_broker.frontends.servicebus.config import ServiceBusSection
from queue_runtime_broker.frontends.servicebus.description import (
    Description,
    QueueDescription,
    SubscriptionDescription,
    TopicDescription,
    describe,
    with_exact_durations,
)
from queue_runtime_broker.frontends.servicebus.entity_keys import EntityKeys
from queue_runtime_broker.frontends.servicebus.errors import refusal_of
from queue_runtime_broker.frontends.servicebus.rules import Rules

MAX_BODY_BYTES = 64 * 1024
MAX_PAGE = 1_000
_ENTRIES_AT_ONCE = 20

_DEFAULT_PAGE = 100
_STANDARD_KILOBYTES = 256
# Each forwarding setting, and the header that may hold a token for its target.
_TARGET_TOKENS = {
    "forward_to": "ServiceBusSupplementaryAuthorization",
    "forward_dead_lettered_messages_to": "ServiceBusDlqSupplementaryAuthorization",
}

T = TypeVar("T")
_Reply = tuple[int, Element | None]


class Administration:
    def __init__(self, context: Context, section: ServiceBusSection, keys: EntityKeys) -> None:
        self._context = context
        self._section = section
        self._keys = keys
        self._started_at = context.engine.now()

    async def handle(self, request: web.BaseRequest) -> web.Response:
        response = await self._respond(request)
        # Clients time their delays by this, and on PostgreSQL the clock is not this machine's.
        response.headers["Date"] = formatdate(self._context.engine.now() // 1000, usegmt=True)
        return response

    async def _respond(self, request: web.BaseRequest) -> web.Response:
        key = ANYONE
        try:
            path = path_of("/" + request.rel_url.raw_path.lstrip("/"))
            token = request.headers.get("Authorization", "")
            claim = await self._keys.verify(token, path)
            key = claim.key
            call = _Call(self._context, self._section, self._keys, request, path, claim)
            status, root = await call.run(self._started_at)
        except Exception as error:
            status, reason = refusal_of(redacted(error, key.covers))
            body = atom.serialize(atom.error(status, reason.description))
            return web.Response(status=status, body=body, content_type="application/xml")
        if root is None:
            return web.Response(status=status)
        headers = {"Content-Type": f"application/atom+xml;type={root.tag};charset=utf-8"}
        is_long = len(root) > _ENTRIES_AT_ONCE
        body = await asyncio.to_thread(atom.serialize, root) if is_long else atom.serialize(root)
        return web.Response(status=status, body=body, headers=headers)


class _Call:
    """One request, whose token has been checked."""

    def __init__(
        self,
        context: Context,
        section: ServiceBusSection,
        keys: EntityKeys,
        request: web.BaseRequest,
        path: str,
        claim: tokens.Claim,
    ) -> None:
        self._context = context
        self._section = section
        self._keys = keys
        self._engine = context.engine
        self._request = request
        self._method = request.method
        self._is_update = request.method == "PUT" and "If-Match" in request.headers
        self._path = path
        self._claim = claim
        self._key = self._claim.key
        self._actor = f"servicebus:{self._key.name}"
        self._site = atom.Site(context.base_url(request), _version(request))
        self._entities = entities.Entities(
            self._engine, section.max_message_size_in_kilobytes, self._actor
        )

    async def run(self, started_at: int) -> _Reply:
        path = self._path
        if Right.MANAGE not in self._key.rights:
            self._key.require(Right.MANAGE, None if path.startswith("$") else path)
        if self._method not in ("GET", "PUT", "DELETE"):
            raise InvalidArgument(f"the administration API has no {self._method} request")
        match self._method, path.lower():
            case "GET", "$resources/queues":
                return 200, await self._list("Queues", await self._engine.list_queues())
            case "GET", "$resources/topics":
                found = await self._engine.list_entities()
                return 200, await self._list("Topics", [e for e in found if e.settings.is_topic])
            case "GET", "$namespaceinfo":
                host = self._context.endpoint.host
                return 200, atom.namespace_entry(self._site.base_url, host, started_at)
            case _, "":
                raise InvalidArgument("the URL names no queue or topic")
        entity = await entities.find(self._engine, path)
        # A queue that another protocol made may have a name like a subscription's.
        if (below := TopicPath.parse(path)) and (entity is None or entity.settings.topic):
            return await self._below_topic(below)
        return await self._on_queue_or_topic(entity)

    async def _on_queue_or_topic(self, entity: QueueInfo | None) -> _Reply:
        path = self._path
        if self._method == "PUT":
            return await self._put_queue_or_topic()
        self._key.require(Right.MANAGE, path if entity is None else entity.name, path)
        if self._method == "GET":
            with suppress(QueueNotFound):
                if entity is not None:
                    return 200, await self._entry(entity.name)
            return self._not_found()
        if entity is None:
            raise QueueNotFound(f"there is no queue or topic named {path[:300]!r}")
        if await self._entities.named(names.of_other_kind(entity.name)):
            raise InvalidArgument(
                f"{path!r} is both a queue and a topic; delete the one that you mean with qrt"
            )
        name = names.with_topic_prefix(path) if entity.settings.is_topic else path
        await self._engine.delete_queue(await self._to_change(name), self._actor)
        return 200, None

    async def _put_queue_or_topic(self) -> _Reply:
        content = await self._content("QueueDescription", "TopicDescription")
        wanted: QueueDescription | TopicDescription
        if atom.local_name(content) == "TopicDescription":
            wanted = atom.parse_description(content, TopicDescription)
        else:
            wanted = atom.parse_description(content, QueueDescription)
        name = entities.engine_name(self._path, wanted)
        existing = await self._engine.directory.find(name, Dialect.SERVICE_BUS)
        self._key.require(Right.MANAGE, name if existing is None else existing.name, name)
        self._check_message_size(wanted.max_message_size_in_kilobytes, existing)
        keys = authorization_rules.parse(content)
        await self._authorize_forwarding(wanted)
        if self._is_update:
            checked_queue_name(self._path)
            name = await self._to_change(name)
            current = await self._engine.queue(name).settings()
            await self._entities.update(name, with_exact_durations(wanted, current), keys)
            return 200, await self._entry(name)
        self._key.require(Right.MANAGE, name)
        return 201, await self._entry(await self._entities.create(self._path, wanted, keys))

    def _check_message_size(self, kilobytes: int | None, existing: QueueInfo | None) -> None:
        if not kilobytes:
            return
        if self._site.api_version <= atom.FIRST_API_VERSION:
            raise InvalidArgument("MaxMessageSizeInKilobytes needs api-version 2021-05 or later")
        current = existing and describe(existing.settings).max_message_size_in_kilobytes
        if self._section.enforce_standard_tier and _STANDARD_KILOBYTES < kilobytes != current:
            raise InvalidArgument(
                f"MaxMessageSizeInKilobytes is at most {_STANDARD_KILOBYTES} on the Standard tier, "
                "which this broker's enforce_standard_tier setting asks for"
            )

    async def _below_topic(self, path: TopicPath) -> _Reply:
        found = await self._entities.named(names.with_topic_prefix(path.topic))
        topic = names.with_topic_prefix(path.topic) if found is None else found.name
        queue = await self._entities.named(f"{path.topic}/subscriptions/{path.subscription or ''}")
        # A new subscription reads whatever the topic gets, so it needs the right on the topic.
        is_subscription = queue is not None and queue.settings.topic == topic
        needed = queue.name if queue and is_subscription else topic
        self._key.require(Right.MANAGE, needed, names.with_topic_prefix(path.topic))
        if found is None and self._method == "GET":
            return self._not_found()
        if found is None:
            raise QueueNotFound(f"there is no topic named {path.topic[:300]!r}")
        if path.subscription is None:
            self._require_get("subscription")
            subscriptions = [v.subscription for v in await self._entities.subscriptions(topic)]
            return 200, await self._page("Subscriptions", subscriptions, self._subscription_entry)
        if path.rules:
            subscription = await self._entities.subscription(topic, path.subscription)
            return await self._on_rules(topic, subscription, path.rule)
        return await self._on_subscription(topic, path.subscription)

    async def _on_subscription(self, topic: str, name: str) -> _Reply:
        if self._method != "PUT":
            subscription = await self._entities.subscription(topic, name)
            if self._method == "GET":
                return 200, await self._subscription_entry(subscription)
            await self._engine.topics.unsubscribe(topic, name, self._actor)
            return 200, None
        content = await self._content("SubscriptionDescription")
        wanted = atom.parse_description(content, SubscriptionDescription)
        await self._authorize_forwarding(wanted)
        if self._is_update:
            subscription = await self._entities.subscription(topic, name)
            current = await self._engine.queue(subscription.queue).settings()
            wanted = with_exact_durations(wanted, current)
            subscription = await self._entities.update_subscription(topic, subscription, wanted)
            return 200, await self._subscription_entry(subscription)
        rule = rule_xml.parse_default_rule(content)
        subscription = await self._entities.subscribe(topic, name, wanted, [rule])
        return 201, await self._subscription_entry(subscription)

    async def _on_rules(self, topic: str, subscription: Subscription, name: str | None) -> _Reply:
        async def entry(rule: Rule) -> Element:
            return rule_xml.rule_entry(self._site, f"{azure_path(subscription.queue)}/Rules", rule)

        rules = Rules(self._engine.queue(topic, self._actor), subscription.name)
        if name is None:
            self._require_get("rule")
            return 200, await self._page("Rules", await rules.all(), entry)
        if self._method == "GET":
            return 200, await entry(await rules.get(name))
        if self._method == "DELETE":
            await rules.remove(name)
            return 200, None
        rule = rule_xml.parse_rule(await self._content("RuleDescription"), name)
        if self._is_update:
            return 200, await entry(await rules.update(rule))
        return 201, await entry(await rules.add(rule))

    def _require_get(self, kind: str) -> None:
        if self._method != "GET":
            raise InvalidArgument(f"the URL names no {kind}")

    async def _content(self, *kinds: str) -> Element:
        return atom.parse_entry(await read_body(self._request, MAX_BODY_BYTES), *kinds)

    async def _authorize_forwarding(self, wanted: Description) -> None:
        """Require the manage right on each target, from the request's token or a second one."""
        for field, path in entities.forwarding_paths(wanted).items():
            proof = self._claim
            if not proof.covers(path):
                if not (token := self._request.headers.get(_TARGET_TOKENS[field])):
                    raise Unauthorized(f"forwarding to {path[:300]!r} needs a token for it")
                proof = await self._keys.verify(token, path)
            for target in await self._entities.forwarding_targets(path) or [path]:
                proof.key.require(Right.MANAGE, target, path)

    async def _to_change(self, name: str) -> str:
        real = await self._engine.directory.resolve_to_change(name, Dialect.SERVICE_BUS)
        self._key.require(Right.MANAGE, real, name)
        return real

    async def _entry(self, name: str) -> Element:
        summary = await self._engine.queue(name).run(Describe())
        if not summary.settings.is_topic:
            return atom.queue_entry(self._site, name, summary)
        views, size = await self._entities.subscriptions(name), summary.size
        for view in views:
            with suppress(QueueNotFound):
                size += (await self._engine.queue(view.subscription.queue).run(Describe())).size
        return atom.topic_entry(self._site, name, summary, views, size)

    async def _subscription_entry(self, subscription: Subscription) -> Element:
        summary = await self._engine.queue(subscription.queue).run(Describe())
        return atom.subscription_entry(self._site, subscription, summary)

    async def _list(self, title: str, found: list[QueueInfo]) -> Element:
        allowed = [info.name for info in found if self._key.covers(info.name)]
        return await self._page(title, sorted(allowed, key=names.folded), self._entry)

    async def _page(
        self, title: str, items: Sequence[T], entry_of: Callable[[T], Awaitable[Element]]
    ) -> Element:
        async def unless_deleted(item: T) -> Element | None:
            with suppress(QueueNotFound):
                return await entry_of(item)
            return None

        skip = _number(self._request, "$skip", 0)
        top = min(_number(self._request, "$top", _DEFAULT_PAGE), MAX_PAGE)
        wanted, page = items[skip : skip + top], list[Element | None]()
        for start in range(0, len(wanted), _ENTRIES_AT_ONCE):
            page += await asyncio.gather(
                *map(unless_deleted, wanted[start : start + _ENTRIES_AT_ONCE])
            )
        url, following = self._site.url(self._path), None
        if page and skip + top < len(items):
            following = f"{url}&$skip={skip + top}&$top={top}"
        entries = [entry for entry in page if entry is not None]
        return atom.feed(title, url, self._engine.now(), entries, following)

    def _not_found(self) -> _Reply:
        """An empty feed is how Azure says that there is no such entity. Go checks its title."""
        url = self._site.url(self._path)
        return 200, atom.feed("Publicly Listed Services", url, self._engine.now(), [])


def _version(request: web.BaseRequest) -> str:
    version = request.query.get("api-version", "2021-05")
    if not re.fullmatch(r"[0-9A-Za-z.-]{1,32}", version):
        raise InvalidArgument("api-version must be a version such as 2021-05")
    return version


def _number(request: web.BaseRequest, name: str, default: int) -> int:
    text = request.query.get(name, str(default))
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise InvalidArgument(f"{name} must be a whole number, and not negative")
    return int(text)
