"""Deciding consecutive commands of one kind as a batch, with the same effect as one by one.

A busy queue sees many single sends, receives or completions in a row, and a message costs a
fraction as much in a batch, both here and for every process that replays the log.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from msgspec.structs import replace

from queue_runtime._model.arguments import Action
from queue_runtime._model.limits import MAX_BATCH_MESSAGES
from queue_runtime.errors import QueueError
from queue_runtime_broker.core.commands import Actor, Command, Decision, Receive, Send, Settle
from queue_runtime_broker.core.decide import attribute_events
from queue_runtime_broker.core.decisions import idempotency, receiving, sending, settling
from queue_runtime_broker.core.decisions.guards import token_seed
from queue_runtime_broker.core.state.queue_state import QueueState

ActorCommand = tuple[Any, Actor]


def batch_key(command: Command[Any], actor: Actor) -> tuple[object, int]:
    """What the commands of a batch have in common, and this one's count of messages.

    The count is zero for a command that joins no batch.
    """
    if type(command) is Send:
        return (Send, actor.name), len(command.new_messages)
    if type(command) is Settle and command.action is Action.COMPLETE:
        return (Settle, actor.name, command.late), len(command.tokens)
    if type(command) is Receive and not (command.session or command.grouped):  # noqa: SIM102
        if command.deferred is None and type(command.max_messages) is int:
            shape = (
                command.lock_ms,
                command.dead,
                command.consume,
                command.max_bytes,
                command.chained,
            )
            return (Receive, actor.name, shape), max(0, command.max_messages)
    return None, 0


def decide_batch(
    state: QueueState, batch: Sequence[ActorCommand], counts: Sequence[int], now: int
) -> Decision[list[Any]] | None:
    """Return the commands' replies, or None if one of them would be refused or is a repeat, so that
    they must be decided singly. Receives that would get nothing are left without a reply."""
    assert sum(counts) <= MAX_BATCH_MESSAGES
    spans = list(pairwise(accumulate(counts, initial=0)))
    try:
        slots = _fresh_slots(state, batch, now)
        if slots is None:
            return None
        decision = _decide_merged(state, batch, spans, now)
    except QueueError:
        return None
    if (whole := decision.reply) is None:
        replies: list[Any] = [None] * len(batch)
    elif not (replies := [whole[start:end] for start, end in spans if start < len(whole)]):
        return None
    attribute_events(state, decision.events, batch[0][0], now, batch[0][1])
    for (command, actor), slot, reply in zip(batch, slots, replies, strict=False):
        if slot:
            number = command.request.number
            decision.events += idempotency.outcome_events(slot, number, command, reply, actor)
    return Decision(decision.events, replies, decision.writes)


def _fresh_slots(state: QueueState, batch: Sequence[ActorCommand], now: int) -> list[bytes] | None:
    slots, seen = [], set()
    for command, actor in batch:
        slot = b""
        if request := command.request:
            kind: type = type(command)
            slot = idempotency.slot_of(kind, actor.name, request.slot)
            if slot in seen or idempotency.earlier_outcome(state, slot, request, now):
                return None
            seen.add(slot)
        slots.append(slot)
    return slots


def _decide_merged(
    state: QueueState, batch: Sequence[ActorCommand], spans: list[tuple[int, int]], now: int
) -> Decision[Any]:
    first, actor = batch[0]
    if type(first) is Send:
        new_messages = [new_message for command, _ in batch for new_message in command.new_messages]
        return sending.send(state, Send(new_messages), now, actor)
    if type(first) is Settle:
        tokens = [token for command, _ in batch for token in command.tokens]
        return settling.settle(state, replace(first, tokens=tokens), now, actor)

    receivers = [(token_seed(command, own), command.max_messages) for command, own in batch]
    return receiving.receive_for(state, replace(first, max_messages=spans[-1][1]), now, receivers)
