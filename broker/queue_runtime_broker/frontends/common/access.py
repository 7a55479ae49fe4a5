"""Access keys and their rights, the same for every protocol."""

import base64
import hashlib
import hmac
import re
from collections.abc import Iterable, Mapping
from enum import StrEnum

from queue_runtime.errors import InvalidArgument, Unauthorized
from queue_runtime_broker.engine.names import described, without_suffix, without_topic_prefix

_KEY_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
# A secret has to fit in an Azure connection string, where ';' ends it.
_SECRET = re.compile(r"[!-:<-~]{1,256}")
_QUEUE_PATTERN = re.compile(r"[A-Za-z0-9_./*-]{1,260}")
_SUBSCRIPTION = re.compile(r"(?P<topic>[^:]+)/subscriptions/[^/]+")


class Right(StrEnum):
    SEND = "send"
    LISTEN = "listen"
    MANAGE = "manage"
    """Includes the other two, as it does on Azure."""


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

    __slots__ = ("_patterns", "name", "queues", "rights", "secret")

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
        self.queues = None if queues is None else tuple(queues)
        self._patterns = [_pattern_parts(name, pattern) for pattern in self.queues or ()]

    def __repr__(self) -> str:
        return f"<Key {self.name}>"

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

    def require(self, right: Right | None, queue: str | None) -> None:
        """Raise `Forbidden` unless allowed. With `right=None`, any right on the queue will do."""
        if right is None:
            if queue is not None and not self.covers(queue):
                raise Forbidden(f"key {self.name!r} has no rights on {described(queue)}")
        elif not self.allows(right, queue):
            where = "the whole broker" if queue is None else described(queue)
            raise Forbidden(f"key {self.name!r} lacks the {right.value} right on {where}")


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

    def find(self, name: str) -> Key | None:
        """For protocols that sign: look the key up, then check the signature unless `open`."""
        return ANYONE if self.open else self.keys.get(name)

    def authenticate(self, name: str, secret: str) -> Key:
        """Raise `Unauthorized`, in the same time and words for a wrong name or a wrong secret."""
        if self.open:
            return ANYONE
        key = self.keys.get(name)
        matches = same_secret(secret, (key or ANYONE).secret)
        if key is None or not matches:
            raise Unauthorized("the access key's name or secret is wrong")
        return key

    def authenticate_basic(self, authorization: str | None) -> Key:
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
        return self.authenticate(name, secret)


def same_secret(given: str, expected: str) -> bool:
    """Compare secrets or signatures in constant time, whatever characters `given` holds."""
    return hmac.compare_digest(_digest(given), _digest(expected))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()
