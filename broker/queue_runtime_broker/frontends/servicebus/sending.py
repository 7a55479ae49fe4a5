"""A sender's link: each message or batch is stored, and then accepted or rejected."""

from queue_runtime._model.limits import MIB
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime._protocols.amqp.message import MAX_SECTIONS, Section, decode_message
from queue_runtime._protocols.amqp.types import Symbol
from queue_runtime.errors import (
    InvalidArgument,
    MessageTooLarge,
    Unsupported,
)
from queue_runtime_broker.core.commands import NewMessage, Send
from queue_runtime_broker.core.decisions.guards import check_sending
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.link import Arrived, IncomingLink
from queue_runtime_broker.frontends.common.access import Right
from queue_runtime_broker.frontends.servicebus.errors import amqp_error
from queue_runtime_broker.frontends.servicebus.link_handler import LinkHandler
from queue_runtime_broker.frontends.servicebus.messages import new_message_from
from queue_runtime_broker.frontends.servicebus.transactions import Transaction

SINGLE_FORMAT = 0
BATCH_FORMAT = 0x80013700
"""Microsoft's format for a batch: each data section of the body is a whole encoded message."""
MAX_BATCH_BYTES = MIB
SENDER_CREDIT = 1_000

_BATCH_SIZE_PROPERTY = Symbol("com.microsoft:max-message-batch-size")


class ProducerLink(LinkHandler[IncomingLink]):
    _max_message_bytes = 0

    async def serve(self) -> None:
        echoed = await self.find_destination(Right.SEND)
        if self.entity.dead:
            raise InvalidArgument("messages cannot be sent to a dead-letter queue")
        settings = await self.queue.settings()
        if settings.topic:
            raise InvalidArgument("a subscription cannot be sent to; send to its topic")
        check_sending(settings)
        self._max_message_bytes = settings.max_message_bytes
        batch_bytes = min(settings.max_message_bytes, MAX_BATCH_BYTES)
        self.link.accept(
            credit=SENDER_CREDIT,
            max_message_bytes=settings.max_message_bytes,
            properties={_BATCH_SIZE_PROPERTY: batch_bytes, **echoed},
        )
        self.log("attach")

    def on_arrived(self, arrived: Arrived) -> None:
        if transaction := self.peer.transactions.named_by(arrived.state):
            self._buffer(arrived, transaction)
        else:
            self.transport.spawn_request(self._store(arrived), arrived.size)

    def _buffer(self, arrived: Arrived, transaction: Transaction) -> None:
        """This happens before the next frame is read, which may be the discharge."""
        try:
            transaction.add(self.queue.name, Send(self._new_messages(arrived)), self.actor)
        except Exception as error:
            transaction.fail(error)
            self._answer(arrived, amqp_error(error))
        else:
            self._answer(arrived)

    async def _store(self, arrived: Arrived) -> None:
        try:
            await self.queue.run(Send(self._new_messages(arrived), max_messages=MAX_SECTIONS))
        except Exception as error:
            self._answer(arrived, amqp_error(self.redacted(error)))
        else:
            self._answer(arrived)

    def _answer(self, arrived: Arrived, refusal: AmqpError | None = None) -> None:
        self.log("send", refusal)
        if refusal is None:
            self.link.settle(arrived, p.Accepted())
        else:
            self.link.reject(arrived, refusal)

    def _new_messages(self, arrived: Arrived) -> list[NewMessage]:
        if arrived.payload is None:
            raise MessageTooLarge(
                f"the message or batch is {arrived.size:,} bytes; "
                f"the limit is {self._max_message_bytes:,}"
            )
        now = self.peer.context.engine.now()
        if arrived.message_format == SINGLE_FORMAT:
            return [new_message_from(arrived.payload, now)]
        if arrived.message_format != BATCH_FORMAT:
            raise Unsupported(f"message format {arrived.message_format:#x} is not implemented")
        batch = decode_message(arrived.payload)
        if batch.body_kind is not Section.DATA:
            raise InvalidArgument("a batch's body must be data sections")
        if arrived.size > MAX_BATCH_BYTES and len(batch.body) > 1:
            raise MessageTooLarge(
                f"the batch is {arrived.size:,} bytes; the limit is {MAX_BATCH_BYTES:,}"
            )
        return [new_message_from(message, now) for message in batch.body]
