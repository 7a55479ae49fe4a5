"""The controls over HTTP, under /v1/testing/."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.frontends.common import documents
from queue_runtime_broker.frontends.common.access import Access, Right
from queue_runtime_broker.frontends.common.context import Frontend
from queue_runtime_broker.frontends.common.http import read_body
from queue_runtime_broker.frontends.native.responses import error_response, json_response
from queue_runtime_broker.frontends.native.shapes import Arguments, Nothing
from queue_runtime_broker.testing.controls import Advance, Controls, Delete, Inject, ListSent

_PATH = "/v1/testing/"
_MAX_REQUEST_BYTES = 4096

_Route = tuple[str, type[Arguments], Callable[[Any], Awaitable[object]]]


class ControlsFrontend(Frontend):
    def __init__(self, access: Access, controls: Controls) -> None:
        self._access = access
        self._routes: dict[str, _Route] = {
            "reset": ("POST", Nothing, controls.reset),
            "advance": ("POST", Advance, controls.advance),
            "inject": ("POST", Inject, controls.inject),
            "sent": ("GET", ListSent, controls.sent),
            "names": ("GET", Nothing, controls.names),
            "delete": ("POST", Delete, controls.delete),
        }

    def claims(self, request: web.BaseRequest) -> bool:
        # A Service Bus queue may be called v1/testing/reset.
        return request.path.startswith(_PATH) and "api-version" not in request.query

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            key = self._access.authenticate_basic(request.headers.get("Authorization"))
            key.require(Right.MANAGE, None)
            name = request.path.removeprefix(_PATH)
            if name not in self._routes:
                hint = documents.suggestion(name, self._routes)
                return error_response(InvalidArgument(f"no such control; {hint}"), 404)
            method, shape, control = self._routes[name]
            if request.method != method:
                response = error_response(InvalidArgument(f"{name} takes {method}"), 405)
                response.headers["Allow"] = method
                return response
            result = await control(documents.read(await _arguments(request), shape, "argument"))
        except ConnectionError:
            raise
        except Exception as error:
            return error_response(error)
        return web.Response(status=204) if result is None else json_response(result)


async def _arguments(request: web.BaseRequest) -> dict[str, object]:
    """Those in the query string, and those in a JSON body."""
    body = await read_body(request, _MAX_REQUEST_BYTES)
    try:
        return {**request.query, **msgspec.json.decode(body or b"{}", type=dict[str, object])}
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise InvalidArgument("the request body must be a JSON object") from None
