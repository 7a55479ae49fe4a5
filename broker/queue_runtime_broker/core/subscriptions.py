"""A topic's subscriptions as the log stores them, and a topic's limits."""

from msgspec import Struct

MAX_SUBSCRIPTIONS = 2_000
MAX_SQL_RULES = 4_000
"""Twice the subscriptions, because each subscription's default rule counts as one."""
MAX_CORRELATION_RULES = 100_000
MAX_COPIES = 250_000
"""The copies that one call may make, since they are all in one commit."""


class Subscription(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Where the messages that a subscription's rules select go, and in what form."""

    name: str
    queue: str
    owns_queue: bool = False
    """The queue was created with the subscription, and is deleted with it."""
    format: str = ""
    """The name of a delivery format in `engine/topics/formats.py`. Empty is the message as sent."""
    dead_letter_on_rule_error: bool = True
    """Otherwise a copy whose filter or action failed is dropped."""
    fallback_queue: str | None = None
    """Gets the copies that `queue` cannot take, because it is gone or the format refuses them."""
    protocol_data: dict[str, bytes] = {}
    """What each front end stores about the subscription. The core never reads it."""
    created_at: int = 0


def subscription_id(name: str) -> str:
    """The names of subscriptions and rules ignore case, as they do on Service Bus."""
    return name.lower()
