"""OpenTelemetry spans by the messaging conventions, with W3C context in message properties.

This module is imported only once the application has set a tracer provider.
"""

from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from time import time_ns
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from queue_runtime._model.limits import MAX_PROPERTIES
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._providers.protocol import Provider, Relay, Request, Settlement, Source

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


def _links(messages: Sequence[Message]) -> list[Link]:
    created = (trace.get_current_span(context_of(m)).get_span_context() for m in messages)
    distinct = {context.span_id: context for context in created if context.is_valid}
    return [Link(context) for context in distinct.values()]


def _attributes(
    scheme: str, queue: str, name: str, kind: str, messages: Sequence[Message]
) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "messaging.system": _SYSTEMS.get(scheme, "queue_runtime"),
        "messaging.destination.name": queue,
        "messaging.operation.name": name,
        "messaging.operation.type": kind,
    }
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
def _span(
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
        f"{name} {queue}",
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
    return _span(scheme, queue, "process", "process", SpanKind.CONSUMER, [message], parent)


class TracingProvider:
    """Traces the calls that move messages, and passes the others through."""

    def __init__(self, inner: Provider, scheme: str) -> None:
        self._inner = inner
        self._scheme = scheme

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        with _span(self._scheme, queue, "send", "send", SpanKind.PRODUCER, messages):
            carrier: dict[str, str] = {}
            _propagator.inject(carrier)
            for message in messages:
                # A forwarded message keeps the context it was created in; the span links to it.
                has_room = len(message.properties) + len(carrier) <= MAX_PROPERTIES
                if has_room and "traceparent" not in message.properties:
                    message.properties = {**message.properties, **carrier}
            return await self._inner.send(queue, messages, request, relays)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        receiving = self._inner.receive(source, max_messages, wait, request)
        return await self._received("receive", source, receiving)

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        receiving = self._inner.receive_deferred(source, sequence_numbers, request)
        return await self._received("receive_deferred", source, receiving)

    async def _received(
        self, name: str, source: Source, receiving: Awaitable[list[ReceivedMessage]]
    ) -> list[ReceivedMessage]:
        # The span is made afterwards, so that a sampler sees its links and idle polls leave none.
        head = (self._scheme, source.queue, name, "receive", SpanKind.CLIENT)
        started = time_ns()
        try:
            messages = await receiving
        except Exception:
            with _span(*head, (), start_time=started):
                raise
        if messages:
            with _span(*head, messages, start_time=started):
                pass
        return messages

    async def settle(
        self,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> None:
        name = settlement.action.value
        with self._settling(name, source, messages):
            await self._inner.settle(source, messages, settlement, request)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        with self._settling("renew", source, [message]):
            return await self._inner.renew(source, message)

    def _settling(self, name: str, source: Source, messages: Sequence[Message]) -> Any:
        # With no span around it, a settlement joins its message's trace and sampling decision.
        orphan = not trace.get_current_span().get_span_context().is_valid
        parent = context_of(messages[0]) if orphan and messages else None
        return _span(self._scheme, source.queue, name, "settle", SpanKind.CLIENT, messages, parent)
