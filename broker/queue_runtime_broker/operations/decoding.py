"""Checks on a call's arguments, and the engine commands that they become.

A `Message` checks its own fields when it is built, so they are not checked again here.
"""

from collections.abc import Sequence, Sized
from typing import Any

from queue_runtime._model import limits, validation
from queue_runtime._model.arguments import Action, Relay, Settlement, Source
from queue_runtime._model.failures import failure_of
from queue_runtime._model.messages import Message, new_message_id, relayed_size
from queue_runtime._model.steps import CancelStep, SendStep, SettleStep, Step
from queue_runtime._protocols import protocol_data
from queue_runtime._protocols.amqp import protocol_data as amqp
from queue_runtime.errors import InvalidArgument, LockLost
from queue_runtime_broker.core import commands as cmd
from queue_runtime_broker.core.settings import milliseconds
from queue_runtime_broker.core.state import records
from queue_runtime_broker.engine.content import (
    Content,
    encode_amendment,
    encode_checked_content,
    encode_failure,
)
from queue_runtime_broker.times import ms_of

MAX_SEQUENCE_NUMBER = 2**63 - 1
_MAX_TOKEN_LENGTH = 1_024
_STATUSES = {
    "active": [records.READY],
    "locked": [records.LOCKED],
    "scheduled": [records.SCHEDULED, records.DELAYED],
    "deferred": [records.DEFERRED],
}


def send_command(messages: Sequence[Message], relays: Sequence[Relay] | None, now: int) -> cmd.Send:
    _check_batch("messages", messages)
    if relays is None:
        new_messages = [_new_message(message, now) for message in messages]
    else:
        if len(relays) != len(messages):
            raise InvalidArgument(
                f"{len(relays):,} relays were given for {len(messages):,} messages"
            )
        new_messages = [_relayed(*pair, now) for pair in zip(messages, relays, strict=True)]
    return cmd.Send(new_messages, relayed=relays is not None)


def settle_command(receipts: Sequence[str | None], settlement: Settlement, now: int) -> cmd.Settle:
    _check_batch("receipts", receipts)
    action = settlement.action
    if action is Action.COMPLETE:
        return cmd.Settle(list(map(lock_token, receipts)), action)
    validation.seconds("delay", settlement.delay)
    _check_reasons(settlement.reason, settlement.description)
    if action is Action.DEAD_LETTER and not settlement.reason:
        raise InvalidArgument("dead-lettering needs a reason")
    command = cmd.Settle(list(map(lock_token, receipts)), action)
    command.delay_ms = milliseconds(settlement.delay)
    if action is Action.DEAD_LETTER:
        command.note = encode_amendment(settlement.reason, settlement.description)
    elif action is Action.ABANDON and (failure := failure_of(settlement)):
        command.note = encode_failure(failure, now)
    return command


def step_command(step: Step, now: int) -> cmd.Command[Any]:
    if isinstance(step, SendStep):
        return send_command(step.messages, None, now)
    if isinstance(step, CancelStep):
        check_sequence_numbers(step.sequence_numbers)
        return cmd.CancelScheduled(step.sequence_numbers)
    if isinstance(step, SettleStep):
        check_source(step.source)
        return settle_command(step.receipts, step.settlement, now)
    return cmd.SetSessionState(session_lock(step.source), step.state)


def lock_token(receipt: str | None, name: str = "a receipt") -> bytes:
    if receipt is None:
        raise InvalidArgument("a peeked message has no receipt, so it cannot be settled or renewed")
    if len(receipt) <= _MAX_TOKEN_LENGTH:
        try:
            return bytes.fromhex(receipt)
        except ValueError:
            pass
    validation.text(name, receipt, _MAX_TOKEN_LENGTH)
    raise LockLost("the receipt is not one that this broker issued")


def check_source(source: Source) -> None:
    if source.session is not None:
        if source.dead_letters:
            raise InvalidArgument("dead letters are received without a session")
        validation.text("session_id", source.session.session_id, limits.MAX_ID_LENGTH)


