"""Every rule about which queue a name reaches. Nothing here does I/O.

A queue's own name always reaches it. Any other name that reaches it is an *alias*, and each
protocol has its own. Queues whose names differ only in case or in `.fifo` are *namesakes*.

A topic's stream is named `topic:NAME`, and follows the same rules among topics. A subscription's
own queue is named `NAME/subscriptions/SUBSCRIPTION`.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Protocol, TypeVar

from msgspec.structs import replace

from queue_runtime._model.definitions import TOPIC_PREFIX
from queue_runtime._model.topics import subscription_path
from queue_runtime.errors import QueueExists, QueueNotFound
from queue_runtime_broker.core.settings import Settings

FIFO_SUFFIX = ".fifo"

ENTITY_PATH = re.compile(
    r"(?P<queue>[^$]+?)(?P<dead>(?P<transfer>/\$transfer)?/\$deadletterqueue)?"
    r"(?P<management>/\$management)?",
    re.IGNORECASE,
)
"""A name and the paths that Service Bus reserves below it. No name can hold a `$`."""

_SUBSCRIPTION = re.compile(r"/subscriptions(/|$)", re.IGNORECASE)
_DESCRIBED = re.compile(r"\b(queue|topic)(?: named)? '([\w./$-]+)'")
# The key in a queue's protocol data for the one alias by which it may be changed or deleted.
_TRUSTED_ALIAS = "alias"


class Dialect(Enum):
    """How a protocol reads a name that no queue has."""

    NATIVE = auto()
    """`orders` reaches `orders.fifo`."""
    SQS = auto()
    """`orders.fifo` reaches the session queue `orders`."""
    SERVICE_BUS = auto()
    """Case does not count, and `orders` reaches `orders.fifo`."""


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> Settings: ...


Q = TypeVar("Q", bound=Named)


def folded(name: str) -> str:
    """The name as Service Bus compares it."""
    return name.lower()


def has_suffix(name: str) -> bool:
    return name.endswith(FIFO_SUFFIX)


def with_suffix(name: str) -> str:
    return name if has_suffix(name) else name + FIFO_SUFFIX


def without_suffix(name: str) -> str:
    return name.removesuffix(FIFO_SUFFIX)


def sqs_name(name: str, sessions: bool) -> str:
    """SQS programs know a FIFO queue by its suffix, so every session queue is shown with one."""
    return with_suffix(name) if sessions else name


def is_subscription_path(path: str) -> bool:
    return _SUBSCRIPTION.search(path) is not None


def is_topic(name: str) -> bool:
    return name.startswith(TOPIC_PREFIX)


def with_topic_prefix(name: str) -> str:
    return TOPIC_PREFIX + name


def without_topic_prefix(name: str) -> str:
    return name.removeprefix(TOPIC_PREFIX)


def of_other_kind(name: str) -> str:
    """The topic with a queue's name, or the queue with a topic's."""
    return without_topic_prefix(name) if is_topic(name) else with_topic_prefix(name)


def described(name: str) -> str:
    """Such as `topic 'orders'`, for an error message.

    Use this for any name that the caller did not give, so that `hiding` can find it.
    """
    return f"{'topic' if is_topic(name) else 'queue'} {without_topic_prefix(name)!r}"


def hiding(text: str, is_visible: Callable[[str], bool]) -> str:
    """An error message without the `described` names that are not visible."""

    def shown(found: re.Match[str]) -> str:
        kind, name = found.groups()
        if is_visible(with_topic_prefix(name) if kind == "topic" else name):
            return found[0]
        return f"{kind} (name withheld from this key)"

    return _DESCRIBED.sub(shown, text)


def subscription_queue(topic: str, subscription: str) -> str:
    return subscription_path(without_topic_prefix(topic), subscription)


def subscription_name(queue: str) -> str:
    return queue.rpartition("/")[2]


def namesakes_of(name: str) -> tuple[str, str]:
    """The folded names of all the queues that `name` could reach."""
    base = without_suffix(folded(name))
    return base, base + FIFO_SUFFIX


def creation_lock(name: str) -> int:
    """The same for all namesakes, queues and topics alike. It lies above the reserved streams and
    below every queue's."""
    digest = hashlib.sha256(namesakes_of(without_topic_prefix(name))[0].encode()).digest()
    return int.from_bytes(digest[:8]) >> 3 | 1 << 61


def reached(name: str, dialect: Dialect, queues: Iterable[Q]) -> list[Q]:
    """Those of `queues` that `name` can stand for. It reaches the first."""
    ranked = [(rank, q) for q in queues if (rank := _rank(name, dialect, q)) is not None]
    return [queue for _, queue in sorted(ranked, key=lambda pair: (pair[0], pair[1].name))]


def _rank(name: str, dialect: Dialect, queue: Named) -> int | None:
    if dialect is Dialect.SQS:
        tests = [sqs_name(queue.name, queue.settings.sessions) == name]
    elif dialect is Dialect.NATIVE:
        tests = [queue.name == with_suffix(name)]
    else:
        tests = [
            folded(queue.name) == folded(name),
            queue.name == with_suffix(name),
            folded(queue.name) == with_suffix(folded(name)),
        ]
    return next((rank for rank, fits in enumerate([queue.name == name, *tests]) if fits), None)


def reachable(name: str, queues: Iterable[Q]) -> list[Q]:
    """Those of `queues` that `name` can stand for in any protocol."""
    return [q for q in queues if any(_rank(name, dialect, q) is not None for dialect in Dialect)]


def check_free(name: str, namesakes: Iterable[Named]) -> None:
    """Refuse a new queue that would take the traffic of a name that reaches another."""
    others = [queue.name for queue in reachable(name, namesakes)]
    if others and name not in others and is_topic(name):
        raise QueueExists(f"a name like this one is taken by the {described(others[0])}")
    if others and name not in others:
        raise QueueExists(
            f"the queue already exists, as {described(others[0])}: a new queue {name!r} would take "
            "over a name that reaches it, so use that queue or choose another name"
        )


def check_not_shared(name: str, namesakes: Iterable[Named]) -> None:
    """Refuse a topic with a queue's name, or the reverse, as Service Bus has one name for both."""
    for other in reachable(of_other_kind(name), namesakes):
        raise QueueExists(f"the name is taken by the {described(other.name)}")


def is_meant(name: str, candidates: Sequence[Named]) -> bool:
    """Whether a destructive call on `name` surely means the first of what `reached` returned."""
    queue = candidates[0]
    if queue.name == name:
        return True
    if (trusted := queue.settings.protocol_data.get(_TRUSTED_ALIAS)) is not None:
        return trusted == name.encode()
    if has_suffix(folded(queue.name)) and not has_suffix(folded(name)):
        return False
    # What remains is the protocol's own spelling of the name, unless it fits two queues.
    return sum(folded(other.name) == folded(queue.name) for other in candidates) == 1


def trusting(settings: Settings, alias: str | None) -> Settings:
    """Settings under which destructive calls follow this alias alone, or none."""
    data = settings.protocol_data | {_TRUSTED_ALIAS: (alias or "").encode()}
    return replace(settings, protocol_data=data)


def needs_own_name(name: str, real: str) -> QueueNotFound:
    return QueueNotFound(
        f"there is no queue {name!r}; if you mean {described(real)}, give its whole name"
    )
