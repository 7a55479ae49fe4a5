"""The arguments of the few operations whose form on the socket differs from their signature."""

from collections.abc import Sequence
from typing import Any, Self

from queue_runtime._model.arguments import Action, Relay, Request, Settlement, Source
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._model.steps import CancelStep, SendStep, SettleStep, StateStep, Step
from queue_runtime._protocols.native.values import Batch, Sent, Value


class Layout(Value):
    @classmethod
    def of(cls, *arguments: Any, **keywords: Any) -> Self:
        """Built by the client, from the arguments of the provider's method."""
        raise NotImplementedError

    def arguments(self) -> Sequence[Any]:
        """The arguments of the broker's method."""
        raise NotImplementedError


class Send(Layout):
    queue: str
    messages: Batch[Sent]
    request: Request
    relays: Batch[Relay] | None = None

    @classmethod
    def of(
        cls,
        queue: str,
        messages: Sequence[Message],
        request: Request,
        relays: Sequence[Relay] | None,
    ) -> Self:
        sent = list(map(Sent.of, messages))
        return cls(queue, sent, request, None if relays is None else list(relays))

    def arguments(self) -> tuple[str, list[Message], Request, list[Relay] | None]:
        messages = [sent.message(relayed=self.relays is not None) for sent in self.messages]
        return self.queue, messages, self.request, self.relays


class TryRoutes(Layout):
    """It begins as `Send` does, so that a server checks its size in the same way."""

    topic: str
    messages: tuple[Sent]

    @classmethod
    def of(cls, topic: str, message: Message) -> Self:
        return cls(topic, (Sent.of(message),))

    def arguments(self) -> tuple[str, Message]:
        return self.topic, self.messages[0].message(relayed=False)


class CancelScheduled(Layout):
    source: Source
    sequence_numbers: Batch[int]
    request: Request

    @classmethod
    def of(cls, queue: str, sequence_numbers: Sequence[int], request: Request) -> Self:
        return cls(Source(queue), list(sequence_numbers), request)

    def arguments(self) -> tuple[str, list[int], Request]:
        return self.source.queue, self.sequence_numbers, self.request


class Settle(Layout):
    """The broker needs only the receipts of the messages."""

    source: Source
    receipts: Batch[str | None]
    request: Request
    action: Action
    delay: float = 0
    reason: str | None = None
    description: str | None = None

    @classmethod
    def of(
        cls,
        source: Source,
        messages: Sequence[ReceivedMessage],
        settlement: Settlement,
        request: Request,
    ) -> Self:
        return cls(
            source,
            [message.receipt for message in messages],
            request,
            settlement.action,
            settlement.delay,
            settlement.reason,
            settlement.description,
        )

    def arguments(self) -> tuple[Source, list[str | None], Settlement, Request]:
        settlement = Settlement(self.action, self.delay, self.reason, self.description)
        return self.source, self.receipts, settlement, self.request


class Renew(Layout):
    source: Source
    receipt: str | None

    @classmethod
    def of(cls, source: Source, message: ReceivedMessage) -> Self:
        return cls(source, message.receipt)

    def arguments(self) -> tuple[Source, str | None]:
        return self.source, self.receipt


# Each step travels as its tag, its queue and what it acts on. A server checks the size of a large
# call by these three, so they stay in this order.


class _Sending(Value, tag="send"):
    queue: str
    messages: Batch[Sent]

    def step(self) -> Step:
        return SendStep(self.queue, [sent.message() for sent in self.messages])


class _Cancelling(Value, tag="cancel_scheduled"):
    queue: str
    sequence_numbers: Batch[int]

    def step(self) -> Step:
        return CancelStep(self.queue, self.sequence_numbers)


class _Settling(Value, tag="settle"):
    source: Source
    receipts: Batch[str | None]
    action: Action
    delay: float = 0
    reason: str | None = None
    description: str | None = None

    def step(self) -> Step:
        settlement = Settlement(self.action, self.delay, self.reason, self.description)
        return SettleStep(self.source, self.receipts, settlement)


class _SettingState(Value, tag="set_state"):
    source: Source
    state: bytes | None

    def step(self) -> Step:
        return StateStep(self.source, self.state)


_WireStep = _Sending | _Cancelling | _Settling | _SettingState


def _wire_step(step: Step) -> _WireStep:
    if isinstance(step, SendStep):
        return _Sending(step.queue, list(map(Sent.of, step.messages)))
    if isinstance(step, CancelStep):
        return _Cancelling(step.queue, list(step.sequence_numbers))
    if isinstance(step, StateStep):
        return _SettingState(step.source, step.state)
    how = step.settlement
    receipts = list(step.receipts)
    return _Settling(step.source, receipts, how.action, how.delay, how.reason, how.description)


class Transact(Layout):
    steps: Batch[_WireStep]
    request: Request

    @classmethod
    def of(cls, steps: Sequence[Step], request: Request) -> Self:
        return cls(list(map(_wire_step, steps)), request)

    def arguments(self) -> tuple[list[Step], Request]:
        return [each.step() for each in self.steps], self.request
