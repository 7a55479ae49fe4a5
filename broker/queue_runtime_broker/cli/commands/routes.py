"""`qrt topic test`: where a topic would send a message."""

from dataclasses import asdict
from typing import Annotated

import typer

from queue_runtime import Message
from queue_runtime_broker.cli.commands import send
from queue_runtime_broker.cli.support import output
from queue_runtime_broker.cli.support.connection import with_client
from queue_runtime_broker.cli.support.options import Json, TopicName, Url, duration, text
from queue_runtime_broker.history import wording

_OUTCOMES = {"matched": "yes", "no_match": "no", "failed": "failed"}


def test(
    topic: TopicName,
    body: Annotated[
        str | None, typer.Argument(metavar="BODY", help="Default: empty. - is standard input.")
    ] = None,
    file: Annotated[str | None, text("--file", "FILE", "Take the body from a file.")] = None,
    message_id: Annotated[str | None, text("--id", "ID", "The message id.")] = None,
    session: Annotated[str | None, text("--session", "ID", "The session id.")] = None,
    properties: send.Properties = None,
    typed_properties: send.TypedProperties = None,
    correlation_id: Annotated[str | None, typer.Option(metavar="ID")] = None,
    content_type: Annotated[str | None, typer.Option(metavar="TYPE")] = None,
    subject: Annotated[str | None, typer.Option(metavar="TEXT")] = None,
    reply_to: Annotated[str | None, typer.Option(metavar="QUEUE")] = None,
    ttl: Annotated[float | None, duration("--ttl", help="The message's time to live.")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Say which subscriptions would get a message, and why. Nothing is sent."""
    send.check_combination({"BODY": body, "--file": file})
    message = Message(
        b"" if body is None and file is None else send.whole_body(body, file),
        message_id=message_id,
        session_id=session,
        properties=send.given_properties(properties, typed_properties),
        correlation_id=correlation_id,
        content_type=content_type,
        subject=subject,
        reply_to=reply_to,
        ttl=ttl,
    )
    routes = with_client(url, lambda client: client.topic(topic).test(message))
    if as_json:
        for route in routes:
            output.json_line(asdict(route))
    elif routes:
        output.table(
            ["subscription", "gets it", "why"],
            ([wording.who(each), _OUTCOMES[each.outcome], wording.why(each)] for each in routes),
        )
    else:
        output.note(f"{topic} has no subscriptions, so it would drop the message.")
