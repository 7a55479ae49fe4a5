"""Lists what the configuration's tables declare."""

from collections.abc import Iterator

from queue_runtime_broker.core.subscriptions import subscription_id
from queue_runtime_broker.engine.names import Dialect, with_topic_prefix
from queue_runtime_broker.frontends.common.declarations import Declaration
from queue_runtime_broker.server.settings import ServerSettings

# An SQS queue keeps the settings that its table leaves out.
_SET_BY_SQS_FIELD = {
    "visibility_timeout": "lock_duration",
    "message_retention_period": "ttl",
    "maximum_message_size": "max_message_bytes",
    "max_receive_count": "max_delivery_count",
}


def declarations_in(settings: ServerSettings) -> Iterator[Declaration]:
    for name, queue in settings.sqs.queues.items():
        given = [own for sqs, own in _SET_BY_SQS_FIELD.items() if getattr(queue, sqs) is not None]
        yield Declaration("sqs.queues", name, Dialect.SQS, given)
    for name, sns_topic in settings.sns.topics.items():
        given = ["max_message_bytes"] if sns_topic.maximum_message_size is not None else []
        yield Declaration("sns.topics", with_topic_prefix(name), Dialect.SQS, given)
    for prefix, section, dialect in (
        ("", settings, Dialect.NATIVE),
        ("servicebus.", settings.servicebus, Dialect.SERVICE_BUS),
    ):
        for name in section.queues:
            yield Declaration(f"{prefix}queues", name, dialect)
        for name, topic in section.topics.items():
            ids = set(map(subscription_id, topic.subscriptions))
            yield Declaration(f"{prefix}topics", with_topic_prefix(name), dialect, None, ids)
