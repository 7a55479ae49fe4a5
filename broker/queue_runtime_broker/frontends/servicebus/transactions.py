"""A connection's open transactions. Each buffers its commands, and commits them in one call."""

import asyncio
from collections import deque
from collections.abc import Callable
from secrets import randbits, token_bytes
from typing import Any

from msgspec.structs import replace

from queue_runtime._protocols.amqp import errors
from queue_runtime._protocols.amqp.errors import AmqpError
from queue_runtime.errors import InvalidArgument, OutcomeUnknown, TransientError
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.decisions import transactions
from queue_runtime_broker.engine.engine import Engine
from queue_runtime_broker.frontends.amqp import performatives as p
from queue_runtime_broker.frontends.amqp.limits import Limits
from queue_runtime_broker.frontends.amqp.link import Link
from queue_runtime_broker.frontends.servicebus.errors import amqp_error

ROLLBACK = "amqp:transaction:rollback"
TIMED_OUT = "amqp:transaction:timeout"
UNKNOWN_ID = "amqp:transaction:unknown-id"

FIRST_TICKET = 2**62
"""A message that is scheduled in a transaction has no sequence number until the commit, but its
sender is owed one at once. It gets a ticket: a random number from here up, by which it can be
cancelled. The ticket is stored as one of its duplicate keys, which lead to sequence numbers."""

_TICKET_GRACE_MS = 60_000
_BYTES_PER_ITEM = 512
"""Roughly what a buffered message or lock token takes in memory, besides its payload."""


def ticket_key(ticket: int) -> str:
    return f"servicebus ticket {ticket}"


class Transaction:
    """Once anything in it is refused it has failed, and can only be rolled back. A client that
    does not wait for each answer could otherwise commit a part of its work."""

    def __init__(self, engine: Engine) -> None:
        self.failure: AmqpError | None = None
        self.on_commit: list[Callable[[], None]] = []
        self._engine = engine
        self._actor = ""
        self._steps: list[cmd.Step] = []
        self._tickets: dict[tuple[str, int], cmd.Step] = {}
        self._queues: set[str] = set()
        self._items = self._size = self._held_bytes = self._requests = 0
        self._idle = asyncio.Event()
        self._idle.set()

    def add(self, queue: str, command: cmd.Command[Any], actor: str) -> None:
        """Buffer a command. Its caller has checked the right, and the commit checks the rest."""
        if self.failure is not None:
            raise AmqpError(self.failure.condition, self.failure.description)
        if not (items := transactions.item_count(command)):
            raise InvalidArgument("the request names no messages")
        size = transactions.size_of(command)
        self._queues.add(queue)
        self._items, self._size = self._items + items, self._size + size
        transactions.check_totals(self._items, self._size, len(self._queues))
        if isinstance(command, cmd.Settle) and command.note:
            size += len(command.note.payload)
        self._engine.buffered_bytes.take(held := size + items * _BYTES_PER_ITEM, self._held_bytes)
        self._held_bytes += held
        self._steps.append(cmd.Step(queue, command))
        self._actor = self._actor or actor

    def schedule(self, queue: str, message: cmd.NewMessage, actor: str) -> int:
        """Buffer a send, and return its ticket."""
        ticket = FIRST_TICKET + randbits(62)
        lasts = max(0, message.scheduled_for - self._engine.now()) + _TICKET_GRACE_MS
        keyed = replace(message, duplicate_keys=[(ticket_key(ticket), lasts)])
        self.add(queue, cmd.Send([keyed]), actor)
        self._tickets[queue, ticket] = self._steps[-1]
        return ticket

    def unschedule(self, queue: str, ticket: int) -> bool:
        """Drop the send that was given this ticket, if it is one of this transaction's."""
        if (step := self._tickets.pop((queue, ticket), None)) is not None:
            self._steps = [other for other in self._steps if other is not step]
        return step is not None

    def begin_request(self) -> None:
        """A request has arrived that may add a command later. The commit waits for it."""
        self._requests += 1
        if self.failure is None:
            self._idle.clear()

    def end_request(self) -> None:
        self._requests -= 1
        if not self._requests:
            self._idle.set()

    def fail(self, error: Exception) -> None:
        self._end(_rolled_back(error))

    def roll_back(self, condition: str, reason: str) -> None:
        self._end(AmqpError(condition, reason))

    async def commit(self, redacted: Callable[[Exception], Exception]) -> None:
        await self._idle.wait()
        if self.failure is not None:
            raise AmqpError(self.failure.condition, self.failure.description)
        steps, callbacks = self._steps, self.on_commit
        self.roll_back(UNKNOWN_ID, "the transaction has been discharged")
        try:
            if steps:
                await self._engine.transact(cmd.Transaction(steps), self._actor)
        except OutcomeUnknown:
            raise
        except Exception as error:
            raise _rolled_back(redacted(error)) from None
        for callback in callbacks:
            callback()

    def _end(self, failure: AmqpError) -> None:
        self.failure = self.failure or failure
        self._engine.buffered_bytes.give(self._held_bytes)
        self._steps, self._tickets, self.on_commit, self._held_bytes = [], {}, [], 0
        self._idle.set()


