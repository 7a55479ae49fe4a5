"""Importing this fills the table of pages."""

from queue_runtime_broker.frontends.console.pages import (
    dead_letters,
    messages,
    outbox,
    queues,
    removal,
    sending,
    topics,
)

__all__ = ["dead_letters", "messages", "outbox", "queues", "removal", "sending", "topics"]
