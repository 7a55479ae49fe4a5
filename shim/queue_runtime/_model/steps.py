"""The steps of a transaction, as a provider is given them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from queue_runtime._model.arguments import Settlement, Source
from queue_runtime._model.messages import Message, ReceivedMessage


@dataclass(slots=True)
class SendStep:
    queue: str
    messages: list[Message]


@dataclass(slots=True)
class CancelStep:
    queue: str
    sequence_numbers: Sequence[int]


@dataclass(slots=True)
class _SourceStep:
    source: Source

    @property
    def queue(self) -> str:
        return self.source.queue


@dataclass(slots=True)
class SettleStep(_SourceStep):
    receipts: Sequence[str | None] = field(repr=False)
    settlement: Settlement
    messages: Sequence[ReceivedMessage] = ()
    """For the client's encryption and tracing. The broker needs only the receipts."""


@dataclass(slots=True)
class StateStep(_SourceStep):
    state: bytes | None = field(repr=False)


Step = SendStep | CancelStep | SettleStep | StateStep
