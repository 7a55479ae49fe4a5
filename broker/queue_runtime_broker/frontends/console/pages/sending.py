"""Sending a test message."""

import hashlib
import json
import secrets

from aiohttp import web

from queue_runtime._model import properties
from queue_runtime._model.arguments import Request
from queue_runtime._model.messages import Message
from queue_runtime._model.properties import Properties
from queue_runtime._model.routes import Route
from queue_runtime.errors import InvalidArgument, MessageTooLarge, QueueError
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.console.page_request import QUEUE, TOPIC, PageRequest, page
from queue_runtime_broker.history.dry_run import try_routes
from queue_runtime_broker.operations.decoding import send_command
from queue_runtime_broker.quantities import parse_duration

_LABELS = ("message_id", "session_id", "correlation_id", "content_type", "subject")
_FIELDS = ("body", *_LABELS, "properties", "delay", "ttl")


@page("GET", f"{QUEUE}/send", Right.SEND)
@page("GET", f"{TOPIC}/send", Right.SEND)
async def form(
    request: PageRequest, refusal: Exception | None = None, routes: list[Route] | None = None
) -> web.Response:
    once = request.form.get("once") or secrets.token_hex(16)
    return request.render_form("send", refusal, values=_values(request), once=once, routes=routes)


def _values(request: PageRequest) -> dict[str, str]:
    return {name: request.form.get(name, "") for name in _FIELDS}


@page("POST", f"{QUEUE}/send", Right.SEND)
@page("POST", f"{TOPIC}/send", Right.SEND)
async def send(request: PageRequest) -> web.Response:
    values = _values(request)
    try:
        request_id = _request_id(request.form.get("once") or secrets.token_hex(16), values)
        message = _message(request, values, request_id.slot)
        if "dry_run" in request.form:
            return await form(request, routes=await _routes(request, message))
        (result,) = await request.provider.send(request.queue.name, [message], request_id)
    except QueueError as error:
        if isinstance(error, MessageTooLarge):
            request.checked_field = "body"
        return await form(request, error)
    done = "duplicate" if result.duplicate else "sent"
    if not request.may("listen"):
        return request.redirect_to("send", done=done)
    return request.redirect_to("message", sequence=result.sequence_number, done=done)


async def _routes(request: PageRequest, message: Message) -> list[Route]:
    if not request.queue.settings.is_topic:
        raise InvalidArgument("only a topic has rules to test")
    request.signed_in_key.require(Right.LISTEN, request.queue.name)
    (sample,) = send_command([message], None, request.engine.now()).new_messages
    return await try_routes(request.engine, request.queue.name, sample, request.covers)


def _request_id(once: str, values: dict[str, str]) -> Request:
    """`once` is a random value in each rendered form, so a double click sends one message.

    The values count too, so that going back and editing the form sends another.
    """
    return Request(hashlib.sha256(json.dumps([once, values]).encode()).hexdigest()[:32], 0)


def _message(request: PageRequest, values: dict[str, str], default_id: str) -> Message:
    labels = {name: values[name] or None for name in _LABELS}
    with request.checking("properties"):
        typed = _properties(values["properties"])
    durations = {}
    for name in ("delay", "ttl"):
        with request.checking(name):
            durations[name] = parse_duration(values[name]) if values[name].strip() else None
    return Message(
        # Browsers submit every line break as CRLF, whatever was typed.
        values["body"].replace("\r\n", "\n"),
        message_id=labels["message_id"] or default_id,
        session_id=labels["session_id"],
        correlation_id=labels["correlation_id"],
        content_type=labels["content_type"],
        subject=labels["subject"],
        properties=typed,
        delay=durations["delay"],
        ttl=durations["ttl"],
    )


def _properties(text: str) -> Properties:
    try:
        document = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise InvalidArgument('properties must be a JSON object, such as {"attempt": 1}')
    return properties.from_json(document)