def _rolled_back(error: Exception) -> AmqpError:
    cause = amqp_error(error)
    # An SDK would retry after a transient condition, although the transaction is gone.
    condition = ROLLBACK if isinstance(error, TransientError) else cause.condition
    return AmqpError(condition, f"the transaction was rolled back: {cause.description}")


class Transactions:
    """An id is good on every link of its connection, and on no other connection."""

    def __init__(self, engine: Engine, amqp_limits: Limits) -> None:
        self._engine = engine
        self._limits = amqp_limits
        self._open: dict[bytes, tuple[Transaction, Link, asyncio.TimerHandle]] = {}
        self._timed_out: deque[bytes] = deque(maxlen=amqp_limits.transactions)

    def declare(self, control_link: Link) -> bytes:
        if len(self._open) >= self._limits.transactions:
            raise AmqpError(
                errors.RESOURCE_LIMIT_EXCEEDED,
                f"a connection may have {self._limits.transactions:,} open transactions",
            )
        # A client that reconnects may use an old id, which must not name a new transaction.
        txn_id = token_bytes(16)
        timer = asyncio.get_running_loop().call_later(
            self._limits.transaction_seconds, self._time_out, txn_id
        )
        self._open[txn_id] = Transaction(self._engine), control_link, timer
        return txn_id

    def named_by(self, state: Any) -> Transaction | None:
        """The transaction of a transfer or a disposition. An unknown one has already failed."""
        if state is None or isinstance(state, p.Outcome | p.Received):
            return None
        if not isinstance(state, p.TransactionalState):
            return self._failed(errors.NOT_IMPLEMENTED, "the delivery state is of an unknown kind")
        return self._open[state.txn_id][0] if state.txn_id in self._open else self._gone(state)

    def discharge(self, request: p.Discharge) -> Transaction | None:
        """End a transaction. Returns it if it is to be committed."""
        if request.txn_id not in self._open:
            # What has timed out is already as the client wants it.
            if request.fail and request.txn_id in self._timed_out:
                return None
            return self._gone(request)
        transaction = self._close(request.txn_id)
        if not request.fail:
            return transaction
        transaction.roll_back(ROLLBACK, "the transaction was rolled back")
        return None

    def roll_back_all(self, control_link: Link) -> None:
        for txn_id in [i for i, (_, link, _) in self._open.items() if link is control_link]:
            self._close(txn_id).roll_back(ROLLBACK, "the transaction's control link has ended")

    def _close(self, txn_id: bytes) -> Transaction:
        transaction, _, timer = self._open.pop(txn_id)
        timer.cancel()
        return transaction

    def _time_out(self, txn_id: bytes) -> None:
        self._timed_out.append(txn_id)
        self._close(txn_id).roll_back(TIMED_OUT, self._too_long())

    def _too_long(self) -> str:
        seconds = self._limits.transaction_seconds
        return f"the transaction was rolled back, because it was open for {seconds:g} seconds"

    def _gone(self, named: p.TransactionalState | p.Discharge) -> Transaction:
        if named.txn_id in self._timed_out:
            return self._failed(TIMED_OUT, self._too_long())
        return self._failed(
            UNKNOWN_ID, "the transaction was not declared on this connection, or has ended"
        )

    def _failed(self, condition: str, reason: str) -> Transaction:
        transaction = Transaction(self._engine)
        transaction.roll_back(condition, reason)
        return transaction
