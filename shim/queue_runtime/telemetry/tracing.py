"""OpenTelemetry spans by the messaging conventions, with W3C context in message properties.

This module is imported only once the application has set a tracer provider.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from queue_runtime._model.definitions import TOPIC_PREFIX
from queue_runtime._model.limits import MAX_PROPERTIES
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._model.topics import split_subscription_path

_SYSTEMS = {"sqs": "aws_sqs", "servicebus": "servicebus"}
_FIELDS = ("traceparent", "tracestate")

_tracer = trace.get_tracer("queue_runtime")
_propagator = TraceContextTextMapPropagator()


def context_of(message: Message) -> Context:
    """The context that `message` was created in; empty if it carries none, or a malformed one."""
    carrier = {
        name: value for name in _FIELDS if isinstance(value := message.properties.get(name), str)
    }
    return _propagator.extract(carrier, Context())


def add_current_context(messages: Sequence[Message]) -> None:
    """Put the current context in each message's properties, unless it carries one already."""
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    for message in messages:
        has_room = len(message.properties) + len(carrier) <= MAX_PROPERTIES
        if has_room and "traceparent" not in message.properties:
            message.properties = {**message.properties, **carrier}


def _links(messages: Sequence[Message]) -> list[Link]:
    created = (trace.get_current_span(context_of(m)).get_span_context() for m in messages)
    distinct = {context.span_id: context for context in created if context.is_valid}
    return [Link(context) for context in distinct.values()]


def _attributes(
    scheme: str, queue: str, name: str, kind: str, messages: Sequence[Message]
) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "messaging.system": _SYSTEMS.get(scheme, "queue_runtime"),
        "messaging.destination.name": queue.removeprefix(TOPIC_PREFIX),
        "messaging.operation.name": name,
        "messaging.operation.type": kind,
    }
    if parts := split_subscription_path(queue):
        attributes["messaging.destination.name"] = parts[0]
        attributes["messaging.destination.subscription.name"] = parts[1]
    if len(messages) != 1:
        return attributes | {"messaging.batch.message_count": len(messages)}
    message = messages[0]
    details = {
        "messaging.message.id": message.message_id,
        "messaging.message.conversation_id": message.correlation_id,
        "messaging.message.body.size": len(message.body),
        "messaging.queue_runtime.session.id": message.session_id,
        "messaging.queue_runtime.message.delivery_count": getattr(message, "delivery_count", None),
    }
    return attributes | {key: value for key, value in details.items() if value is not None}


@contextmanager
def start_span(
    scheme: str,
    queue: str,
    name: str,
    kind: str,
    span_kind: SpanKind,
    messages: Sequence[Message],
    parent: Context | None = None,
    start_time: int | None = None,
) -> Iterator[Span]:
    with _tracer.start_as_current_span(
        f"{name} {queue.removeprefix(TOPIC_PREFIX)}",
        context=parent,
        kind=span_kind,
        attributes=_attributes(scheme, queue, name, kind, messages),
        links=_links(messages),
        start_time=start_time,
    ) as span:
        try:
            yield span
        except Exception as error:
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(StatusCode.ERROR)
            raise


def processing(scheme: str, queue: str, message: ReceivedMessage) -> Any:
    """A context manager for one run of a handler, in the trace that sent the message."""
    parent = context_of(message)
    return start_span(scheme, queue, "process", "process", SpanKind.CONSUMER, [message], parent)
