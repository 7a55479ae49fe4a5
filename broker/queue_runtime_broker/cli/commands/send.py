"""`qrt send`."""

import json
import os
import sys
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, BinaryIO

import typer

from queue_runtime import Client, Message, SendResult
from queue_runtime._model.limits import MAX_MESSAGE_BYTES
from queue_runtime._model.properties import from_json
from queue_runtime.errors import InvalidArgument, MessageTooLarge
from queue_runtime_broker.cli.support import output, stdio, times
from queue_runtime_broker.cli.support.bulk_send import BulkSend, LineFormat
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.destinations import means_topic
from queue_runtime_broker.cli.support.line_reader import CHUNK_BYTES, checked_encoding, read_some
from queue_runtime_broker.cli.support.options import (
    Json,
    Url,
    duration,
    parsed,
    parsed_pairs,
    text,
)

_ALTERNATIVES = [
    ("BODY", "--file", "--lines"),
    ("--id", "--lines"),
    ("--session", "--session-field"),
    ("--delay", "--at"),
]
_ONLY_WITH_LINES = ("--session-field", "--id-field", "--encoding", "--from-line")

Properties = Annotated[
    list[str] | None, text("--property", "NAME=VALUE", "A text property; may be repeated.")
]
TypedProperties = Annotated[
    str | None, text("--properties", "JSON", 'Properties of any type, such as {"total": 5}.')
]


def send(
    context: typer.Context,
    queue: Annotated[str, typer.Argument(metavar="NAME", help="The queue or topic.")],
    body: Annotated[
        str | None, typer.Argument(metavar="BODY", help="Default: all of standard input.")
    ] = None,
    file: Annotated[str | None, text("--file", "FILE", "Send a file as one message.")] = None,
    lines: Annotated[
        str | None, text("--lines", "FILE", "Send one message a line; - is standard input.")
    ] = None,
    session_field: Annotated[
        str | None, text("--session-field", "FIELD", "The JSON field with each line's session id.")
    ] = None,
    id_field: Annotated[
        str | None, text("--id-field", "FIELD", "The JSON field with each line's message id.")
    ] = None,
    encoding: Annotated[
        str | None, parsed(checked_encoding, "NAME", help="Of the lines, unless they are Unicode.")
    ] = None,
    from_line: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Skip the lines before this one.")
    ] = None,
    message_id: Annotated[str | None, text("--id", "ID", "The message id.")] = None,
    session: Annotated[str | None, text("--session", "ID", "The session id.")] = None,
    properties: Properties = None,
    typed_properties: TypedProperties = None,
    correlation_id: Annotated[str | None, typer.Option(metavar="ID")] = None,
    content_type: Annotated[str | None, typer.Option(metavar="TYPE")] = None,
    subject: Annotated[str | None, typer.Option(metavar="TEXT")] = None,
    reply_to: Annotated[str | None, typer.Option(metavar="QUEUE")] = None,
    ttl: Annotated[float | None, duration("--ttl", help="Expire after waiting this long.")] = None,
    delay: Annotated[float | None, duration("--delay", help="Deliver after this long.")] = None,
    at: Annotated[
        datetime | None, parsed(times.parse_time, "TIME", "--at", help="Deliver at this time.")
    ] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Send one message, or one for each line of a file."""
    check_combination(
        {"BODY": body, "--file": file, "--lines": lines, "--id": message_id, "--session": session}
        | {"--session-field": session_field, "--id-field": id_field, "--encoding": encoding}
        | {"--from-line": from_line, "--delay": delay, "--at": at}
    )
    shared = _without_none(
        message_id=message_id,
        session_id=session,
        correlation_id=correlation_id,
        content_type=content_type,
        subject=subject,
        reply_to=reply_to,
        properties=given_properties(properties, typed_properties) or None,
        ttl=ttl,
        delay=delay,
        scheduled_for=at,
    )
    message = Message(b"", **shared)
    # This is also `qrt topic send`, which reaches a topic that shares its name with a queue.
    to_topic = context.parent is not None and context.parent.info_name == "topic"
    if lines is None:
        message.body = whole_body(body, file)
        _send_one(queue, to_topic, message, url, as_json)
    else:
        picked = _without_none(session_id=session_field, message_id=id_field)
        line_format = LineFormat(shared, picked, encoding, from_line or 1)
        _send_lines(queue, to_topic, lines, line_format, url, as_json)


def given_properties(pairs: list[str] | None, typed: str | None) -> dict[str, Any]:
    found = parsed_pairs("--property", pairs)
    try:
        document = {} if typed is None else json.loads(typed)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise InvalidArgument('--properties takes a JSON object, such as {"total": 5}')
    if twice := found.keys() & document.keys():
        raise InvalidArgument(f"the property {min(twice)!r} is given twice")
    return {**found, **from_json(document)}


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def check_combination(options: dict[str, Any]) -> None:
    given = _without_none(**options)
    for alternatives in _ALTERNATIVES:
        if len(clashing := [name for name in alternatives if name in given]) > 1:
            raise InvalidArgument(f"give {clashing[0]} or {clashing[1]}, not both")
    for name in _ONLY_WITH_LINES:
        if name in given and "--lines" not in given:
            raise InvalidArgument(f"{name} goes with --lines")


def _opened(path: str) -> BinaryIO:
    # Unbuffered, so that a read returns what a pipe has, and holds no lock while it waits.
    if path == "-":
        stdio.require_input()
        return open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    return open(path, "rb", buffering=0)


def whole_body(body: str | None, path: str | None) -> bytes:
    if body is not None and body != "-":
        return os.fsencode(body)
    asked_for = body is not None or path is not None
    data = bytearray()
    if asked_for or not stdio.input_is_terminal():
        with _opened("-" if path is None else path) as file:
            while chunk := read_some(file, CHUNK_BYTES):
                data += chunk
                if len(data) > MAX_MESSAGE_BYTES:
                    raise MessageTooLarge(
                        f"the body is over {MAX_MESSAGE_BYTES:,} bytes, which no queue accepts"
                    )
    if not data and not asked_for:
        raise InvalidArgument("there is nothing to send: give BODY, --file FILE or --lines FILE")
    return bytes(data)


def _send_one(queue: str, to_topic: bool, message: Message, url: str | None, as_json: bool) -> None:
    async def work(client: Client) -> SendResult:
        if to_topic or await means_topic(client, queue):
            return await client.topic(queue).send(message)
        return await client.queue(queue).send(message)

    result = with_client(url, work)
    sentence = f"Sent {result.message_id} to {queue}."
    if result.duplicate:
        sentence = f"Dropped {result.message_id} as a duplicate: {queue} has had that id already."
    output.outcome(as_json, asdict(result), sentence)


def _send_lines(
    queue: str, to_topic: bool, path: str, line_format: LineFormat, url: str | None, as_json: bool
) -> None:
    async def work(client: Client) -> None:
        await bulk.run(client, queue, to_topic or await means_topic(client, queue))

    with _opened(path) as file:
        bulk = BulkSend(file, line_format)
        with_client(url, work)
    dropped = f"; {output.counted(bulk.duplicates, 'duplicate')} dropped" if bulk.duplicates else ""
    output.outcome(
        as_json,
        {"sent": bulk.sent, "duplicates": bulk.duplicates},
        f"Sent {output.counted(bulk.sent, 'message')} to {queue}{dropped}.",
    )
