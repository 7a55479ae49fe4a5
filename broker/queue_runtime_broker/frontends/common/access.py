"""Access keys and their rights, the same for every protocol."""

import asyncio
import base64
import copy
import hashlib
import hmac
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from enum import StrEnum
from typing import TypeVar

from queue_runtime.errors import ConnectionFailed, InvalidArgument, QueueError, Unauthorized
from queue_runtime_broker.engine.names import (
    described,
    hiding,
    without_suffix,
    without_topic_prefix,
)

_KEY_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
# A secret has to fit in an Azure connection string, where ';' ends it.
_SECRET = re.compile(r"[!-:<-~]{1,256}")
_QUEUE_PATTERN = re.compile(r"[A-Za-z0-9_./*-]{1,260}")
_SUBSCRIPTION = re.compile(r"(?P<topic>[^:]+)/subscriptions/[^/]+")

WITHDRAWN = "the access key was changed or removed"

E = TypeVar("E", bound=Exception)


class Right(StrEnum):
    SEND = "send"
    LISTEN = "listen"
    MANAGE = "manage"
    """Includes the others, as it does on Azure."""
    METRICS = "metrics"
    """Any key may read `/metrics`. One with only this right may do nothing else."""


class Forbidden(Unauthorized):
    """The credentials are good, but the key lacks a right. Clients see `Unauthorized`."""


class Key:
    """A name and a secret, with rights on every queue or on those that match `queues`.

    In a pattern, `*` stands for any run of characters. Check a right against the queue's real
    name, after any folding of case. A pattern for `orders` also covers `orders.fifo`, because
    either name can reach the other.

    A topic is checked as `topic:NAME`, and a subscription by its queue's name. Patterns hold plain
    names: `events` covers that topic and all its subscriptions, and `events/subscriptions/billing`
    covers that subscription alone.
    """

    __slots__ = (
        "_patterns",
        "_waits",
        "is_for_metrics_only",
        "name",
        "queues",
        "rights",
        "secret",
        "withdrawn",
    )

    def __init__(
        self,
        name: str,
        secret: str,
        rights: Iterable[Right | str] = (Right.MANAGE,),
        queues: Iterable[str] | None = None,
    ) -> None:
        if not _KEY_NAME.fullmatch(name):
            raise InvalidArgument("a key's name must be 1 to 128 letters, digits, '_', '-' or '.'")
        if not _SECRET.fullmatch(secret):
            raise InvalidArgument(
                f"the secret of key {name!r} must be 1 to 256 ASCII characters, "
                "without spaces or ';'"
            )
        self.name = name
        self.secret = secret
        given = frozenset(Right(right) for right in rights)
        self.rights = frozenset(Right) if Right.MANAGE in given else given
        self.is_for_metrics_only = self.rights == {Right.METRICS}
        self.queues = None if queues is None else tuple(queues)
        self._patterns = [_pattern_parts(name, pattern) for pattern in self.queues or ()]
        self.withdrawn = False
        """A reload has removed the key, or replaced it with another of the same name."""
        self._waits: set[asyncio.Timeout] = set()

    def __repr__(self) -> str:
        return f"<Key {self.name}>"

    def is_same(self, other: "Key") -> bool:
        return (self.secret, self.rights, self.queues) == (other.secret, other.rights, other.queues)

    def withdraw(self) -> None:
        self.withdrawn = True
        while self._waits:
            self._waits.pop().reschedule(0)

    @asynccontextmanager
    async def until_withdrawn(self) -> AsyncIterator[None]:
        """Put this around a long poll. The error is transient, so a client signs in again."""
        if self.withdrawn:
            raise ConnectionFailed(WITHDRAWN)
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            if not wait.expired():
                raise
            raise ConnectionFailed(WITHDRAWN) from None
        finally:
            self._waits.discard(wait)

    def covers(self, queue: str) -> bool:
        """Whether the key may know of the queue: list it, and read its settings and counts."""
        if self.queues is None:
            return True
        name = without_topic_prefix(queue)
        spellings = {name, without_suffix(name)}
        if subscription := _SUBSCRIPTION.fullmatch(queue):
            spellings |= {subscription["topic"], without_suffix(subscription["topic"])}
        return any(_matches(parts, each) for parts in self._patterns for each in spellings)

    def allows(self, right: Right, queue: str | None) -> bool:
        """`queue=None` asks about the whole broker, which a key limited to some queues lacks."""
        if right not in self.rights:
            return False
        return self.queues is None or (queue is not None and self.covers(queue))

    def require(self, right: Right | None, queue: str | None, asked: str | None = None) -> None:
        """Raise `Forbidden` unless allowed. With `right=None`, any right on the queue will do.

        If the caller did not give `queue` itself, `asked` is the name that led to it. The refusal
        has that name in place of one that the key does not cover.
        """
        if (queue is None or self.covers(queue)) if right is None else self.allows(right, queue):
            return
        if queue is None:
            where = "the whole broker"
        elif asked is None or self.covers(queue):
            where = described(queue)
        elif self.covers(asked):
            where = f"the queue or topic that {without_topic_prefix(asked)!r} leads to"
        else:
            where = described(asked)
        lack = "has no rights" if right is None else f"lacks the {right.value} right"
        raise Forbidden(f"key {self.name!r} {lack} on {where}")


