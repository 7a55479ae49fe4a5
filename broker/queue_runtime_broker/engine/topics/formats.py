"""The forms in which a subscription can have its copies delivered.

They live in the engine because any process may publish, an embedded client included.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from queue_runtime_broker.core.commands import NewMessage
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.subscriptions import Subscription
from queue_runtime_broker.engine.content import Content
from queue_runtime_broker.engine.runtime import Runtime


class FormatInput(NamedTuple):
    runtime: Runtime
    topic: str
    settings: Settings
    """The topic's."""
    subscription: Subscription
    content: Content
    """The message, after any action. Other copies share it, so do not change it."""


Format = Callable[[FormatInput], Awaitable[NewMessage]]
"""Makes the copy, or raises `InvalidArgument` if the message cannot be delivered in this form."""

FORMATS: dict[str, Format] = {}
