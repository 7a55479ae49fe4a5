"""The HTTP API's table of routes, and how a request becomes a route's arguments."""

import hashlib
import inspect
import json
import typing
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

from aiohttp import web

from queue_runtime._model.arguments import Request
from queue_runtime._model.definitions import TOPIC_PREFIX
from queue_runtime._model.messages import Message
from queue_runtime._support.text_files import encoding_of
from queue_runtime.errors import InvalidArgument, MessageTooLarge
from queue_runtime_broker.frontends.common import documents
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.common.http import has_more_values
from queue_runtime_broker.frontends.native.authorized_broker import RIGHTS, AuthorizedBroker

QUEUE_PATH = "/v1/queues/{queue}"
TOPIC_PATH = "/v1/topics/{topic}"
SUBSCRIPTION_PATH = f"{TOPIC_PATH}/subscriptions/{{subscription}}"
RULE_PATH = f"{SUBSCRIPTION_PATH}/rules/{{rule}}"

MAX_JSON_VALUES = 250_000
_MAX_IDEMPOTENCY_KEY = 256
# curl sends this content type when it is given none.
_UNSTATED_TYPE = "application/x-www-form-urlencoded"


@dataclass(slots=True)
class HttpCall:
    broker: AuthorizedBroker
    queue: str
    """The queue that the path names, or its topic as `topic:NAME`."""
    http: web.BaseRequest
    body: bytes

    @property
    def topic(self) -> str:
        return self.queue.removeprefix(TOPIC_PREFIX)

    @property
    def subscription(self) -> str:
        return self._name_at(SUBSCRIPTION_PATH)

    @property
    def rule(self) -> str:
        return self._name_at(RULE_PATH)

    def _name_at(self, path: str) -> str:
        """The name in the place of the last segment of `path`."""
        try:
            return unquote(self.http.rel_url.raw_path.split("/")[path.count("/")], errors="strict")
        except UnicodeError:
            raise InvalidArgument("the path is not UTF-8") from None

    @property
    def content_type(self) -> str | None:
        stated = self.http.headers.get("Content-Type")
        return None if stated == _UNSTATED_TYPE else stated

    def request(self) -> Request | None:
        """The same for every repeat of this HTTP request under one `Idempotency-Key`.

        All of the request goes into it, so a key reused by mistake never swallows another call.
        """
        key = self.http.headers.get("Idempotency-Key")
        if key is None:
            return None
        if not 1 <= len(key) <= _MAX_IDEMPOTENCY_KEY:
            raise InvalidArgument(f"Idempotency-Key needs 1 to {_MAX_IDEMPOTENCY_KEY} characters")
        digest = hashlib.sha256(f"{key}\n{self.http.raw_path}\n".encode(errors="backslashreplace"))
        digest.update(self.body)
        return Request(digest.hexdigest()[:32], 0)

    def request_to_send(self, messages: list[Message]) -> Request | None:
        """Also derives missing ids from it, since a repeat must report the ids first stored."""
        if (request := self.request()) is not None:
            for index, message in enumerate(messages):
                message.message_id = message.message_id or f"{request.slot[:28]}{index:04x}"
        return request


Run = TypeVar("Run", bound=Callable[[HttpCall, Any], Awaitable[Any]])


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    right: Right | None
    run: Callable[[HttpCall, Any], Awaitable[Any]]
    name: str
    summary: str
    arguments: type
    result: Any
    raw_body: bool
    """The request's body is a message's, so the arguments are all in the query string."""
    takes_bodies: bool
    """It carries messages or session state, so the request may be large."""
    idempotency_key: bool

    def read_arguments(self, request: web.BaseRequest, body: bytes) -> Any:
        """Each argument may be in the query string or in a JSON body."""
        given = {} if self.raw_body else _json_object(body)
        for name, value in _query(request):
            if name in given:
                raise InvalidArgument(f"the argument {name[:100]!r} is given twice")
            given[name] = value
        return documents.read(given, self.arguments, "argument")


ROUTES: dict[str, dict[str, Route]] = {}
"""By path, and then by method."""


def route(
    method: str,
    path: str,
    operation: str | None = "",
    *,
    raw_body: bool = False,
    takes_bodies: bool = False,
    idempotency_key: bool = False,
) -> Callable[[Run], Run]:
    """Add a route. Its name, docstring and type hints also make its OpenAPI entry.

    It needs the right of `operation`, which by default is the operation of the same name.
    """

    def register(run: Run) -> Run:
        _, arguments, result = typing.get_type_hints(run).values()
        summary = inspect.getdoc(run) or ""
        ROUTES.setdefault(path, {})[method] = Route(
            method,
            path,
            None if operation is None else RIGHTS[operation or run.__name__],
            run,
            run.__name__,
            summary,
            arguments,
            None if result is type(None) else result,
            raw_body,
            raw_body or takes_bodies,
            idempotency_key,
        )
        return run

    return register


def split_path(raw_path: str) -> tuple[str, str]:
    """The route's path, and the queue or `topic:NAME` that it names, if any."""
    parts = raw_path.rstrip("/").split("/")
    if len(parts) >= 4 and parts[2] == "topics":
        return _below_topic(unquote(parts[3]), parts[4:])
    if len(parts) < 4 or parts[2] != "queues":
        return "/".join(parts), ""
    return "/".join([QUEUE_PATH, *parts[4:]]), unquote(parts[3])


def _below_topic(topic: str, parts: list[str]) -> tuple[str, str]:
    match parts:
        case ["subscriptions", _, "rules", _, *rest]:
            path = RULE_PATH
        case ["subscriptions", name, *rest] if rest and rest[0] != "rules":
            # A subscription's messages are in its own queue.
            return "/".join([QUEUE_PATH, *rest]), f"{topic}/subscriptions/{unquote(name)}"
        case ["subscriptions", _, *rest]:
            path = SUBSCRIPTION_PATH
        case _:
            path, rest = TOPIC_PATH, parts
    return "/".join([path, *rest]), TOPIC_PREFIX + topic


def _query(request: web.BaseRequest) -> list[tuple[str, str]]:
    # `request.query` replaces bytes that are not UTF-8, which could make two ids into one.
    try:
        return parse_qsl(request.rel_url.raw_query_string, keep_blank_values=True, errors="strict")
    except ValueError:
        raise InvalidArgument("the query string is not UTF-8") from None


def _json_object(body: bytes) -> dict[str, Any]:
    if not body or body.isspace():
        return {}
    try:
        if not (encoding := encoding_of(body)).startswith("utf-8"):
            body = body.decode(encoding).encode()
        if has_more_values(body, MAX_JSON_VALUES):
            raise MessageTooLarge(
                f"the request's body has over {MAX_JSON_VALUES:,} JSON values, which is the limit"
            )
        document = json.loads(body.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"the request's body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidArgument("the request's body must be a JSON object")
    return document
