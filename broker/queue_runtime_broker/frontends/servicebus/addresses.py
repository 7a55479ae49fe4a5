"""What a link's address, a token's audience or a URL names."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.engine.names import ENTITY_PATH

CBS = "$cbs"

_ORIGIN = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]{0,15}:)?//[^/]*")
_BELOW_TOPIC = re.compile(
    r"(?P<topic>.+?)/subscriptions(/(?P<subscription>[^/]+)(?P<rules>/rules(/(?P<rule>.+))?)?)?",
    re.IGNORECASE | re.DOTALL,
)


def path_of(uri: str) -> str:
    """The path of a URL or a bare path, without outer slashes. We answer to any host name."""
    origin = _ORIGIN.match(uri)
    return unquote(uri[origin.end() if origin else 0 :].partition("?")[0]).strip("/")


def azure_path(queue: str) -> str:
    """A subscription's queue as Azure spells it. Other names are unchanged."""
    return "/Subscriptions/".join(queue.rsplit("/subscriptions/", 1))


@dataclass(frozen=True, slots=True)
class TopicPath:
    """`TOPIC/Subscriptions[/SUBSCRIPTION[/Rules[/RULE]]]` in the administration API."""

    topic: str
    subscription: str | None
    rules: bool
    rule: str | None

    @classmethod
    def parse(cls, path: str) -> "TopicPath | None":
        if (parts := _BELOW_TOPIC.fullmatch(path)) is None:
            return None
        return cls(parts["topic"], parts["subscription"], bool(parts["rules"]), parts["rule"])


@dataclass(frozen=True, slots=True)
class Address:
    path: str
    queue: str
    dead: bool
    transfer: bool
    """The transfer dead-letter queue."""
    management: bool

    @classmethod
    def parse(cls, uri: str | None) -> "Address":
        path = path_of(uri or "")
        parts = ENTITY_PATH.fullmatch(path)
        if parts is None:
            raise InvalidArgument(f"{path!r} is not the address of a queue, topic or subscription")
        flags = (bool(parts[name]) for name in ("dead", "transfer", "management"))
        return cls(path, parts["queue"], *flags)
