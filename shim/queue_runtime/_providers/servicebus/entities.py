"""Which Service Bus entity a provider's name for a queue refers to."""

from typing import Literal, NamedTuple

from queue_runtime._model.definitions import TOPIC_PREFIX
from queue_runtime._model.topics import split_subscription_path

Kind = Literal["queue", "topic", "subscription"]


class Entity(NamedTuple):
    kind: Kind
    names: tuple[str, ...]
    """The arguments by which the SDK finds it: for a subscription, its topic and its own name."""

    @property
    def path(self) -> str:
        return "/subscriptions/".join(self.names)

    @property
    def missing(self) -> str:
        if self.kind == "subscription":
            return f"topic {self.names[0]!r} has no subscription named {self.names[1]!r}"
        return f"there is no {self.kind} named {self.path!r}"


def entity_of(queue: str) -> Entity:
    if queue.startswith(TOPIC_PREFIX):
        return Entity("topic", (queue.removeprefix(TOPIC_PREFIX),))
    if names := split_subscription_path(queue):
        return Entity("subscription", names)
    return Entity("queue", (queue,))


def is_subscription(queue: str) -> bool:
    return split_subscription_path(queue) is not None
