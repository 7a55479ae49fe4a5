"""The `[sns]` table of the configuration file."""

from typing import Any, Literal

from msgspec import field

from queue_runtime_broker.frontends.common.context import Section


class DeclaredSubscription(Section, frozen=True, kw_only=True):
    """Except for the last, each field is the SNS attribute of the same name."""

    raw_message_delivery: bool = False
    filter_policy: dict[str, Any] | str | None = None
    """A table, or JSON text."""
    filter_policy_scope: Literal["MessageAttributes", "MessageBody"] | None = None
    dead_letter_queue: str | None = None


class DeclaredTopic(Section, frozen=True, kw_only=True):
    """A topic to create at start. A name that ends in `.fifo` makes it a FIFO topic.

    Except for the last two, each field is the SNS attribute of the same name.
    """

    display_name: str | None = None
    content_based_deduplication: bool | None = None
    fifo_throughput_scope: Literal["Topic", "MessageGroup"] | None = None
    maximum_message_size: int | None = None
    signature_version: int | None = None
    tags: dict[str, str] = field(default_factory=dict)
    subscriptions: dict[str, DeclaredSubscription] = field(default_factory=dict)
    """By the name of the SQS queue."""


class SnsSection(Section, frozen=True, kw_only=True):
    topics: dict[str, DeclaredTopic] = field(default_factory=dict)
