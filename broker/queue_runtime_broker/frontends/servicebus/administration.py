"""The ATOM administration API."""

import asyncio
import re
from email.utils import formatdate
from xml.etree.ElementTree import Element

from aiohttp import web
from msgspec.structs import replace

from queue_runtime._model.definitions import checked_queue_name
from queue_runtime.errors import InvalidArgument, QueueExists, QueueNotFound, Unauthorized
from queue_runtime_broker.core.commands import Describe
from queue_runtime_broker.engine.names import Dialect, folded
from queue_runtime_broker.frontends.common.access import Key, Right
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.common.http import read_body
from queue_runtime_broker.frontends.servicebus import atom, description, tokens
from queue_runtime_broker.frontends.servicebus.addresses import path_of, refuse_subscription
from queue_runtime_broker.frontends.servicebus.config import DeclaredQueue, ServiceBusSection
from queue_runtime_broker.frontends.servicebus.description import QueueDescription
from queue_runtime_broker.frontends.servicebus.errors import no_topics, refusal_of

MAX_BODY_BYTES = 64 * 1024
MAX_PAGE = 1_000

_DEFAULT_PAGE = 100
# Each forwarding setting, and the header that may hold a token for its target.
_FORWARDING = {
    "forward_to": "ServiceBusSupplementaryAuthorization",
    "forward_dead_lettered_messages_to": "ServiceBusDlqSupplementaryAuthorization",
}


