"""The engine's replies, as the values that a provider returns."""

from collections.abc import Sequence

from queue_runtime._model.arguments import Source
from queue_runtime._model.definitions import QueueStats
from queue_runtime._model.messages import ReceivedMessage, SendResult
from queue_runtime._model.topics import split_subscription_path
from queue_runtime._protocols.amqp import protocol_data as amqp
from queue_runtime._protocols.sqs.protocol_data import PROTOCOL as SQS
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.state.records import DELAYED, SCHEDULED
from queue_runtime_broker.engine.content import Content, Delivery
from queue_runtime_broker.times import time_of


def received_of(delivery: Delivery) -> ReceivedMessage:
    entry, content, token = delivery.entry, delivery.content, delivery.token
    reason, description = delivery.dead_letter_reason, delivery.dead_letter_description
    if content.origin is not None and not entry.dead:
        reason, description = content.origin.reason, content.origin.description
    due = entry.due if entry.status in (SCHEDULED, DELAYED) else content.scheduled_for
    return ReceivedMessage(
        content.body,
        content.message_id,
        content.session_id,
        content.correlation_id,
        content.content_type,
        content.subject,
        content.reply_to,
        content.properties,
        entry.ttl / 1000 if entry.ttl else None,
        None,
        time_of(due) if due else None,
        entry.sequence,
        entry.deliveries,
        time_of(entry.enqueued_at),
        time_of(delivery.locked_until) if token else None,
        token.hex() if token else None,
        reason,
        description,
        "locked" if token else delivery.state,
        _route_of(content) if content.rule or content.origin else "",
    )


def messages_of(deliveries: Sequence[Delivery], source: Source) -> list[ReceivedMessage]:
    messages = list(map(received_of, deliveries))
    if source.whole:
        for message, delivery in zip(messages, deliveries, strict=True):
            message._protocol_data = data = dict(delivery.content.protocol_data)
            if delivery.changed_properties:
                data.pop(SQS, None)  # Its attributes are out of date.
            if current := delivery.content.system_properties:
                data[amqp.PROTOCOL] = amqp.packed(
                    amqp.with_system_properties(amqp.unpacked(data), current)
                )
    return messages


def _route_of(content: Content) -> str:
    """The subscription that forwarded the message, if any, and the rule that made this copy."""
    if content.origin is not None and split_subscription_path(content.origin.queue):
        return f"{content.origin.queue} {content.rule}"
    return content.rule and f" {content.rule}"


def send_results(command: cmd.Send, replies: list[cmd.SendReply]) -> list[SendResult]:
    return [
        SendResult(new_message.message_id, reply.sequence, reply.duplicate)
        for new_message, reply in zip(command.new_messages, replies, strict=True)
    ]


def stats_of(summary: cmd.Summary) -> QueueStats:
    return QueueStats(
        summary.active,
        summary.locked,
        summary.scheduled,
        summary.deferred,
        summary.dead_lettered,
        summary.sessions,
        summary.halted_sessions,
    )
