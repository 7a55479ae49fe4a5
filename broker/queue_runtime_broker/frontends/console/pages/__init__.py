"""Importing this fills the table of pages."""

from queue_runtime_broker.frontends.console.pages import (  # noqa: F401
    connect,
    dead_letters,
    messages,
    nodes,
    outbox,
    queues,
    removal,
    sending,
    sessions,
    settings,
    topics,
)