def redacted(error: E, covers: Callable[[str], bool]) -> E:
    """The error without the names of queues and topics that the caller may not know of.

    The engine knows no keys, so each front end passes its errors through this.
    """
    if isinstance(error, Forbidden) or not isinstance(error, QueueError):
        return error
    if (text := hiding(str(error), covers)) == str(error):
        return error
    # One error can be the answer to several callers.
    own = copy.copy(error)
    own.args = (text,)
    return own


def _pattern_parts(key: str, pattern: str) -> list[str]:
    if not _QUEUE_PATTERN.fullmatch(pattern):
        raise InvalidArgument(
            f"key {key!r}: {pattern!r} is not a queue name, or a pattern such as 'orders-*'"
        )
    return pattern.split("*")


def _matches(parts: list[str], name: str) -> bool:
    # No regular expression: several stars would let a long name cause heavy backtracking.
    if len(parts) == 1:
        return name == parts[0]
    first, *middle, last = parts
    start, end = len(first), len(name) - len(last)
    if start > end or not name.startswith(first) or not name.endswith(last):
        return False
    for part in middle:
        start = name.find(part, start, end)
        if start < 0:
            return False
        start += len(part)
    return True


ANYONE = Key("anonymous", "anonymous")
"""Every caller of a server that has no keys."""


class Access:
    """The server's keys. With none it is open: any credentials, or none, stand for `ANYONE`."""

    def __init__(self, keys: Iterable[Key] = ()) -> None:
        self.keys: Mapping[str, Key] = {key.name: key for key in keys}
        self.open = not self.keys

    def replace(self, keys: Iterable[Key]) -> None:
        """Withdraw each key that is gone or differs. The others are not disturbed."""
        new = {key.name: key for key in keys}
        for name, old in self.keys.items():
            if name in new and new[name].is_same(old):
                new[name] = old
            else:
                old.withdraw()
        self.keys = new

    def find(self, name: str) -> Key | None:
        """For protocols that sign: look the key up, then check the signature unless `open`."""
        key = ANYONE if self.open else self.keys.get(name)
        return None if key is None or key.is_for_metrics_only else key

    def authenticate(self, name: str, secret: str, *, for_metrics: bool = False) -> Key:
        """Raise `Unauthorized`, in the same time and words for a wrong name or a wrong secret."""
        if self.open:
            return ANYONE
        key = self.keys.get(name)
        matches = same_secret(secret, (key or ANYONE).secret)
        if key is None or not matches:
            raise Unauthorized("the access key's name or secret is wrong")
        if key.is_for_metrics_only and not for_metrics:
            raise Forbidden(f"key {name!r} has only the metrics right, which is for /metrics")
        return key

    def authenticate_basic(self, authorization: str | None, *, for_metrics: bool = False) -> Key:
        """The key named by an HTTP `Authorization` header."""
        if self.open:
            return ANYONE
        scheme, _, encoded = (authorization or "").partition(" ")
        if scheme.lower() != "basic":
            raise Unauthorized(
                "this broker needs an access key: give its name and secret by HTTP Basic, "
                "as in http://NAME:SECRET@host:port"
            )
        try:
            name, _, secret = base64.b64decode(encoded.strip()).decode().partition(":")
        except ValueError:
            raise Unauthorized("the Authorization header is not valid HTTP Basic") from None
        return self.authenticate(name, secret, for_metrics=for_metrics)


def same_secret(given: str, expected: str) -> bool:
    """Compare secrets or signatures in constant time, whatever characters `given` holds."""
    return hmac.compare_digest(_digest(given), _digest(expected))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()
