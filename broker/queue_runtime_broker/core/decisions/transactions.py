"""What a transaction adds to its steps: its limits, its one outcome, and its record in the log.

The steps themselves are ordinary commands, each decided against its own queue's state.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from queue_runtime._model import limits
from queue_runtime.errors import InvalidArgument, MessageTooLarge
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core import events as ev
from queue_runtime_broker.core.commands import Actor, Command, Linked, Transaction
from queue_runtime_broker.core.decisions import idempotency
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.tokens import sequence_of

_STEP_COMMANDS = (cmd.Send, cmd.Settle, cmd.SetSessionState, cmd.CancelScheduled)


def item_count(command: Command[Any]) -> int:
    """How many messages a step sends, settles or cancels. Any other step counts as one."""
    if isinstance(command, cmd.Send):
        return len(command.new_messages)
    if isinstance(command, cmd.Settle):
        return len(command.tokens)
    return len(command.sequences) if isinstance(command, cmd.CancelScheduled) else 1


def size_of(command: Command[Any]) -> int:
    if isinstance(command, cmd.Send):
        return sum([message.size for message in command.new_messages])
    return len(command.state or b"") if isinstance(command, cmd.SetSessionState) else 0


def check_limits(transaction: Transaction) -> None:
    items = size = 0
    for _, command in transaction.steps:
        assert isinstance(command, _STEP_COMMANDS) and command.request is None
        items += item_count(command)
        size += size_of(command)
    check_totals(items, size, len({queue for queue, _ in transaction.steps}))


def check_totals(items: int, size: int, queues: int) -> None:
    """A transaction is one commit, so it has the limits of one batch."""
    if not 1 <= items <= limits.MAX_BATCH_MESSAGES:
        raise InvalidArgument(
            f"a transaction takes 1 to {limits.MAX_BATCH_MESSAGES:,} sends, settlements and other "
            f"changes, not {items:,}"
        )
    if size > limits.MAX_BATCH_BYTES:
        raise MessageTooLarge(
            f"the transaction is {size:,} bytes; the limit is {limits.MAX_BATCH_BYTES:,}"
        )
    if queues > limits.MAX_TRANSACTION_QUEUES:
        raise InvalidArgument(
            f"a transaction can change at most {limits.MAX_TRANSACTION_QUEUES} queues"
        )


def shape_of(linked: Linked, actor: Actor) -> Hashable | None:
    """Calls of one shape may be decided step by step as a batch. None means always singly.

    A batch runs every call's first step before any second step. That equals running the calls one
    after another only if no call does the same kind of thing to one queue twice.
    """
    kinds = tuple([(queue, type(command)) for queue, command in linked.steps])
    is_publish = len(kinds) == 1 and kinds[0][1] is cmd.Send
    if is_publish or (type(linked) is Transaction and len(set(kinds)) == len(kinds)):
        return actor.name, type(linked), kinds
    return None


def earlier_replies(
    first_queue: QueueState, linked: Linked, now: int, actor: Actor
) -> list[Any] | None:
    """The replies that this request was given before. Its first queue remembers them."""
    if (request := linked.request) is None:
        return None
    slot = idempotency.slot_of(type(linked), actor.name, request.slot)
    if (outcome := idempotency.earlier_outcome(first_queue, slot, request, now)) is None:
        return None
    sends = [command for _, command in linked.steps if isinstance(command, cmd.Send)]
    if sum(map(item_count, sends)) != len(outcome.values):
        raise InvalidArgument("this idempotency key was used for another transaction")
    sent = iter(idempotency.send_replies(outcome.values))
    return [
        [next(sent) for _ in command.new_messages] if isinstance(command, cmd.Send) else None
        for _, command in linked.steps
    ]


def closing_events(
    linked: Linked, replies: Sequence[Any], actor: Actor
) -> Iterator[tuple[str, ev.Event]]:
    """The events that follow the steps' own, each with the queue whose log it belongs in."""
    if isinstance(linked, Transaction):
        parts = _parts(linked, replies)
        sequences: dict[str, list[int]] = {}
        for part in parts:
            sequences.setdefault(part.queue, []).extend(part.sequences)
        transaction_id = actor.salt[:8].hex()
        for queue, own in sequences.items():
            yield queue, ev.TransactionCommitted(own, transaction_id, parts, by=actor.name)
    if request := linked.request:
        slot = idempotency.slot_of(type(linked), actor.name, request.slot)
        sent = [one for reply in replies if isinstance(reply, list) for one in reply]
        outcome = ev.OutcomeRecorded(slot, request.number, idempotency.send_values(sent))
        yield linked.steps[0].queue, outcome


def _parts(transaction: Transaction, replies: Sequence[Any]) -> list[ev.TransactionPart]:
    parts: dict[tuple[str, str, str | None], list[int]] = {}
    for (queue, command), reply in zip(transaction.steps, replies, strict=True):
        session, sequences = None, []
        if isinstance(command, cmd.Send):
            action, sequences = "send", [sent.sequence for sent in reply]
        elif isinstance(command, cmd.Settle):
            action, sequences = command.action.value, list(map(sequence_of, command.tokens))
        elif isinstance(command, cmd.CancelScheduled):
            action, sequences = "cancel_scheduled", list(command.sequences)
        else:
            assert isinstance(command, cmd.SetSessionState)
            action, session = "set_state", command.session.session_id
        parts.setdefault((queue, action, session), []).extend(sequences)
    return [
        ev.TransactionPart(queue, action, sequences or (), session)
        for (queue, action, session), sequences in parts.items()
    ]
