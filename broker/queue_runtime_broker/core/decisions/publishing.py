"""Decisions by which a topic's messages reach its subscriptions.

A publish is a `Send` to the topic, a `Deliver` to each matching subscription's queue and a
`Published` event, all in one linked call. A message that is not due yet stays in the topic.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.core.commands import (
    Actor,
    Amendment,
    Command,
    Decision,
    NewMessage,
    Send,
    SendReply,
)
from queue_runtime_broker.core.decisions.registry import decides
from queue_runtime_broker.core.decisions.sending import admit_all
from queue_runtime_broker.core.settings import Settings
from queue_runtime_broker.core.state.queue_state import QueueState
from queue_runtime_broker.core.subscriptions import MAX_COPIES


class PublishDue(Command[list[SendReply]]):
    """Takes the place of the `Send` for messages that have waited in the topic."""

    sequences: Sequence[int]


@decides(PublishDue)
def publish_due(
    state: QueueState, command: PublishDue, now: int, actor: Actor
) -> Decision[list[SendReply]]:
    return Decision([], [SendReply(sequence) for sequence in command.sequences])


class Deliver(Send, kw_only=True):
    """Copies from a topic. One that the queue could never take is dead-lettered there, with the
    matching note, so that it does not keep the message from the other subscriptions."""

    if_session_is_missing: Amendment
    if_too_large: Amendment


@decides(Deliver)
def deliver(
    state: QueueState, command: Deliver, now: int, actor: Actor
) -> Decision[list[SendReply]]:
    if len(command.new_messages) > MAX_COPIES:
        raise InvalidArgument(f"one call can make at most {MAX_COPIES:,} copies")
    settings = state.settings
    largest = settings.largest_message
    messages = [
        message
        if message.size <= largest and not (settings.sessions and message.session_id is None)
        else _as_dead_letter(message, settings, command)
        for message in command.new_messages
    ]
    return admit_all(state, messages, now)


def _as_dead_letter(message: NewMessage, settings: Settings, command: Deliver) -> NewMessage:
    too_large = message.size > settings.largest_message
    note = command.if_too_large if too_large else command.if_session_is_missing
    return replace(
        message,
        size=min(message.size, settings.largest_message),
        session_id=message.session_id or "",
        dead_letter=message.dead_letter or note,
    )
