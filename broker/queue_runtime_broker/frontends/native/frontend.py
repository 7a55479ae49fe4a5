"""Who is calling, and which route or socket they want."""

import asyncio
from contextlib import nullcontext

from aiohttp import web

from queue_runtime._protocols.native import records
from queue_runtime.errors import ConnectionFailed, InvalidArgument, QueueError
from queue_runtime_broker.frontends.common.access import WITHDRAWN, Key, redacted
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.common.documents import suggestion
from queue_runtime_broker.frontends.common.long_text import json_pieces, write_reply
from queue_runtime_broker.frontends.native import openapi, uploads
from queue_runtime_broker.frontends.native.authorized_broker import AuthorizedBroker
from queue_runtime_broker.frontends.native.load import Load, NativeSection, calls_in
from queue_runtime_broker.frontends.native.long_polls import LongPolls
from queue_runtime_broker.frontends.native.responses import (
    JSON_HEADERS,
    error_response,
    json_response,
)
from queue_runtime_broker.frontends.native.routes import OPENAPI_PATH
from queue_runtime_broker.frontends.native.routing import (
    QUEUE_PATH,
    ROUTES,
    TOPIC_PATH,
    HttpCall,
    Route,
    split_path,
)
from queue_runtime_broker.frontends.native.socket import SHUTTING_DOWN, Socket

_REQUEST_BYTES = 1_024
"""What each request counts against the byte quota, besides its body."""


class NativeFrontend(Frontend):
    def __init__(self, context: Context, section: NativeSection) -> None:
        self.load = Load(section)
        self._context = context
        self._long_polls = LongPolls(self.load)
        self._brokers: dict[str, AuthorizedBroker] = {}
        self._sockets: set[Socket] = set()
        self._sockets_closed = asyncio.Event()

    def claims(self, request: web.BaseRequest) -> bool:
        # A Service Bus queue may be called v1/orders, and an SQS account v1.
        path = request.raw_path
        return (
            (path.startswith("/v1/") or path == "/v1")
            and "X-Amz-Target" not in request.headers
            and "api-version" not in request.query
        )

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, queue = split_path(request.rel_url.raw_path)
        try:
            if path == OPENAPI_PATH and request.method == "GET":
                return json_response(openapi.document())
            key = self._context.access.authenticate_basic(request.headers.get("Authorization"))
            if self._context.stopping.is_set():
                raise ConnectionFailed(SHUTTING_DOWN)
            if path == records.PATH:
                return await self._serve_socket(request, key)
            route = ROUTES.get(path, {}).get(request.method)
            if route is None:
                return _no_route(request.method, path)
            try:
                return await self._serve_route(request, route, key, queue)
            except QueueError as error:
                return error_response(redacted(error, key.covers))
        except ConnectionError:
            raise
        except Exception as error:
            return error_response(error)

    def end_withdrawn(self) -> None:
        self._brokers.clear()
        for socket in self._sockets:
            if socket.key.withdrawn:
                socket.drain(WITHDRAWN)

    async def drain(self) -> None:
        self._long_polls.interrupt(SHUTTING_DOWN)
        for socket in self._sockets:
            socket.drain(SHUTTING_DOWN)
        while self._sockets:
            self._sockets_closed.clear()
            await self._sockets_closed.wait()

    def _broker(self, key: Key) -> AuthorizedBroker:
        if key.name not in self._brokers:
            self._brokers[key.name] = AuthorizedBroker(
                self._context.engine, key, self._long_polls, self.load.bytes
            )
        return self._brokers[key.name]

    async def _serve_socket(self, request: web.BaseRequest, key: Key) -> web.StreamResponse:
        socket = Socket(self._context.engine, key, self.load)
        self._sockets.add(socket)
        try:
            return await socket.serve(request)
        finally:
            self._sockets.discard(socket)
            self._sockets_closed.set()

    async def _serve_route(
        self, request: web.BaseRequest, route: Route, key: Key, queue: str
    ) -> web.StreamResponse:
        broker = self._broker(key)
        if route.path.startswith((QUEUE_PATH, TOPIC_PATH)):
            broker.require(route.right, queue)
        with self.load.bytes.lease() as take:
            take(_REQUEST_BYTES)
            body = await uploads.read_request(request, route, broker, queue, take)
            arguments = route.read_arguments(request, body)
            with self.load.calls.lease() as take_call:
                take_call(calls := calls_in(arguments))
                async with nullcontext() if calls else key.until_withdrawn():
                    result = await route.run(HttpCall(broker, queue, request, body), arguments)
        if route.result is None:
            return web.Response(status=204)
        pieces = await json_pieces(result, b"\n")
        # Until the client has read it, a reply counts against the server's memory.
        with self.load.bytes.overdraft(sum(map(len, pieces))):
            return await write_reply(request, pieces, JSON_HEADERS)


def _no_route(method: str, path: str) -> web.Response:
    if methods := ROUTES.get(path):
        allowed = ", ".join(methods)
        response = error_response(InvalidArgument(f"{path} takes {allowed}, not {method}"), 405)
        response.headers["Allow"] = allowed
        return response
    if not path.startswith((QUEUE_PATH, TOPIC_PATH)):
        return error_response(InvalidArgument(f"no such path; {OPENAPI_PATH} lists them"), 404)
    kind, below = "queue", f"{QUEUE_PATH}/"
    if path.startswith(TOPIC_PATH):
        kind, below = "topic", f"{TOPIC_PATH}/"
    action = path.removeprefix(below)[:100]
    hint = suggestion(action, [p.removeprefix(below) for p in ROUTES if p.startswith(below)])
    text = f"a {kind} has no {action!r} (write a '/' in its name as %2F); {hint}"
    return error_response(InvalidArgument(text), 404)
