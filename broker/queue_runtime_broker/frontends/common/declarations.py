"""Which queues, topics and subscriptions the configuration sets again at every start."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from queue_runtime.errors import PermanentError
from queue_runtime_broker.engine import names
from queue_runtime_broker.engine.engine import Engine

CONFIG_ACTOR = "config"


class Declaration(NamedTuple):
    table: str
    """Such as `sqs.queues`."""
    name: str
    """As the configuration spells it, with the prefix if it is a topic's."""
    dialect: names.Dialect
    settings: Collection[str] | None = None
    """The fields of `QueueDefinition` that it sets. None stands for all."""
    subscriptions: Collection[str] = ()
    """A topic's, by `subscription_id`."""


async def declarations_of(
    engine: Engine, declarations: Sequence[Declaration], name: str
) -> list[Declaration]:
    """Those that reach the queue or topic whose own name this is."""
    return [
        each
        for each in declarations
        if names.namesakes_of(each.name) == names.namesakes_of(name)
        and (found := await engine.directory.find(each.name, each.dialect))
        and found.name == name
    ]


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Start a refusal with the place in the configuration that it is about."""
    try:
        yield
    except PermanentError as error:
        raise type(error)(f"{place}: {error}") from None
