"""The REST API for messages: sending, receiving, and what can be done with a lock."""

import json
import re
from dataclasses import dataclass
from urllib.parse import quote
from uuid import UUID

from aiohttp import web

from queue_runtime._model import limits
from queue_runtime._model.arguments import Action
from queue_runtime._protocols.amqp.message import MAX_SECTIONS
from queue_runtime.errors import InvalidArgument, LockLost, MessageTooLarge, QueueNotFound
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions.guards import check_attaching_receiver
from queue_runtime_broker.engine.commit.admission import closed
from queue_runtime_broker.engine.handle import QueueHandle
from queue_runtime_broker.engine.quota import Quota
from queue_runtime_broker.frontends.common.access import ANYONE, Key, Right, redacted
from queue_runtime_broker.frontends.common.context import Context
from queue_runtime_broker.frontends.common.http import has_more_values, read_body
from queue_runtime_broker.frontends.servicebus import atom, entities, rest_messages
from queue_runtime_broker.frontends.servicebus.addresses import Address, path_of
from queue_runtime_broker.frontends.servicebus.entity_keys import EntityKeys
from queue_runtime_broker.frontends.servicebus.errors import refusal_of

MAX_UPLOAD_BYTES = 256 * limits.MIB
"""The request bodies that may be in memory at once."""

_DEFAULT_WAIT_SECONDS = 60
_MAX_BATCH_BYTES = limits.MIB
_MAX_BATCH_VALUES = 250_000
_MESSAGES = re.compile(
    r"(?P<entity>.+)/messages"
    r"(?:/(?P<head>head)|/.+/(?P<lock>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}))?",
    re.IGNORECASE | re.DOTALL,
)
_STATUSES: dict[type[Exception], int] = {QueueNotFound: 410, LockLost: 404, MessageTooLarge: 413}
# A message's body must never run as one of the console's pages.
_INERT = {"Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"}


@dataclass(frozen=True, slots=True)
class Route:
    """`ENTITY/messages`, `ENTITY/messages/head` or `ENTITY/messages/ID/LOCK`."""

    path: str
    entity: str
    head: bool
    lock: bytes | None

    @classmethod
    def of(cls, request: web.BaseRequest) -> "Route | None":
        if request.method not in ("POST", "DELETE", "PUT"):
            return None
        path = path_of("/" + request.rel_url.raw_path.lstrip("/"))
        if (parts := _MESSAGES.fullmatch(path)) is None:
            return None
        lock = UUID(parts["lock"]).bytes_le if parts["lock"] else None
        if lock or request.method == "POST" or (parts["head"] and request.method == "DELETE"):
            return cls(path, parts["entity"], bool(parts["head"]), lock)
        return None


class RestApi:
    def __init__(self, context: Context, keys: EntityKeys) -> None:
        self._context = context
        self._keys = keys
        self._uploads = Quota(MAX_UPLOAD_BYTES)

    async def handle(self, request: web.BaseRequest, route: Route) -> web.Response | None:
        """None means that the request is for the administration API after all."""
        key = ANYONE
        try:
            # A queue's own name may end in `/messages/head`.
            if request.method != "POST" and await entities.find(self._context.engine, route.path):
                return None
            token = request.headers.get("Authorization", "")
            key = (await self._keys.verify(token, route.path)).key
            return await self._respond(request, route, key)
        except Exception as error:
            status, reason = refusal_of(redacted(error, key.covers))
            status = next((s for kind, s in _STATUSES.items() if isinstance(error, kind)), status)
            body = atom.serialize(atom.error(status, reason.description))
            return web.Response(status=status, body=body, content_type="application/xml")

    async def _respond(self, request: web.BaseRequest, route: Route, key: Key) -> web.Response:
        address, engine = Address.parse(route.entity), self._context.engine
        right = Right.LISTEN if route.head or route.lock else Right.SEND
        try:
            name = await entities.resolve(engine, address.queue)
        except QueueNotFound:
            key.require(right, address.queue)
            raise
        key.require(right, name, address.queue)
        if address.management:
            raise InvalidArgument("$management is reached over AMQP")
        queue = engine.queue(name, f"servicebus:{key.name}")
        if route.lock:
            return await _use_lock(request.method, queue, route.lock)
        if route.head:
            async with key.until_withdrawn():
                return await self._receive(request, queue, address)
        return await self._send(request, queue, address)

    async def _send(
        self, request: web.BaseRequest, queue: QueueHandle, address: Address
    ) -> web.Response:
        if address.dead:
            raise InvalidArgument("messages cannot be sent to a dead-letter queue")
        limit = (await queue.settings()).max_message_bytes
        is_batch = request.content_type == rest_messages.BATCH_TYPE
        with self._uploads.lease() as reserve:
            body = await read_body(request, _MAX_BATCH_BYTES if is_batch else limit, reserve)
            now = self._context.engine.now()
            if not is_batch:
                new_messages = [rest_messages.single(request.headers, body, now)]
            elif has_more_values(body, _MAX_BATCH_VALUES):
                raise MessageTooLarge(f"a batch may hold {_MAX_BATCH_VALUES:,} JSON values")
            else:
                new_messages = rest_messages.batch(body, now)
            await queue.run(cmd.Send(new_messages, MAX_SECTIONS))
        return web.Response(status=201)

    async def _receive(
        self, request: web.BaseRequest, queue: QueueHandle, address: Address
    ) -> web.Response:
        wait, consume = _wait_seconds(request), request.method == "DELETE"
        settings = await queue.settings()
        entities.check_not_forwarded(settings, dead=address.dead)
        check_attaching_receiver(settings, dead=address.dead, with_session=False)
        if self._context.stopping.is_set():
            raise closed()
        command = cmd.Receive(dead=address.dead, consume=consume)
        if address.transfer or not (deliveries := await queue.receive(command, wait)):
            return web.Response(status=204)
        [delivery] = deliveries
        headers = rest_messages.headers_of(delivery) | _INERT
        if not consume:
            lock = f"{delivery.entry.sequence}/{UUID(bytes_le=delivery.token)}"
            entity = quote(address.path, safe="/$")
            headers["Location"] = f"{self._context.base_url(request)}/{entity}/messages/{lock}"
        status = 200 if consume else 201
        return web.Response(status=status, body=delivery.content.body, headers=headers)


async def _use_lock(method: str, queue: QueueHandle, token: bytes) -> web.Response:
    """The token finds its message, so the id or sequence number before it is not read."""
    if method == "POST":
        renewed = {"LockedUntilUtc": rest_messages.http_date(await queue.run(cmd.Renew([token])))}
        return web.Response(headers={rest_messages.BROKER_PROPERTIES: json.dumps(renewed)})
    await queue.run(cmd.Settle([token], Action.COMPLETE if method == "DELETE" else Action.ABANDON))
    return web.Response()


def _wait_seconds(request: web.BaseRequest) -> int:
    text = request.query.get("timeout", str(_DEFAULT_WAIT_SECONDS))
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise InvalidArgument("timeout must be a whole number of seconds")
    return min(int(text), limits.MAX_WAIT_SECONDS)
