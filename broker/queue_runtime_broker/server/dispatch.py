"""Hands each HTTP request to the front end that claims it."""

import functools
import logging
from collections.abc import Awaitable, Callable, Sequence

from aiohttp import web
from aiohttp.http import HttpProcessingError

from queue_runtime._protocols.native.records import ERROR_HEADER
from queue_runtime.errors import Unsupported
from queue_runtime_broker.frontends.aws.frontend import AwsFrontend
from queue_runtime_broker.frontends.common import request_log
from queue_runtime_broker.frontends.common.access import Forbidden
from queue_runtime_broker.frontends.common.context import Context, Frontend
from queue_runtime_broker.frontends.common.http import refuse_upload
from queue_runtime_broker.frontends.native.responses import error_response, json_response
from queue_runtime_broker.server.emulator_probes import healthy_bodies
from queue_runtime_broker.server.origins import OriginGuard
from queue_runtime_broker.server.settings import ServerSettings
from queue_runtime_broker.server.status import Status


class Dispatcher:
    def __init__(
        self,
        context: Context,
        settings: ServerSettings,
        frontends: Sequence[Frontend],
        status: Status,
    ) -> None:
        self._context = context
        self._frontends = frontends
        self._status = status
        self._require_tls = settings.tls.require
        self._guard = OriginGuard(settings, open_access=context.access.open)
        self._probes: dict[str, Callable[[], Awaitable[web.Response]]] = {
            "/healthz": self._health,
            "/readyz": self._readiness,
        }
        aws = next((each for each in frontends if isinstance(each, AwsFrontend)), None)
        for path, body in healthy_bodies(aws.service_names if aws else []).items():
            self._probes[path] = functools.partial(self._readiness_as, body)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        probe = self._probes.get(request.path) if request.method in ("GET", "HEAD") else None
        if probe and not _is_for_queue(request):
            return await probe()
        response: web.StreamResponse
        if self._require_tls and not request.secure:
            response = error_response(Forbidden("this broker requires TLS: use https://"))
        elif (reason := self._guard.refusal_reason(request)) is not None:
            response = error_response(Forbidden(reason))
        elif (frontend := self._claimant(request)) is None:
            response = error_response(Unsupported("no such path; the HTTP API is under /v1/"), 404)
        else:
            response = await frontend.handle(request)
            if response.status == 413 and not request.content.is_eof():
                await refuse_upload(request, response)
        if request_log.enabled():
            outcome = f"{response.status} {response.headers.get(ERROR_HEADER, response.reason)}"
            # The query is left out, because it can hold a signature.
            request_log.record("http", request.method, request.rel_url.raw_path, outcome)
        return response

    def _claimant(self, request: web.BaseRequest) -> Frontend | None:
        for frontend in self._frontends:
            if frontend.claims(request):
                return frontend
        return None

    async def _health(self) -> web.Response:
        if warning := self._context.engine.log_clock.warning():
            return json_response({"status": "ok", "clock": warning})
        return json_response({"status": "ok"})

    async def _readiness(self) -> web.Response:
        if self._context.stopping.is_set():
            return json_response({"status": "stopping"}, 503)
        readiness = await self._status.readiness()
        workers = {} if readiness.workers is None else {"workers": readiness.workers}
        body = {"status": readiness.status, **workers}
        return json_response(body, 200 if readiness.ready else 503)

    async def _readiness_as(self, body: bytes) -> web.Response:
        readiness = await self._readiness()
        if readiness.status != 200:
            return readiness
        return web.Response(body=body, content_type="application/json")


def _is_for_queue(request: web.BaseRequest) -> bool:
    """Service Bus and SQS both put a queue's name in the path, and a queue may be `health`."""
    return "api-version" in request.query or "Action" in request.query


def http_logger() -> logging.Logger:
    """A logger for aiohttp that drops reports of malformed requests, as they can quote secrets."""
    logger = logging.getLogger("queue_runtime.server.http")
    logger.addFilter(_is_server_fault)
    return logger


def _is_server_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)