def session_lock(source: Source) -> cmd.SessionLock:
    if source.session is None:
        raise InvalidArgument("this call needs an accepted session")
    check_source(source)
    token = lock_token(source.session.token, "a session's token")
    return cmd.SessionLock(source.session.session_id, token)


def statuses_of(state: str, source: Source) -> Sequence[int]:
    if source.dead_letters:
        raise InvalidArgument("dead letters have no state to choose by")
    return _STATUSES[validation.message_state(state)]


def check_count(name: str, count: int) -> None:
    validation.whole_number(name, count, 1, limits.MAX_BATCH_MESSAGES)


def check_wait(wait: float) -> None:
    validation.seconds("wait", wait, 0, limits.MAX_WAIT_SECONDS)


def check_id(name: str, value: str | None) -> None:
    if value is not None:
        validation.text(name, value, limits.MAX_ID_LENGTH)


def check_sequence_numbers(numbers: Sequence[int]) -> None:
    _check_batch("sequence numbers", numbers)
    for number in numbers:
        validation.whole_number("a sequence number", number, 0, MAX_SEQUENCE_NUMBER)


def _check_batch(name: str, items: Sized) -> None:
    if not 1 <= len(items) <= limits.MAX_BATCH_MESSAGES:
        raise InvalidArgument(
            f"a call takes 1 to {limits.MAX_BATCH_MESSAGES:,} {name}, not {len(items):,}"
        )


def _check_reasons(reason: str | None, description: str | None) -> None:
    if reason is not None:
        validation.text("reason", reason, limits.MAX_REASON_LENGTH)
    if description is not None:
        validation.text("description", description, limits.MAX_REASON_LENGTH)


def _new_message(message: Message, now: int, relay: Relay | None = None) -> cmd.NewMessage:
    content = Content(
        message.body,
        message.message_id or new_message_id(),
        now,
        message.session_id,
        message.properties,
        message.correlation_id,
        message.content_type,
        message.subject,
        message.reply_to,
        None if message.ttl is None else milliseconds(message.ttl),
        0 if message.scheduled_for is None else max(1, ms_of(message.scheduled_for)),
    )
    if relay is not None and relay.protocol_data:
        content.protocol_data = dict(relay.protocol_data)
        content.system_properties = amqp.system_properties(amqp.unpacked(relay.protocol_data))
        content.sent_at = now if relay.enqueued_at is None else ms_of(relay.enqueued_at)
    delay_ms = milliseconds(message.delay) if message.delay else 0
    if delay_ms:
        # Once the message is due, only this field shows that it was delayed.
        content.scheduled_for = now + delay_ms
    return encode_checked_content(content, delay_ms=delay_ms)


def _relayed(message: Message, relay: Relay, now: int) -> cmd.NewMessage:
    validation.text("a relay's key", relay.key, _MAX_TOKEN_LENGTH)
    validation.seconds("a relay's window", relay.window)
    validation.whole_number("deliveries_used", relay.deliveries_used, 0, limits.MAX_DELIVERY_COUNT)
    _check_reasons(relay.dead_letter_reason, relay.dead_letter_description)
    if relay.enqueued_at is not None:
        validation.aware_time("enqueued_at", relay.enqueued_at)
    protocol_data.check(relay.protocol_data or {}, message.body)
    new_message = _new_message(message, now, relay)
    new_message.size = relayed_size(message) + protocol_data.size_of(
        relay.protocol_data or {}, message
    )
    new_message.duplicate_keys = [(f"relay {relay.key}", milliseconds(relay.window))]
    new_message.detect_duplicates = relay.detect_duplicates
    new_message.enqueued_at = 0 if relay.enqueued_at is None else ms_of(relay.enqueued_at)
    new_message.deliveries = relay.deliveries_used
    new_message.deferred = relay.deferred
    new_message.replaces = validation.whole_number(
        "replaces", relay.replaces, 0, MAX_SEQUENCE_NUMBER
    )
    if relay.dead_letter_reason is not None:
        new_message.dead_letter = encode_amendment(
            relay.dead_letter_reason, relay.dead_letter_description
        )
    return new_message
