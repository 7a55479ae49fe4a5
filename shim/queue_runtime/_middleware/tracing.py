"""A provider that traces the calls that move messages.

This module is imported only once the application has set a tracer provider.
"""

from collections.abc import Awaitable, Sequence
from contextlib import ExitStack
from datetime import datetime
from time import time_ns
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanKind

from queue_runtime._middleware.wrapper import ProviderWrapper
from queue_runtime._model.arguments import Relay, Request, Settlement, Source
from queue_runtime._model.messages import Message, ReceivedMessage, SendResult
from queue_runtime._model.steps import SendStep, SettleStep, Step
from queue_runtime._providers.protocol import Provider
from queue_runtime.telemetry.tracing import add_current_context, context_of, start_span


class TracingProvider(ProviderWrapper):
    def __init__(self, inner: Provider, scheme: str) -> None:
        super().__init__(inner)
        self._scheme = scheme

    async def send(
        self,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None = None,
    ) -> list[SendResult]:
        with start_span(self._scheme, queue, "send", "send", SpanKind.PRODUCER, messages):
            # A forwarded message keeps the context it was created in; the span links to it.
            add_current_context(messages)
            return await self.inner.send(queue, messages, request, relays)

    async def transact(self, steps: Sequence[Step], request: Request) -> list[SendResult]:
        """One span, with a child for each send and settlement. They all end with the commit."""
        settled = [m for step in steps if isinstance(step, SettleStep) for m in step.messages]
        with ExitStack() as spans:
            whole = self._settling("transaction", Source(steps[0].queue), settled)
            parent = trace.set_span_in_context(spans.enter_context(whole))
            for step in steps:
                if isinstance(step, SendStep):
                    name, kind, span_kind = "send", "send", SpanKind.PRODUCER
                elif isinstance(step, SettleStep):
                    name, kind, span_kind = step.settlement.action.value, "settle", SpanKind.CLIENT
                else:
                    continue
                spans.enter_context(
                    start_span(
                        self._scheme, step.queue, name, kind, span_kind, step.messages, parent
                    )
                )
                if isinstance(step, SendStep):
                    add_current_context(step.messages)
            return await self.inner.transact(steps, request)

    async def receive(
        self, source: Source, max_messages: int, wait: float, request: Request
    ) -> list[ReceivedMessage]:
        receiving = self.inner.receive(source, max_messages, wait, request)
        return await self._received("receive", source, receiving)

    async def receive_deferred(
        self, source: Source, sequence_numbers: Sequence[int], request: Request
    ) -> list[ReceivedMessage]:
        receiving = self.inner.receive_deferred(source, sequence_numbers, request)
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
            with start_span(*head, (), start_time=started):
                raise
        if messages:
            with start_span(*head, messages, start_time=started):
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
            await self.inner.settle(source, messages, settlement, request)

    async def renew(self, source: Source, message: ReceivedMessage) -> datetime:
        with self._settling("renew", source, [message]):
            return await self.inner.renew(source, message)

    def _settling(self, name: str, source: Source, messages: Sequence[Message]) -> Any:
        # With no span around it, a settlement joins its message's trace and sampling decision.
        has_no_span = not trace.get_current_span().get_span_context().is_valid
        parent = context_of(messages[0]) if has_no_span and messages else None
        return start_span(
            self._scheme, source.queue, name, "settle", SpanKind.CLIENT, messages, parent
        )