class Administration:
    def __init__(self, context: Context, section: ServiceBusSection) -> None:
        self._context = context
        self._engine = context.engine
        self._section = section
        self._started_at = context.engine.now()

    async def declare_queues(self) -> None:
        """Create or update the configured queues. Forwarding is set once all of them exist."""
        declared = self._section.queues
        # In name order, since `orders` can be created before `orders.fifo` but not after it.
        for name in sorted(declared, key=folded):
            wanted = declared[name]
            if await self._find(name) is None:
                bare = replace(wanted, forward_to="", forward_dead_lettered_messages_to="")
                await self._declare(name, bare)
        for name, wanted in declared.items():
            await self._declare(name, wanted)

    async def _declare(self, name: str, wanted: DeclaredQueue) -> None:
        try:
            if existing := await self._find(name):
                summary = await self._engine.queue(existing).run(Describe())
                current = description.describe(summary.settings)
                await self._update(existing, wanted.for_existing(current), None)
            else:
                await self._create(name, wanted, None)
        except QueueExists as error:
            if await self._find(name) is None:
                raise InvalidArgument(f"Service Bus queue {name!r}: {error}") from None
            await self._declare(name, wanted)  # Another server created it first.
        except (InvalidArgument, QueueNotFound) as error:
            raise InvalidArgument(f"Service Bus queue {name!r}: {error}") from None

    async def handle(self, request: web.BaseRequest) -> web.Response:
        response = await self._respond(request)
        # Clients time their delays by this, and on PostgreSQL the clock is not this machine's.
        response.headers["Date"] = formatdate(self._engine.now() // 1000, usegmt=True)
        return response

    async def _respond(self, request: web.BaseRequest) -> web.Response:
        try:
            status, root = await self._route(request)
        except Exception as error:
            status, reason = refusal_of(error)
            body = atom.serialize(atom.error(status, reason.description))
            return web.Response(status=status, body=body, content_type="application/xml")
        if root is None:
            return web.Response(status=status)
        headers = {"Content-Type": f"application/atom+xml;type={root.tag};charset=utf-8"}
        return web.Response(status=status, body=atom.serialize(root), headers=headers)

    async def _route(self, request: web.BaseRequest) -> tuple[int, Element | None]:
        path = path_of("/" + request.rel_url.raw_path.lstrip("/"))
        claim = self._claim(request, "Authorization", path)
        key = claim.key
        if Right.MANAGE not in key.rights:
            key.require(Right.MANAGE, None if path.startswith("$") else path)
        match request.method, path.lower():
            case "GET", "$resources/queues":
                return 200, await self._list(request, key)
            case "GET", "$namespaceinfo":
                host = self._context.endpoint.host
                return 200, atom.namespace_entry(self._base(request), host, self._started_at)
            case _, "$resources/topics":
                raise no_topics()
            case _, "":
                raise InvalidArgument("the URL names no queue")
        queue = await self._engine.directory.find(path, Dialect.SERVICE_BUS)
        name = None if queue is None else queue.name
        key.require(Right.MANAGE, name or path)
        if name is None:
            refuse_subscription(path)
        return await self._on_queue(request, claim, path, name)

    def _claim(self, request: web.BaseRequest, header: str, path: str) -> tokens.Claim:
        return tokens.verify(self._context.access, request.headers.get(header, ""), path)

    async def _on_queue(
        self, request: web.BaseRequest, claim: tokens.Claim, path: str, name: str | None
    ) -> tuple[int, Element | None]:
        key = claim.key
        if request.method == "GET":
            entry = None if name is None else await self._entry(request, name)
            # An empty feed is how Azure says "not found" here.
            return 200, self._feed(request, []) if entry is None else entry
        if request.method == "DELETE":
            await self._engine.delete_queue(await self._to_change(path, key), _actor(key))
            return 200, None
        if request.method != "PUT":
            raise InvalidArgument(f"the administration API has no {request.method} request")
        wanted = atom.parse_description(await read_body(request, MAX_BODY_BYTES))
        if wanted.max_message_size_in_kilobytes and _version(request) <= atom.FIRST_API_VERSION:
            raise InvalidArgument("MaxMessageSizeInKilobytes needs api-version 2021-05 or later")
        await self._authorize_forwarding(request, claim, wanted)
        if _is_update(request):
            name = await self._to_change(path, key)
            await self._update(name, wanted, key)
            return 200, await self._entry(request, name)
        key.require(Right.MANAGE, path)
        await self._create(path, wanted, key)
        return 201, await self._entry(request, path)

    async def _authorize_forwarding(
        self, request: web.BaseRequest, claim: tokens.Claim, wanted: QueueDescription
    ) -> None:
        """Require the manage right on each target, from the request's token or a second one."""
        for field, header in _FORWARDING.items():
            if path := path_of(getattr(wanted, field)):
                proof = claim
                if not claim.covers(path):
                    if header not in request.headers:
                        raise Unauthorized(f"forwarding to {path[:300]!r} needs a token for it")
                    proof = self._claim(request, header, path)
                proof.key.require(Right.MANAGE, await self._find(path) or path)

    async def _find(self, name: str) -> str | None:
        """The queue of that name in any case. A `.fifo` namesake does not count."""
        queue = await self._engine.directory.find(name, Dialect.SERVICE_BUS)
        return queue.name if queue and folded(queue.name) == folded(name) else None

    async def _to_change(self, path: str, key: Key) -> str:
        name = await self._engine.directory.resolve_to_change(path, Dialect.SERVICE_BUS)
        key.require(Right.MANAGE, name)
        return name

    async def _create(self, name: str, wanted: QueueDescription, key: Key | None) -> None:
        checked_queue_name(name)
        default_size = self._section.max_message_size_in_kilobytes
        settings = description.new_settings(await self._with_targets(wanted), default_size)
        await self._engine.create_queue(name, settings, _actor(key))

    async def _update(self, name: str, wanted: QueueDescription, key: Key | None) -> None:
        wanted = await self._with_targets(wanted)
        await self._engine.update_queue(
            name, lambda settings: description.updated_settings(settings, wanted), _actor(key)
        )

    async def _with_targets(self, wanted: QueueDescription) -> QueueDescription:
        """Forwarding targets by their real names."""
        targets = {}
        for field in _FORWARDING:
            if path := path_of(getattr(wanted, field)):
                targets[field] = await self._find(path)
                if targets[field] is None:
                    label = description.azure_name(field)
                    raise InvalidArgument(f"{label} names {path[:300]!r}, which is not a queue")
        return replace(wanted, **targets)

    async def _entry(self, request: web.BaseRequest, name: str) -> Element | None:
        try:
            summary = await self._engine.queue(name).run(Describe())
        except QueueNotFound:
            return None
        return atom.queue_entry(self._base(request), _version(request), name, summary)

    async def _list(self, request: web.BaseRequest, key: Key) -> Element:
        skip = _number(request, "$skip", 0)
        top = min(_number(request, "$top", _DEFAULT_PAGE), MAX_PAGE)
        names = [info.name for info in await self._engine.list_queues() if key.covers(info.name)]
        page = sorted(names, key=folded)[skip : skip + top]
        entries = await asyncio.gather(*(self._entry(request, name) for name in page))
        following = None
        if page and skip + top < len(names):
            following = f"$skip={skip + top}&$top={top}&api-version={_version(request)}"
        return self._feed(request, [entry for entry in entries if entry is not None], following)

    def _feed(
        self, request: web.BaseRequest, entries: list[Element], next_query: str | None = None
    ) -> Element:
        url = f"{self._base(request)}/$Resources/queues"
        return atom.feed(url, self._engine.now(), entries, next_query and f"{url}?{next_query}")

    def _base(self, request: web.BaseRequest) -> str:
        return self._context.base_url(request)


def _actor(key: Key | None) -> str:
    return "config" if key is None else f"servicebus:{key.name}"


def _is_update(request: web.BaseRequest) -> bool:
    return request.method == "PUT" and "If-Match" in request.headers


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
