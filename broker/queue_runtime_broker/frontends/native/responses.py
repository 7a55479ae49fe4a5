"""Results and errors as the native API reports them."""

import logging

import msgspec
from aiohttp import web

from queue_runtime import errors
from queue_runtime._protocols.native.records import ERROR_HEADER
from queue_runtime.errors import QueueError
from queue_runtime_broker.frontends.common.statuses import status_of

_log = logging.getLogger("queue_runtime.server")

JSON_HEADERS = {
    "Content-Type": "application/json",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


class Problem(msgspec.Struct):
    """Why a call failed. `error` is the name of the Python client's exception."""

    error: str
    message: str
    retryable: bool


def problem(error: Exception) -> Problem:
    """Anything but a `QueueError` is a bug of ours: it is logged, and its text is not shown."""
    if not isinstance(error, QueueError):
        _log.error("A call to the native API failed unexpectedly", exc_info=error)
        return Problem("QueueError", "the broker failed unexpectedly; its log has more", False)
    public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    text = str(error).encode(errors="backslashreplace").decode()
    return Problem(public.__name__, text, isinstance(error, errors.TransientError))


def error_response(error: Exception, status: int | None = None) -> web.Response:
    found = problem(error)
    status = status or status_of(error)
    headers = {ERROR_HEADER: found.message[:500].encode("unicode_escape").decode()}
    if status == 401:
        headers["WWW-Authenticate"] = 'Basic realm="queue-runtime", charset="UTF-8"'
    if found.retryable:
        headers["Retry-After"] = "1"
    return json_response(found, status, headers)


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value) + b"\n",
        status=status,
        headers=JSON_HEADERS | (headers or {}),
    )
