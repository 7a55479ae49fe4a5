"""The arguments of the few operations whose form on the socket differs from their signature."""

from collections.abc import Sequence
from typing import Any, Self

from queue_runtime._model.arguments import Action, Relay, Request, Settlement, Source
from queue_runtime._model.messages import Message, ReceivedMessage
from queue_runtime._protocols.native.values import Batch, Place, Sent, Value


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


class CancelScheduled(Layout):
    place: Place
    sequence_numbers: Batch[int]
    request: Request

    @classmethod
    def of(cls, queue: str, sequence_numbers: Sequence[int], request: Request) -> Self:
        return cls(Place(queue), list(sequence_numbers), request)

    def arguments(self) -> tuple[str, list[int], Request]:
        return self.place.queue, self.sequence_numbers, self.request


class Settle(Layout):
    """The broker needs only the receipts of the messages."""

    place: Place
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
            Place.of(source),
            [message.receipt for message in messages],
            request,
            settlement.action,
            settlement.delay,
            settlement.reason,
            settlement.description,
        )

    def arguments(self) -> tuple[Source, list[str | None], Settlement, Request]:
        settlement = Settlement(self.action, self.delay, self.reason, self.description)
        return self.place.source(), self.receipts, settlement, self.request


class Renew(Layout):
    place: Place
    receipt: str | None

    @classmethod
    def of(cls, source: Source, message: ReceivedMessage) -> Self:
        return cls(Place.of(source), message.receipt)

    def arguments(self) -> tuple[Source, str | None]:
        return self.place.source(), self.receipt
