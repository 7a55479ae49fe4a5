"""`qrt reset`, `qrt advance`, `qrt inject` and `qrt sent`: the controls of a testing server."""

from typing import Annotated

import typer

from queue_runtime_broker import quantities
from queue_runtime_broker.cli.support import messages, output
from queue_runtime_broker.cli.support.connection import controls_at, with_prefix
from queue_runtime_broker.cli.support.options import Json, QueueName, Url, duration, text

_KINDS = "throttle, error, lose_reply, duplicate, reorder, expire_locks, disconnect or latency."


def reset(url: Url = None) -> None:
    """On a testing server, keep queues and topics, and clear everything else."""
    controls_at(url).reset()
    output.note("Reset the broker.")


def advance(
    by: Annotated[str, typer.Argument(metavar="DURATION", help="Such as 30s, 15m or 2d.")],
    url: Url = None,
) -> None:
    """On a testing server, move the clock forward."""
    controls_at(url).advance(quantities.parse_duration(by))
    output.note(f"Advanced the clock by {by}.")


def inject(
    kind: Annotated[str, typer.Argument(metavar="KIND", help=_KINDS)],
    queue: Annotated[str | None, text("--queue", "NAME", "A queue or topic. Default: all.")] = None,
    times: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Default: once for disconnect and expire_locks, and otherwise until a reset.",
        ),
    ] = None,
    operation: Annotated[
        str | None, text("--operation", "NAME", "Only send, receive or settle.")
    ] = None,
    seconds: Annotated[
        float | None, duration("--seconds", help="How long a latency is. Default: 1s.")
    ] = None,
    url: Url = None,
) -> None:
    """On a testing server, make calls fail as they can on the cloud."""
    name = None if queue is None else with_prefix(queue)
    controls_at(url).inject(kind, name, times, operation=operation, seconds=seconds)
    output.note(f"Injected {kind}.")


def sent(queue: QueueName, url: Url = None, as_json: Json = False) -> None:
    """On a testing server, list what was sent since the last reset, even if it was consumed."""
    found = controls_at(url).sent(with_prefix(queue))
    if as_json:
        output.write(messages.json_lines(found))
    else:
        rows = ([m.sequence_number, m.message_id, m.session_id, messages.preview(m)] for m in found)
        output.table(["sequence", "message_id", "session", "body"], rows)
