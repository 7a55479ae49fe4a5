"""What a link's address, a token's audience or a URL names."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.engine.names import ENTITY_PATH, is_subscription_path
from queue_runtime_broker.frontends.servicebus.errors import no_topics

CBS = "$cbs"

_ORIGIN = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]{0,15}:)?//[^/]*")


def path_of(uri: str) -> str:
    """The path of a URL or a bare path, without outer slashes. We answer to any host name."""
    origin = _ORIGIN.match(uri)
    return unquote(uri[origin.end() if origin else 0 :].partition("?")[0]).strip("/")


def refuse_subscription(path: str) -> None:
    if is_subscription_path(path):
        raise no_topics()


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
            raise InvalidArgument(f"{path!r} is not the address of a queue")
        flags = (bool(parts[name]) for name in ("dead", "transfer", "management"))
        return cls(path, parts["queue"], *flags)
