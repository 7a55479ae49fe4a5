"""The forms in which a subscription can have its copies delivered, by `Subscription.format`.

They live in the engine because any process may publish, an embedded client included.
"""

from collections.abc import Awaitable, Callable

from queue_runtime_broker.engine.aws import notifications, sns_data
from queue_runtime_broker.engine.aws.notifications import FormatInput, Formatted

FORMATS: dict[str, Callable[[FormatInput], Awaitable[Formatted]]] = {
    sns_data.WRAPPED: notifications.wrapped,
    sns_data.RAW: notifications.raw,
}
