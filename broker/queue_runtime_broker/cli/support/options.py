"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker import quantities
from queue_runtime_broker.cli.support import times

T = TypeVar("T")

QueueName = Annotated[str, typer.Argument(metavar="QUEUE", help="The queue's name.")]
TopicName = Annotated[str, typer.Argument(metavar="TOPIC", help="The topic's name.")]
SubscriptionName = Annotated[
    str, typer.Argument(metavar="SUBSCRIPTION", help="The subscription's name.")
]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="Where the queues are. Default: QUEUE_RUNTIME_URL, or else the local server.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value a line.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
Count = Annotated[
    int | None,
    typer.Option("--count", "-n", min=1, metavar="N", help="Stop after this many. Default: all."),
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="A TOML or JSON file of settings.")
]
DataDir = Annotated[
    str | None,
    typer.Option(
        "--data-dir",
        metavar="DIR",
        help="Holds the default database and the TLS certificate. Default: qrt-data.",
    ),
]


def text(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


def parsed(parse: Callable[[str], T], metavar: str, *names: str, help: str) -> Any:
    """An option whose text goes through `parse`, which may raise `InvalidArgument`."""

    def parser(value: object) -> object:
        # Defaults come through here too, and are already values.
        try:
            return parse(value) if isinstance(value, str) else value
        except InvalidArgument as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(*names, parser=parser, metavar=metavar, help=help)


def duration(*names: str, help: str) -> Any:
    """For `Annotated[float, duration("--wait", help=…)]`. The value is in seconds."""
    return parsed(quantities.parse_duration, "DURATION", *names, help=help)


def moment(*names: str, help: str) -> Any:
    """For `Annotated[datetime, moment("--since", help=…)]`."""
    return parsed(times.parse_moment, "TIME", *names, help=help)


def parsed_pairs(option: str, given: list[str] | None) -> dict[str, str]:
    """The values of an option that takes NAME=VALUE and may be repeated."""
    pairs: dict[str, str] = {}
    for pair in given or ():
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise InvalidArgument(f"{option} takes NAME=VALUE, not {pair!r}")
        if name in pairs:
            raise InvalidArgument(f"{option} {name!r} is given twice")
        pairs[name] = value
    return pairs
